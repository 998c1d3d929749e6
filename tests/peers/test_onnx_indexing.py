"""The ops that index, order, select and resample, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from indexing_nodes import CASES, Case, make
from onnx_graphs import assert_agrees
from sampling import sweep
from size_streams import guarded, random_sizes

import kernelwise as kw

onnxruntime.set_default_logger_severity(4)

_ROUNDED = ("GridSample", "RoiAlign")  # all others must give the same bits


def session_of(model):
    """With several threads, ONNX Runtime applies a ScatterND's equal indices in any order."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def compare(model, session, case, feed):
    for result, right in zip(model.run(None, feed), session.run(None, case.feed), strict=True):
        assert_agrees(result, right, 1e-5 * (case.op in _ROUNDED))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", CASES)
@sweep(1 / 4, per=lambda kind, seed: kind)
def test_fixed_shapes_on_kernels_and_folded_at_load(kind, seed):
    (sizes,) = random_sizes(1, 3, seed, (1, 1, 2, 3, 7, 17, 33))
    case = make(kind, seed, sizes)
    session = session_of(case.model())
    with kw.config(kernel="simd*"):
        compare(kw.load_onnx(case.model()), session, case, case.feed)
        compare(kw.load_onnx(case.model(folded=True)), session, case, {})


@pytest.mark.parametrize("seed", range(12, 18))
@pytest.mark.parametrize("kind", CASES)
@sweep(1 / 3, per=lambda kind, seed: kind)
def test_dynamic_axes_at_many_sizes(kind, seed):
    proto = make(kind, seed, (2, 2, 2)).model(dynamic=True)
    model, session = kw.load_onnx(proto), session_of(proto)
    stream = [*random_sizes(8, 3, seed, (2, 3, 5, 16, 17, 33)), (2, 3, 1100), (1, 1, 1)]
    with kw.config(kernel="simd*"):
        for n, sizes in enumerate(stream):
            case = make(kind, seed, sizes)
            compare(model, session, case, {name: guarded(x, n) for name, x in case.feed.items()})


def test_a_long_sum_has_the_same_rounding():
    """A vocoder takes the sine of such a sum, so any other order would be audible."""
    x = np.random.default_rng(0).random((1, 70001, 9), np.float32)
    case = Case("CumSum", [x, [1]], {}, 14)
    compare(kw.load_onnx(case.model()), session_of(case.model()), case, case.feed)
