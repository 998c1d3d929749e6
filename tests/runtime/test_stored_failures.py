"""A program that is loaded from disk raises the errors that it did when it was chosen."""

import numpy as np
import pytest
from onnx_graphs import model_of, node, normal
from program_stores import cache, counts, restart, stored_files  # noqa: F401

import kernelwise as kw
from kernelwise.core.errors import BoundsError


@pytest.mark.parametrize("length", [2, "n"])
def test_an_index_out_of_range_still_names_its_node(length, tmp_path):
    nodes, table = [node("Gather", ["table", "x"], ["y"], name="lookup")], normal(5, 3)
    path = tmp_path / "model.onnx"
    path.write_bytes(model_of(nodes, {"x": ("i8", [length])}, {"table": table}).SerializeToString())
    np.testing.assert_array_equal(kw.load_onnx(path)(np.int64([4, -5])), table[[4, 0]])
    restart()
    with pytest.raises(BoundsError, match=r"^Gather node 'lookup': an index is out of bounds$"):
        kw.load_onnx(path)(np.int64([0, 5]))
    assert counts() == (1, 0)
    assert not any("lookup" in file.name for file in stored_files("programs"))
