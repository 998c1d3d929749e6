"""Of the ops that index, order and resample, the GPU has only `gather`."""

import numpy as np
import pytest
from gpu_kit import to_gpu, to_host
from indexing_nodes import CASES, Case, make
from onnx_graphs import normal

import kernelwise as kw
from kernelwise.core.errors import BoundsError

_ON_GPU = ("GatherElements", "GatherND", "ReverseSequence", "OneHot")


@pytest.mark.parametrize("kind", CASES)
def test_an_op_is_right_or_says_that_it_has_no_kernel(kind):
    case = make(kind, 0, (3, 4, 5))
    model, feed = kw.load_onnx(case.model()), {n: to_gpu(x) for n, x in case.feed.items()}
    if case.op not in _ON_GPU:
        with pytest.raises(kw.Error, match=r"no kernel can run|must be on the host"):
            model.run(None, feed)
    else:
        np.testing.assert_array_equal(
            to_host(model.run(None, feed)[0]), model.run(None, case.feed)[0]
        )


def test_an_index_out_of_range_names_its_node():
    case = Case("Gather", [normal(3, 4), np.int64([0, 3])], {}, 13)
    with pytest.raises(BoundsError, match=r"^Gather node 'under test': an index is out of bounds$"):
        kw.load_onnx(case.model())(*map(to_gpu, case.feed.values()))
