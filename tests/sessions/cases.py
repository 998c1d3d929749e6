"""Calls to ONNX Runtime's API, with what each gives. tests/peers makes them on the real package.

Each takes the module, which is ours or the real one, and a folder.
"""

import copy
import os
import pickle
import queue

import numpy as np
import onnx
from onnx_graphs import declared, model_of, node

X, W = np.arange(6, dtype="f4").reshape(2, 3), np.float32([10, 20, 30])
CPU = "CPUExecutionProvider"


def serialised(nodes, inputs, weights=None, outputs=("y",), opset=18):
    return model_of(nodes, inputs, weights, outputs, opset).SerializeToString()


def adder(overridable=False):
    """y = x + w, and z = -y."""
    nodes = [node("Add", ["x", "w"], ["y"]), node("Neg", ["y"], ["z"])]
    model = onnx.load_from_string(serialised(nodes, {"x": ["n", 3]}, {"w": W}, ("y", "z")))
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    model.graph.input.extend([declared("w", W)] * overridable)
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    return model.SerializeToString()


def binary(op, second=np.float32):
    return serialised([node(op, ["a", "b"], ["y"])], {"a": ["n"], "b": (second, ["m"])})


def written(folder, content):
    (folder / "model.onnx").write_bytes(content)
    return folder / "model.onnx"


def with_values(options, **values):
    for name, value in values.items():
        setattr(options, name, value)
    return options


def run(ort, feed, names=None, run_options=None, model=None, method=None):
    """`method` is one of `SessionOptions`, and its arguments."""
    options = ort.SessionOptions()
    if method:
        getattr(options, method[0])(*method[1:])
    return ort.InferenceSession(model or adder(), options).run(names, feed, run_options)


def value(ort, array):
    return ort.OrtValue.ortvalue_from_numpy(array)


def bound(ort, inputs, outputs):
    """An output is bound to an array, or to None for the run to allocate."""
    session = ort.InferenceSession(adder())
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for name, array in outputs.items():
        if array is None:
            binding.bind_output(name)
        else:
            binding.bind_ortvalue_output(name, value(ort, array))
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def with_another_sessions_binding(ort, _):
    ort.InferenceSession(adder()).run_with_iobinding(ort.InferenceSession(adder()).io_binding())


def loading(model):
    return lambda ort, folder: ort.InferenceSession(written(folder, model))


def running(feed, names=None, **more):
    return lambda ort, _: run(ort, feed, names, **more)


def setting(**values):
    return lambda ort, _: with_values(ort.SessionOptions(), **values)


