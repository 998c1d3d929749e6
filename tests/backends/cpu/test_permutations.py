import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sampling import examples

import kernelwise as kw

from support import against_unreadable_page, assert_same, every_kernel, quietly, sample, views

pytestmark = pytest.mark.usefixtures("simd")


def random_bytes(shape, dtype):
    """Any misplaced byte shows in such an array."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(shape)


def check(x, axes):
    expected, variants = x.transpose(axes), set()
    for key, result in every_kernel(kw.permute, x, axes):
        assert (result.shape, result.dtype) == (expected.shape, x.dtype)
        assert result.flags.c_contiguous and not np.shares_memory(result, x)
        assert result.tobytes() == expected.tobytes(), key
        variants.add(key.variant)
    return variants


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "c16", "V3", "V6", "V12", "S40", "V100"])
def test_transposes_of_every_item_size_around_the_tile_edges(dtype):
    for rows, columns in [
        (1, 9),
        (2, 2),
        (7, 5),
        (16, 32),
        (17, 33),
        (65, 63),
        (128, 64),
        (1100, 530),
    ]:
        check(random_bytes((rows, columns), dtype), (1, 0))


@pytest.mark.parametrize("channels", [2, 3, 4, 7])
@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_interleaving_few_channels(channels, dtype):
    for pixels in (11, 32, 333, 64 * 1024):
        assert "simd_channels" in check(random_bytes((2, pixels, channels), dtype), (0, 2, 1))
        assert "simd_channels" in check(random_bytes((2, channels, pixels), dtype), (0, 2, 1))


@examples(100)
@given(
    st.data(),
    st.lists(st.sampled_from([1, 2, 3, 4, 5, 9, 17, 40]), max_size=5),
    st.sampled_from(["u1", "f2", "i4", "f8"]),
)
def test_any_permutation_of_any_view(data, shape, dtype):
    while np.prod(shape) > 30_000:
        shape = shape[1:]
    x = data.draw(views(np.dtype(dtype), tuple(shape)))
    check(x, tuple(data.draw(st.permutations(range(x.ndim)))))


@pytest.mark.parametrize(
    "axes", [(2, 0, 3, 1, 4), (4, 3, 2, 1, 0), (1, 4, 0, 3, 2), (3, 2, 4, 1, 0)]
)
def test_large_permutations_of_short_axes(axes):
    check(random_bytes((13, 9, 21, 17, 11), "u4"), axes)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u8"])
@pytest.mark.parametrize("shape", [(5, 67, 35), (33, 101, 9), (130, 7, 12), (2, 300, 2)])
def test_short_rows_stream_with_the_axis_that_continues_them(four_cores, dtype, shape):
    x = against_unreadable_page(random_bytes(shape, dtype))
    out = against_unreadable_page(np.zeros(shape[::-1], dtype))
    key = kw.KernelKey("permute", "simd_tiles", params={"direct": False, "stream": True})
    with kw.config(kernel=key):
        np.testing.assert_array_equal(kw.permute(x, (2, 1, 0), out=out), x.T)


def test_image_views():
    frame = random_bytes((120, 200, 4), "u1")
    for view in (
        frame[5:100, 7:190, 2::-1],
        frame[..., :3],
        np.rot90(frame),
        frame[:, ::-1],
        np.rot90(frame[..., 0]),
    ):
        check(view, tuple(range(view.ndim)))
    check(frame[..., :3], (2, 0, 1))
    check(np.broadcast_to(frame[..., :1], (120, 200, 3)), (0, 1, 2))


@pytest.mark.parametrize("dtype", ["u1", "u4"])
@pytest.mark.parametrize("shape", [(3, 77), (77, 3), (35, 67), (5, 19)])
@pytest.mark.parametrize("at_end", [True, False])
def test_nothing_beyond_an_array_is_touched(dtype, shape, at_end):
    x = against_unreadable_page(random_bytes(shape, dtype), at_end)
    out = against_unreadable_page(np.zeros(shape[::-1], dtype), at_end)
    for _ in every_kernel(kw.permute, x, (1, 0), out=out):
        np.testing.assert_array_equal(out, x.T)
        out[...] = 0


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4"])
@pytest.mark.parametrize("channels", [3, 9, 15, 17, 31, 33, 65])
def test_short_axes_whose_tiles_run_over(four_cores, dtype, channels):
    for number, shape in enumerate([(channels, 128), (129, channels), (2, channels, 8257)]):
        for x in (random_bytes(shape, dtype), random_bytes(shape, dtype).swapaxes(-1, -2)):
            x = against_unreadable_page(np.ascontiguousarray(x), at_end=number != 1)
            expected = x.swapaxes(-1, -2)
            out = against_unreadable_page(np.zeros(expected.shape, dtype))
            axes = (0, 2, 1) if x.ndim == 3 else (1, 0)
            for key, _ in every_kernel(kw.permute, x, axes, out=out):
                assert (out == expected).all(), key
                out[...] = 0


@pytest.mark.parametrize("dtype", ["u1", "u4"])
def test_a_short_tile_leaves_the_gaps_of_an_output_alone(dtype):
    x, padded = random_bytes((11, 300), dtype), np.zeros((300, 16), dtype)
    for _ in every_kernel(kw.permute, x, (1, 0), out=padded[:, :11]):
        assert (padded[:, :11] == x.T).all() and not padded[:, 11:].any()
        padded[...] = 0


@pytest.mark.parametrize(("dtype", "other"), [("u1", "f4"), ("f8", "i2"), ("f4", "f4")])
@pytest.mark.parametrize("offset", [0, 1, 7])
def test_short_rows_of_a_sum_with_a_transposed_input(four_cores, dtype, other, offset):
    a, b = sample(dtype, (13, 9001)).T, sample(other, (9001, 13), 1)
    out = np.zeros(b.size + offset, np.result_type(a, b))[offset:].reshape(b.shape)
    for operand in (b, b[0, 0], b[::-1, ::-1], b[0]):
        for _ in every_kernel(kw.add, a, operand, out=out):
            assert_same(out, quietly(np.add, a, operand))
            out[...] = 0


@pytest.mark.parametrize(
    ("source", "target"), [("NCL", "NLC"), ("NCHW", "NHWC"), ("NDHWC", "NCDHW"), ("TZYX", "XTYZ")]
)
def test_convert_layout_is_the_transpose_its_letters_spell(source, target):
    x = random_bytes((2, 5, 6, 7, 9)[: len(source)], "u4")
    result = kw.convert_layout(x, source, kw.Layout(target))
    assert result.flags.c_contiguous
    np.testing.assert_array_equal(result, np.einsum(f"{source}->{target}", x))


def test_convert_layout_returns_x_only_if_it_is_already_the_answer():
    x = random_bytes((2, 3, 4), "u2")
    assert kw.convert_layout(x, "NCL", "NCL") is x
    copied = kw.convert_layout(x[:, ::-1], "NCL", "NCL")
    assert copied.flags.c_contiguous
    np.testing.assert_array_equal(copied, x[:, ::-1])
    assert not np.shares_memory(kw.copy(x), x)


def test_a_transpose_onto_itself():
    x = np.arange(250_000.0).reshape(500, 500)
    expected = x.T.copy()
    np.testing.assert_array_equal(kw.permute(x, (1, 0), out=x), expected)


def test_a_copy_casts_into_out():
    x, out = random_bytes((40, 50), "u1"), np.empty((50, 40), "f4")
    np.testing.assert_array_equal(kw.permute(x, (-1, 0), out=out), x.T)


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("shape", [(33, 70), (70, 97), (300, 1100)])
def test_transposed_inputs_of_unlike_widths_in_small_blocks(four_cores, shape, at_end):
    a, b = (against_unreadable_page(sample(dtype, shape[::-1]), at_end).T for dtype in ("u1", "i8"))
    out = np.zeros(shape, "i8")
    for _ in every_kernel(kw.add, a, b, out=out):
        assert_same(out, a + b)
        out[...] = 0
