import numpy as np
import pytest

import kernelwise as kw

X, W = np.ones((1, 4, 8, 8), "f4"), np.ones((6, 4, 3, 3), "f4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: kw.conv(X[:, :3], W),
            r"conv: x has 3 channels \(shape \(1, 3, 8, 8\), layout NCHW\) but weight expects 4",
        ),
        (lambda: kw.conv(X, W, groups=3), "groups=3 must divide"),
        (lambda: kw.conv(X, W, groups=0), "groups=0"),
        (lambda: kw.conv(X, W, stride=0), "stride must be at least 1"),
        (lambda: kw.conv(X, W, stride=(1, 1, 1)), "stride .* has 3 values"),
        (
            lambda: kw.conv(X, W, dilation=4),
            "weight's window .* reaches over 9 elements, but x has only 8",
        ),
        (lambda: kw.conv(X, W, padding=-1), "padding must be at least 0"),
        (lambda: kw.conv(X, W, padding="full"), "padding must be"),
        (lambda: kw.conv(X, W, padding=[(1, 2, 3), 1]), "padding"),
        (lambda: kw.conv(X, W, np.ones(5)), r"bias has shape \(5,\) but weight has 6"),
        (lambda: kw.conv(X, W, layout="NCL"), "NCL has 3 axes but x has 4"),
        (lambda: kw.conv(X, W[0]), "needs a batch, channels and 1 spatial"),
        (lambda: kw.conv(X, W[0, 0]), "weight has shape"),
        (lambda: kw.conv(X * 1j, W), "not defined for complex"),
        (lambda: kw.conv(np.ma.array(X), W), "x is a masked array"),
        (lambda: kw.conv(X, W, out=X.copy()), r"\(1, 6, 6, 6\) but out has shape \(1, 4, 8, 8\)"),
        (lambda: kw.conv_transpose(X, W), "x has 4 channels .* expects 6"),
        (lambda: kw.conv_transpose(X, W[:4], output_padding=1), "output_padding"),
        (lambda: kw.conv_transpose(X, W[:4], padding=5), "padding 5 leaves no output"),
        (lambda: kw.conv_transpose(X[:, :, :0], W[:4]), r"no elements along .* \(0, 8\)"),
        (lambda: kw.max_pool(X, 9), "size .* reaches over 9"),
        (lambda: kw.max_pool(X, 0), "size must be at least 1"),
        (lambda: kw.avg_pool(X, 2, stride=0), "stride must be at least 1"),
        (lambda: kw.avg_pool(X, 2, padding=2), "padding 2 must be less"),
        (lambda: kw.matmul(X, W), "a has 8 columns .* but b has 3 rows"),
        (lambda: kw.matmul(X, np.ones((3, 8, 2))), "batch axes"),
        (lambda: kw.matmul(X, 2.0), "each needs an axis"),
        (lambda: kw.linear(X, W[0, 0]), "expects 3 features"),
        (lambda: kw.batch_norm(X, np.ones(4), np.ones(3)), r"var has shape \(3,\)"),
        (lambda: kw.layer_norm(X, np.ones(4)), r"weight has shape \(4,\)"),
        (lambda: kw.layer_norm(X, eps=-1), "eps"),
        (lambda: kw.softmax(X, 4), "axis 4 but x has 4"),
        (lambda: kw.max_pool(X, 1, stride=2**64 + 1), "stride must be under 2"),
        (lambda: kw.conv(*np.ones((2, 1, 1, 1, 1)), padding=2**31), "too large"),
        (lambda: kw.add((line := np.broadcast_to(0.0, 2**31)), line[:, None]), "too large"),
        (lambda: kw.sum(X, (1, -3)), "repeats an axis"),
        (lambda: kw.max(X[:0]), "nothing to compare"),
        (lambda: kw.mean(X, out=np.zeros((), int)), "float32 but out is int64"),
    ],
)
def test_the_error_names_the_argument(call, message):
    with pytest.raises(kw.Error, match=message):
        call()


def test_network_ops_inside_jit():
    def network(x):
        y = kw.max_pool(kw.relu(kw.conv(x, W, padding=1) - 20), 2)
        return kw.softmax(
            kw.linear(kw.mean(y, (2, 3)), np.eye(6, dtype="f4")[:2])
            @ np.float32([[1, 2], [3, 4]])
            / 50
        )

    with kw.config(kernel="simd*"):
        np.testing.assert_allclose(kw.jit(network)(X), network(X), rtol=1e-6)
