"""PyTorch's meaning holds under `torch.compile(backend="kernelwise")`."""

import gc
import logging
import weakref
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

import kernelwise as kw
from kernelwise import _kwnative
from kernelwise.frontends.torch import backend

from support import run_python

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("simd"),
]


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    backend._warn_once.cache_clear()
    with torch.no_grad():
        yield


def compiled(function, dynamic=None, **options):
    options = {"strict": True} | options
    return torch.compile(function, backend="kernelwise", dynamic=dynamic, options=options)


def assert_same(result, expected, **bounds):
    torch.testing.assert_close(result, expected, check_stride=True, **bounds)


def network():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    own = nn.Sequential(*layers)
    own[1].running_var.uniform_(0.5, 2)
    return own.eval()


IMAGE = torch.randn(2, 3, 8, 10)


def test_weights_are_folded_and_the_memory_format_is_kept():
    model = network()
    fast = compiled(model)
    for image in IMAGE, IMAGE.contiguous(memory_format=torch.channels_last), IMAGE[:, :, ::2]:
        assert_same(fast(image), model(image))
    assert "batch_norm" not in [step.op for step in kw.explain(fast, IMAGE).steps]


def _step(optimiser, model, **options):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    model[0].weight.grad[0] = 1
    optimiser(model.parameters(), lr=0.1, **options).step()


def _new_data_twice(model):
    """The second tensor is likely to get the address that the old one had."""
    for _ in range(2):
        new = model[0].weight.data.clone()
        new[0] += 1
        model[0].weight.data = new


EDITS = {
    "load_state_dict": lambda model: model.load_state_dict(network().state_dict()),
    "assign": lambda model: model.load_state_dict(network().state_dict(), assign=True),
    "optimiser": lambda model: _step(torch.optim.SGD, model),
    "fused optimiser": lambda model: _step(torch.optim.Adam, model, fused=True),
    "one element": lambda model: model[0].weight[0, 0, 0, 0].add_(1),
    "a buffer": lambda model: model[1].running_mean[7].add_(1),
    "through data": lambda model: model[0].weight.data.mul_(2),
    "new data": lambda model: setattr(model[0].bias, "data", torch.randn(8)),
    "new data twice": _new_data_twice,
    "replaced": lambda model: setattr(model[0], "bias", nn.Parameter(torch.randn(8))),
}


@pytest.mark.parametrize("name", EDITS)
def test_every_change_of_a_weight_is_noticed(name):
    model = network()
    fast = compiled(model)
    before = fast(IMAGE)
    EDITS[name](model)
    assert not torch.allclose(before, model(IMAGE))
    assert_same(fast(IMAGE), model(IMAGE), atol=1e-4, rtol=1e-4)


def test_a_buffer_that_is_replaced_by_each_call_is_an_input():
    class Recurrent(nn.Linear):
        def forward(self, x):
            self.state = torch.tanh(super().forward(x) + self.state)
            return self.state * 2

    model, x = Recurrent(4, 4), torch.randn(4)
    model.register_buffer("state", torch.zeros(4))
    fast, before = compiled(deepcopy(model)), kw.stats().programs_chosen
    for _ in range(12):
        assert_same(fast(x), model(x))
    assert kw.stats().programs_chosen - before <= 4


def test_tensors_stay_as_free_to_change_as_after_eager():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    compiled(model)(x)
    assert x.resize_(100).shape == (100,)
    torch.utils.swap_tensors(model.bias, nn.Parameter(torch.ones(4)))
    assert model.weight.untyped_storage().resize_(0).nbytes() == 0
    assert not compiled(torch.exp)(torch.randn(3, 4).t())._is_view()


def test_a_weight_that_keeps_changing_stops_being_compiled_in():
    model, x = nn.Linear(8, 8), torch.randn(3, 8)
    fast, before = compiled(model), kw.stats().programs_chosen
    for _ in range(12):
        model.weight.add_(0.5)
        assert_same(fast(x), model(x))
    assert kw.stats().programs_chosen - before <= 4