NEG = [node("Neg", ["x"], ["y"])]
BY_NAME, BY_DENOTATION = (f"add_free_dimension_override_by_{by}" for by in ("name", "denotation"))
FAULTS = {
    "no file": ("NoSuchFile", lambda ort, folder: ort.InferenceSession(folder / "none.onnx")),
    "a folder": ("InvalidProtobuf", lambda ort, folder: ort.InferenceSession(folder)),
    "not a model": ("InvalidProtobuf", loading(b"hello world")),
    "truncated": ("InvalidProtobuf", loading(adder()[:50])),
    "empty": ("InvalidArgument", loading(b"")),
    "an undefined value": ("InvalidArgument", loading(serialised(NEG, {"a": [1]}))),
    "a future opset": ("Fail", loading(serialised(NEG, {"x": [1]}, opset=99))),
    "mixed types": ("Fail", loading(binary("Add", np.int64))),
    "too many inputs": ("InvalidGraph", loading(binary("Neg"))),
    "a bytearray": ("TypeError", lambda ort, _: ort.InferenceSession(bytearray(adder()))),
    "providers for options": ("TypeError", lambda ort, _: ort.InferenceSession(adder(), [CPU])),
    "a missing input": ("ValueError", running({})),
    "a misspelt input": ("ValueError", running({"X": X})),
    "an extra input": ("InvalidArgument", running({"x": X, "q": X})),
    "a constant as input": ("InvalidArgument", running({"x": X, "w": W})),
    "an unknown output": ("InvalidArgument", running({"x": X}, ["q"])),
    "a string of outputs": ("TypeError", running({"x": X}, "y")),
    "a wrong dtype": ("InvalidArgument", running({"x": X.astype("f8")})),
    "a wrong rank": ("InvalidArgument", running({"x": W})),
    "a wrong extent": ("InvalidArgument", running({"x": X.T})),
    "a wrong initializer": ("InvalidArgument", running({"x": X, "w": X}, model=adder(True))),
    "a fixed name": ("InvalidArgument", running({"x": X}, method=(BY_NAME, "n", 5))),
    "a fixed role": ("InvalidArgument", running({"x": X}, method=(BY_DENOTATION, "DATA_BATCH", 5))),
    "a tuple": ("RuntimeError", running({"x": ((1, 2, 3),)})),
    "None": ("Fail", running({"x": None})),
    "no broadcast": ("Fail", running({"a": W, "b": W[:2]}, model=binary("Add"))),
    "an index": (
        "InvalidArgument",
        running({"a": W, "b": np.int64([3])}, model=binary("Gather", np.int64)),
    ),
    "wrong run options": ("TypeError", running({"x": X}, run_options=3)),
    "terminated": (
        "Fail",
        lambda ort, _: run(ort, {"x": X}, None, with_values(ort.RunOptions(), terminate=True)),
    ),
    "pickling": ("TypeError", lambda ort, _: pickle.dumps(ort.InferenceSession(adder()))),
    "a deep copy": ("TypeError", lambda ort, _: copy.deepcopy(ort.InferenceSession(adder()))),
    "a misspelt option": ("AttributeError", setting(intra_op_threads=1)),
    "a float of threads": ("TypeError", setting(intra_op_num_threads=2.0)),
    "an int for an enum": ("TypeError", setting(graph_optimization_level=1)),
    "no entry": ("RuntimeError", lambda ort, _: ort.RunOptions().get_run_config_entry("a")),
    "no library": ("Fail", running({}, method=("register_custom_ops_library", "./none.so"))),
    "a severity": ("RuntimeError", lambda ort, _: ort.set_default_logger_severity(7)),
    "a value of a list": ("RuntimeError", lambda ort, _: value(ort, [1])),
    "a value on a GPU": ("RuntimeError", lambda o, _: o.OrtValue.ortvalue_from_numpy(X, "cuda")),
    "a shorter update": ("RuntimeError", lambda ort, _: value(ort, X.copy()).update_inplace(W)),
    "no bound output": ("RuntimeError", lambda ort, _: bound(ort, {"x": X}, {})),
    "no bound input": ("RuntimeError", lambda ort, _: bound(ort, {}, {"y": None})),
    "binding no input": ("RuntimeError", lambda ort, _: bound(ort, {"q": X}, {"y": None})),
    "binding no output": ("RuntimeError", lambda ort, _: bound(ort, {"x": X}, {"q": None})),
    "a short buffer": ("RuntimeError", lambda ort, _: bound(ort, {"x": X}, {"y": X[:1].copy()})),
    "a wide buffer": ("RuntimeError", lambda ort, _: bound(ort, {"x": X}, {"y": X.astype("f8")})),
    "another's binding": ("ValueError", with_another_sessions_binding),
}


def described(ort, folder):
    options = with_values(ort.SessionOptions(), intra_op_num_threads=np.int64(1))
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(written(folder, adder(True)), options, [CPU], [{"a": 1}])
    options.intra_op_num_threads = 2
    session.set_providers([(CPU, {})])
    ports = *session.get_inputs(), *session.get_outputs(), *session.get_overridable_initializers()
    return [
        [f"{port.name}: {port.type}{port.shape}" for port in ports],
        session._model_path == str(folder / "model.onnx"),
        session._providers == session.get_providers() == [CPU],
        session._provider_options == session.get_provider_options() == {CPU: {}},
        session.get_modelmeta().custom_metadata_map["labels"],
        session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning"),
        session.end_profiling(),
    ]


def subclassed(ort, folder):
    class Session(ort.InferenceSession):
        def __init__(self, path):
            super().__init__(path_or_bytes=path, sess_options=None, providers=None, unknown=1)
            self.engine = "mine"

    session = copy.copy(Session(os.fspath(written(folder, adder()))))
    return [*session.run(output_names=["y"], input_feed={"x": X}), session.engine]


