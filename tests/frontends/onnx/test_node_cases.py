"""ONNX's own node cases, for every op that is read, on plain numeric and bool tensors."""

import re
import warnings

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from sampling import sample

import kernelwise as kw
from kernelwise.frontends.onnx.operators import OPERATORS
from kernelwise.onnx import Backend

from support import DTYPES

PLAIN = {helper.np_dtype_to_tensor_dtype(dtype) for dtype in DTYPES}


def is_in_scope(case):
    """The expansion of LogSoftmax cancels where these cases expect the op itself not to."""
    graph = case.model.graph
    if re.match(r"test_logsoftmax_small_log_probability_float(32|64).*_expanded", case.name):
        return False
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    return types <= PLAIN and {node.op_type for node in graph.node} <= OPERATORS.keys()


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def check(case):
    prepared = Backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        results = prepared.run([*map(as_array, inputs)])
        for result, expected in zip(results, map(as_array, outputs), strict=True):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(result, expected)
                continue
            # ONNX's runner allows two steps of bfloat16, whose one step is beyond its usual bound.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(result.astype("f8"), expected.astype("f8"), rtol, case.atol)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in load_model_tests(kind="node") if is_in_scope(case)]


def group_of(case):
    first, *others = case.model.graph.node
    return "float16" in case.name or "fp16" in case.name if others else first.op_type


def test_node_cases_are_right_or_refused(cases):
    assert len(cases) > 900
    refused, wrong = {}, {}
    for case in cases:
        try:
            Backend.prepare(case.model)
        except kw.ModelError as error:
            refused[case.name] = str(error)
    # Loading is quick and running is not. Each op's own cases, and the expanded, have a sample.
    accepted = [case for case in cases if case.name not in refused]
    for case in sample(accepted, 1 / 12, lambda case: case.name, group_of):
        try:
            with kw.config(frozen=True):
                check(case)
        except kw.ModelError as error:
            refused[case.name] = str(error)
        except Exception as error:
            wrong[case.name] = repr(error)[:400]
    print(f"{len(cases)} cases, of which {len(refused)} are refused:", *refused)
    assert not wrong
    assert len(refused) <= 0.025 * len(cases)
    assert all("not supported" in message for message in refused.values())
    tried = {n.op_type for c in cases if c.name not in refused for n in c.model.graph.node}
    assert OPERATORS.keys() - tried <= {"Not"}  # whose cases are of opset 1
