"""ONNX's own node cases, on plain and quantised tensors, without training and random ones."""

import re
import warnings
from copy import deepcopy

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from sampling import sample

import kernelwise as kw
from kernelwise.frontends.onnx.flow import PythonCall
from kernelwise.frontends.onnx.operators import OPERATORS
from kernelwise.frontends.onnx.python_steps import notes
from kernelwise.onnx import Backend

from support import DTYPES

PLAIN = {helper.np_dtype_to_tensor_dtype(dtype) for dtype in DTYPES}

QUANTISATION = re.compile("test_((de|dynamic)?quantizelinear|qlinear|(conv|matmul)integer)")
TRAINING = re.compile("test_(training|adam|adagrad|(nesterov_)?momentum|batchnorm.*training)")
RANDOM = re.compile("test_(bernoulli|random|multinomial)")
# The expansion cancels where these cases expect the op itself not to. ONNX Runtime misses them too.
CANCELLING = re.compile(r"test_logsoftmax_small_log_probability_float(32|64).*_expanded")

# Not's cases are of opset 1. The others are random, take sequences, or are not ONNX's own.
TESTED_ELSEWHERE = {"Not", "Bernoulli", "Multinomial"} | {
    op for op, facts in OPERATORS.items() if facts.signature or re.search("Random|Sequence", op)
}


def is_in_scope(case):
    graph = case.model.graph
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    taken = types <= PLAIN or QUANTISATION.match(case.name)
    return taken and not any(x.match(case.name) for x in (TRAINING, RANDOM, CANCELLING))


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


@pytest.mark.filterwarnings("ignore:.*will run in onnx.reference")
def test_node_cases_are_right_or_refused(cases):
    assert len(cases) > 1900
    refused, wrong, in_python = {}, {}, set()
    for case in cases:
        try:
            flow = kw.load_onnx(case.model).loaded.flow
        except kw.ModelError as error:
            refused[case.name] = str(error)
            continue
        if (
            any(notes(call) for call in flow.callees if isinstance(call, PythonCall))
            if flow
            else ()
        ):
            in_python.add(case.name)
    # Loading is quick and running is not. Each op's own cases, and the expanded, have a sample.
    accepted = [case for case in cases if case.name not in refused]
    for case in sample(accepted, 1 / 20, lambda case: case.name, group_of):
        try:
            with kw.config(frozen=True, kernel="simd*"):
                check(case)
        except kw.ModelError as error:
            refused[case.name] = str(error)
        except Exception as error:
            wrong[case.name] = repr(error)[:400]
    generated = len(cases) - len(refused) - len(in_python)
    print(f"{len(cases)} cases: {generated} on generated kernels, {len(in_python)} with a step in")
    print(f"NumPy or onnx.reference, and {len(refused)} refused:", *refused)
    assert not wrong
    assert len(refused) <= 0.025 * len(cases) and generated >= 0.9 * len(cases)
    assert all("not supported" in message for message in refused.values())
    tried = {n.op_type for c in cases if c.name not in refused for n in c.model.graph.node}
    assert OPERATORS.keys() - tried <= TESTED_ELSEWHERE


@pytest.mark.parametrize("constant_weights", [False, True])
def test_quantisation_cases_are_exact(cases, constant_weights):
    """With every input but the first as a constant, the products run on the integer kernels."""
    chosen = [x for x in cases if QUANTISATION.match(x.name) and "float6" not in x.name]
    assert len(chosen) >= 45
    for case in sample(chosen, 1 / 3, lambda case: case.name, group_of):
        (inputs, outputs), model = case.data_sets[0], deepcopy(case.model)
        feed = {x.name: as_array(y) for x, y in zip(model.graph.input, inputs, strict=True)}
        for name in [*feed][1:] if constant_weights else ():
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(name), name))
        with kw.config(kernel="simd*"):
            results = kw.load_onnx(model).run(None, feed)
        for result, expected in zip(results, map(as_array, outputs), strict=True):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape), case.name
            np.testing.assert_array_equal(result.astype("f8"), expected.astype("f8"), case.name)