def through_pointers(ort, _):
    """The input changes after it has been bound."""
    session, x, y = ort.InferenceSession(adder()), np.zeros_like(X), np.zeros_like(X)
    binding = ort.IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z", "cpu")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    x[...] = X
    binding.synchronize_inputs()
    session.run_with_iobinding(binding, ort.RunOptions())
    return [y, *(output.numpy() for output in binding.get_outputs())]


def through_values(ort, _):
    x = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    x.update_inplace(X)
    (y,) = ort.InferenceSession(adder()).run_with_ort_values(["y"], {"x": x})
    shares = value(ort, X).data_ptr() == X.ctypes.data
    return [y.numpy(), y.shape(), y.data_type(), y.element_type(), y.device_name(), shares]


def asynchronously(ort, _):
    answers = queue.Queue()
    options = with_values(ort.SessionOptions(), intra_op_num_threads=2)
    session = ort.InferenceSession(adder(), options)
    session.run_async(["y"], {"x": X}, lambda *answer: answers.put(answer), "mine")
    outputs, *rest = answers.get(timeout=60)
    return [*outputs, *rest]


def with_external_data(ort, folder):
    """The model is given as bytes, so an entry must say where its data is."""
    model, path = onnx.load_from_string(adder()), folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    key = "session.model_external_initializers_file_folder_path"
    method = "add_session_config_entry", key, str(folder)
    return run(ort, {"x": X}, ["y"], model=path.read_bytes(), method=method)


def with_a_shared_weight(ort, _):
    weight = value(ort, 2 * W)
    return run(ort, {"x": X}, ["y"], method=("add_initializer", "w", weight))


SCALAR = serialised(NEG, {"x": []})
PORTS = [f"{name}: tensor(float)['n', 3]" for name in "xyz"] + ["w: tensor(float)[3]"]
ANSWERS = {
    "all outputs": (running({"x": X}), [X + W, -X - W]),
    "an empty list of outputs": (running({"x": X}, []), [X + W, -X - W]),
    "a tuple of outputs": (running({"x": X}, ("z", "y", "z")), [-X - W, X + W, -X - W]),
    "an iterator of outputs": (lambda ort, _: run(ort, {"x": X}, map(str, "z")), [-X - W]),
    "a list": (running({"x": X.astype(int).tolist()}, ["y"]), [X + W]),
    "a subclass of ndarray": (running({"x": np.ma.array(X)}, ["y"]), [X + W]),
    "a strided array": (running({"x": X[::-1, ::-1]}, ["y"]), [X[::-1, ::-1] + W]),
    "an empty batch": (running({"x": X[:0]}, ["y"]), [X[:0]]),
    "a value": (lambda ort, _: run(ort, {"x": value(ort, X)}, ["y"], ort.RunOptions()), [X + W]),
    "a vector for a scalar": (running({"x": W[:1]}, model=SCALAR), [-W[:1]]),
    "an initializer": (running({"x": X, "w": -W}, ["y"], model=adder(True)), [X - W]),
    "None for one": (running({"x": X, "w": None}, ["y"], model=adder(True)), [X + W]),
    "a fixed size": (running({"x": X}, ["y"], method=(BY_NAME, "n", 2)), [X + W]),
    "a shared weight": (with_a_shared_weight, [X + 2 * W]),
    "external data": (with_external_data, [X + W]),
    "bound arrays": (lambda o, _: bound(o, {"x": X}, {"z": X * 0, "y": None}), [-X - W, X + W]),
    "pointers": (through_pointers, [X + W, -X - W, X + W]),
    "values": (through_values, [X + W, [2, 3], "tensor(float)", 1, "cpu", True]),
    "run_async": (asynchronously, [X + W, "mine", ""]),
    "a subclass": (subclassed, [X + W, "mine"]),
    "descriptions": (described, [PORTS, True, True, True, "a,b", "0", ""]),
}


def check_answer(name, ort, folder):
    call, expected = ANSWERS[name]
    found = call(ort, folder)
    assert type(found) is list and [*map(type, found)] == [*map(type, expected)]
    for result, right in zip(found, expected, strict=True):
        np.testing.assert_array_equal(result, right, strict=True)