def test_instances_keep_their_own_weights_and_can_be_freed():
    models = [network(), network()]
    both = [*map(compiled, models)]
    for number in 0, 1, 0, 1:
        assert_same(both[number](IMAGE), models[number](IMAGE))
    weight = weakref.ref(models[1][0].weight.untyped_storage())
    del models[1], both[1]
    gc.collect()
    assert weight() is None


def test_weights_that_were_made_in_inference_mode_are_read_by_each_call():
    with torch.inference_mode():
        model = network()
        fast = compiled(model)
        for _ in range(2):
            assert_same(fast(IMAGE), model(IMAGE))
            model[0].weight[0, 0, 0, 0] += 1


def test_sizes_that_vary_share_one_program():
    def function(x, y):
        joined = torch.cat([x, y * x.shape[0]], 1).flatten()
        return joined[1:].softmax(0), torch.arange(x.shape[1]) + y.numel(), x.shape[0] + 1

    fast = compiled(function, dynamic=True)
    for number, (rows, columns) in enumerate([(3, 5), (4, 9), (17, 2), (6, 6)]):
        before, given = kw.stats().programs_chosen, torch.randn(2, rows, columns).unbind()
        given = [x.clone() for x in given]
        assert_same(fast(*given), function(*given))
        assert not number or kw.stats().programs_chosen == before


def test_promotion():
    def function(x, whole, narrow, number):
        mixed = whole + 1.5, whole / 2, narrow * x, narrow * number, whole * number, whole > 0.5
        return (
            *mixed,
            whole.to(torch.uint8) * 100,
            narrow.sum(),
            (whole > 0).sum(),
            narrow > 0.1,
            (narrow * 99) % 6.28,
        )

    x = torch.randn(5)
    given = (
        x,
        torch.arange(5, dtype=torch.int32),
        x.bfloat16(),
        torch.tensor(2.5, dtype=torch.double),
    )
    assert_same(compiled(function)(*given), function(*given))


def test_results_have_eagers_strides_and_share_memory_as_they_do():
    def function(x):
        y = x.t() * 2
        return y, y[1:, ::2], x[0], y.expand(3, -1, -1), x.t().contiguous(), y + 0

    x = torch.randn(4, 6)
    results, expected = compiled(function)(x), function(x)
    assert_same(results, expected)

    def sharing(tensors):
        starts = [tensor.untyped_storage().data_ptr() for tensor in (x, *tensors)]
        return [*map(starts.index, starts)], [tensor.storage_offset() for tensor in tensors]

    assert sharing(results) == sharing(expected)


def test_inputs_and_buffers_are_written():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x, y):
            x[1:].mul_(2)
            self.total += x.sum(0)
            return y + self.total

    models, bases = (
        (compiled(Counter(), strict=False), Counter()),
        [torch.ones(4, 3) for _ in range(2)],
    )
    for _ in range(3):
        assert_same(*(model(x, x[1]) for model, x in zip(models, bases, strict=True)))
        assert_same(*bases)


def test_bfloat16_and_autocast():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()), torch.randn(4, 32)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(compiled(model)(x), model(x), atol=0.03, rtol=0.02)
    model, x = model.bfloat16(), x.bfloat16()
    assert_same(compiled(model)(x), model(x), atol=0.03, rtol=0.02)


def test_a_gradient_is_never_lost():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = compiled(model, strict=False)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="a gradient is needed") as caught:
            gradients = [torch.autograd.grad(fast(own).sum(), model.weight) for own in (x, x[:1])]
        assert len(caught) == 1
        assert_same(gradients[0], torch.autograd.grad(model(x).sum(), model.weight))
        with pytest.raises(Exception, match=r"strict is set, but .* a gradient is needed"):
            compiled(model)(x)
    double = compiled(lambda x: x * 2, strict=False)
    double(x)
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="tangent"):
        assert_same(forward_ad.unpack_dual(double(forward_ad.make_dual(x, x))).tangent, x * 2)


