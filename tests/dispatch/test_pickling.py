"""Ops, jit functions and models in other processes."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import textwrap

import cloudpickle
import numpy as np
import onnx
import pytest
from onnx_graphs import model_of, node, normal, one_node, small_network

import kernelwise as kw
from kernelwise.core import errors
from kernelwise.dispatch.calls import pickling
from kernelwise.dispatch.calls.op_function import OpFunction

from support import assert_same, bfloat16, run_python

X = normal(2, 3, 8, 21)

LIBRARY = """
import numpy as np
import kernelwise as kw

GAIN = np.float32([1, 2, 3])

@kw.jit
def scaled(x):
    return x * GAIN

@kw.jit
def raised(x, n):
    return x if n == 1 else scaled(x) * raised(x, n - 1)

def plain(x):
    return x + GAIN

shifted = kw.jit(plain)

@kw.op
def doubled(x):
    return x + x

@doubled.kernel(params={"by": [2]}, supports=lambda problem: problem.inputs[0].size > 1)
def multiplying(x, *, by):
    return x * by

class Layer:
    def __init__(self, bias):
        self.bias = bias

    @kw.jit
    def apply(self, x):
        return kw.relu(x - self.bias) * Layer.sign()

    @staticmethod
    def sign():
        return -1

CALLS = [
    (kw.negative, (), [-1, -2, -3]),
    (scaled, (), [1, 4, 9]),
    (raised, (2,), [1, 8, 27]),
    (shifted, (), [2, 4, 6]),
    (doubled, (), [2, 4, 6]),
    (Layer(2).apply, (), [0, 0, -1]),
]
"""


def run_script(folder, text):
    (folder / "script.py").write_text(text)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=folder, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr


def test_every_builtin_op_goes_by_name():
    public = [getattr(kw, name) for name in kw.__all__]
    ops = [value for value in public if isinstance(value, OpFunction)]
    assert len(ops) > 35 and all(pickle.loads(pickle.dumps(op)) is op for op in ops)


@pytest.mark.parametrize("place", ["script", "module"])
def test_process_pools(tmp_path, place):
    (tmp_path / "library.py").write_text(LIBRARY)
    onnx.save(small_network(), tmp_path / "m.onnx")
    script = """
        import copy, multiprocessing, pickle

        if __name__ == "__main__":
            kw.set_config(frozen=True)
            for function in (scaled, doubled, Layer.apply):
                assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
            model, image = kw.load_onnx("m.onnx"), np.ones((1, 3, 8, 21), "f4")
            large = np.ones((200_000, 3), "f4")
            expected = scaled(large)  # the thread pool is running when the process forks
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    for function, arguments, right in CALLS:
                        assert pool.apply(function, (GAIN, *arguments)).tolist() == right
                    assert (pool.apply(scaled, (large,)) == expected).all()
                    (step,) = pool.apply(kw.explain, (doubled, GAIN)).steps
                    assert step.kernel.op == f"{doubled.__module__}.doubled"
                    assert len(step.candidates) == 2
                    assert pool.apply(copy.copy, (scaled,)) is scaled
                    np.testing.assert_allclose(pool.apply(model, (image,)), model(image), atol=1e-5)
    """
    start = LIBRARY if place == "script" else "from library import *\n"
    run_script(tmp_path, start + textwrap.dedent(script))


@pytest.mark.parametrize(
    "start",
    [LIBRARY, "import cloudpickle, library\ncloudpickle.register_pickle_by_value(library)\n"],
    ids=["script", "module"],
)
def test_cloudpickle_sends_what_the_other_process_cannot_import(tmp_path, start):
    (tmp_path / "library.py").write_text(LIBRARY)
    script = """
        import cloudpickle, pathlib, sys
        home = sys.modules.get("library", sys.modules["__main__"])
        lambdas = [(home.kw.jit(lambda x, y=home.GAIN: x - y), (), [0, 0, 0])]
        sent = [cloudpickle.dumps(call) for call in home.CALLS + lambdas]
        pathlib.Path("sent").write_bytes(cloudpickle.dumps(sent))
    """
    run_script(tmp_path, start + textwrap.dedent(script))
    run_python(f"""
        import cloudpickle, pathlib, pickle
        x = np.float32([1, 2, 3])
        for sent in pickle.loads(pathlib.Path({str(tmp_path / "sent")!r}).read_bytes()):
            # As a scheduler does, it sends on what it has received.
            function, arguments, right = pickle.loads(cloudpickle.dumps(pickle.loads(sent)))
            assert function(x, *arguments).tolist() == right
            if function.__name__ == "doubled":
                with kw.config(kernel="multiplying"):
                    assert function(x).tolist() == right
    """)


def test_a_function_that_arrives_with_every_task_is_planned_once():
    gain = np.float32([2])
    function = kw.jit(lambda x: x * gain)
    first = pickle.loads(cloudpickle.dumps(function))
    assert_same(first(X), X * 2)
    assert first is not function and inspect.signature(first) == inspect.signature(function)
    assert pickle.loads(cloudpickle.dumps(function)) is first
    gain = np.float32([3])
    assert_same(pickle.loads(cloudpickle.dumps(function))(X), X * 3)


def test_only_so_many_received_functions_are_kept():
    for n in range(3 * pickling.MAX_RECEIVED):
        pickle.loads(cloudpickle.dumps(kw.jit(lambda x, n=n: x + n)))
    assert len(pickling._received) == pickling.MAX_RECEIVED


def test_pickle_refuses_a_lambda_as_it_does_a_plain_one():
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        pickle.dumps(kw.jit(lambda x: x))


def test_a_model_does_not_need_its_files_again(tmp_path):
    proto = small_network()
    onnx.helper.set_model_props(proto, {"labels": "abc"})
    onnx.save(
        proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    model = kw.load_onnx(tmp_path / "m.onnx")
    for path in tmp_path.glob("m.*"):
        path.unlink()
    twin = pickle.loads(pickle.dumps(model))
    assert twin is not model and twin is pickle.loads(pickle.dumps(model))
    assert repr(twin) == repr(model) and twin.get_modelmeta() == model.get_modelmeta()
    assert (twin.get_inputs(), twin.get_outputs()) == (model.get_inputs(), model.get_outputs())
    with kw.config(frozen=True):
        assert_same(twin.run(None, {"x": X})[0], model(X))
    assert copy.deepcopy(model) is model


@pytest.mark.parametrize(
    ("proto", "x"),
    [
        (one_node("ConstantOfShape", ("int64", [2])), np.int64([2, 3])),
        (one_node("Add", X.astype(bfloat16), X[0].astype(bfloat16)), X.astype(bfloat16)),
        (one_node("Clip", X, opset=9, min=0.5), X),
        (
            model_of(
                [node("Transpose", ["w"], ["folded"]), node("MatMul", ["x", "folded"], ["y"])],
                {"x": X, "w": [4, 21]},
                {"w": normal(4, 21)},
                outputs=["y", "folded", "x"],
            ),
            X,
        ),
    ],
    ids=["deciding", "bfloat16", "old opset", "folded"],
)
def test_kinds_of_model(proto, x):
    model = kw.load_onnx(proto)
    sent = pickle.dumps(model)
    with kw.config(frozen=True):
        expected = model.run(None, {"x": x})
        del model
        gc.collect()
        for pair in zip(pickle.loads(sent).run(None, {"x": x}), expected, strict=True):
            assert_same(*pair)


def test_errors_and_descriptions_come_back_from_a_worker():
    for kind in vars(errors).values():
        if isinstance(kind, type):
            twin = pickle.loads(pickle.dumps(kind("conv: the cause")))
            assert (type(twin), str(twin)) == (kind, "conv: the cause")
    for value in (
        kw.Layout("NCHW16c"),
        kw.LayoutHint("conv", "NHWC"),
        kw.Requires(cpu_features=["avx2"]),
        kw.Priority.HIGH,
        kw.dtype_info("float32"),
    ):
        assert pickle.loads(pickle.dumps(value)) == value
    for report in (kw.explain(kw.add, X, 1), kw.explain(kw.load_onnx(small_network()), X)):
        assert str(pickle.loads(pickle.dumps(report))) == str(report)