def test_another_device_is_pytorchs():
    with pytest.warns(UserWarning, match="a tensor is on meta"):
        assert compiled(torch.exp, strict=False)(torch.ones(3, device="meta")).is_meta


def test_what_stays_with_pytorch_is_reported(caplog):
    def function(x):
        return torch.fft.rfft(x.exp()).abs().lgamma() * 2 + x[:, :3]

    x, fast = torch.randn(3, 4), compiled(function, strict=False)
    with caplog.at_level(logging.INFO, "kernelwise"):
        assert_same(fast(x), function(x))
    line = "aten.lgamma.default stays with PyTorch, because it has no converter."
    assert line in caplog.messages and line in kw.explain(fast, x).notes
    assert len(kw.tune(fast, x).steps) == 2
    with pytest.raises(Exception, match=r"strict is set, but .*aten.lgamma"):
        compiled(function)(x)


def test_random_numbers_are_drawn_in_eagers_order():
    def function(x):
        first = torch.bernoulli(x.sigmoid())
        second, third = torch.rand(3), torch.rand_like(x * 2)
        return third + 1, first * 3 + second, functional.dropout(x * 2, 0.5), x + torch.randn(3)

    def seeded(own):
        torch.manual_seed(1)
        return own(torch.linspace(-1, 1, 3))

    assert_same(seeded(compiled(function, strict=False)), seeded(function))


def test_attention_stays_whole():
    def function(x, mask):
        first = functional.scaled_dot_product_attention(x, x, x, mask)
        return functional.scaled_dot_product_attention(first, x, x, is_causal=True)

    given, fast = (torch.randn(2, 3, 9, 8), torch.rand(9, 9) > 0.3), compiled(function)
    assert_same(fast(*given), function(*given))
    assert [step.op for step in kw.explain(fast, *given).steps].count("fused_attention") == 2


def test_sizes_that_depend_on_values():
    def function(x):
        return (x[x > 0] * 2).sum() + x.max().item()

    fast = compiled(function, strict=False)
    for x in torch.randn(3, 9):
        assert_same(fast(x), function(x))


@pytest.mark.parametrize("index", [5, -1])
def test_a_bad_index_raises_pytorchs_error(index):
    with pytest.raises(IndexError, match="index out of range"):
        compiled(nn.Embedding(5, 4))(torch.tensor([0, index]))


def test_options():
    x = torch.randn(512, 512)
    assert kw.explain(compiled(torch.exp, threads=1), x).steps[0].threads == 1
    with pytest.raises(Exception, match="unknown option 'thread'"):
        compiled(torch.exp, thread=1)(x)
    with pytest.raises(Exception, match="has no mode 'max-autotune'"):
        torch.compile(torch.exp, backend="kernelwise", mode="max-autotune")(x)


def test_it_follows_pytorchs_thread_count():
    x, before, fast = torch.randn(512, 512), torch.get_num_threads(), compiled(lambda x: x @ x)
    try:
        torch.set_num_threads(1)
        assert kw.explain(fast, x).steps[0].threads == 1
    finally:
        torch.set_num_threads(before)
    assert_same(fast(x), x @ x, atol=1e-3, rtol=1e-4)
    assert _kwnative.swap_openmp(0) == 0


def test_a_second_process_plans_nothing_and_neither_starts_threads_of_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("KERNELWISE_PROGRAM_CACHE_MB")
    script = """
        import torch
        torch.manual_seed(0)
        model, x = torch.nn.Linear(300, 300), torch.randn(300, 300)
        with torch.inference_mode():
            fast = torch.compile(model, backend="kernelwise", options={"frozen": True})
            torch.testing.assert_close(fast(x), model(x))
        print(kw.stats().programs_chosen, kw._kwnative.worker_count())
    """
    assert [run_python(script).split() for _ in range(2)] == [["1", "0"], ["0", "0"]]


@pytest.mark.parametrize("entry", [kw.jit, kw.load_onnx])
def test_other_entries_point_to_the_backend(entry):
    with pytest.raises(TypeError, match=r'torch.compile\(module, backend="kernelwise"\)'):
        entry(nn.Linear(2, 2))
