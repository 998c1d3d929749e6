"""The readers of outside data. Each takes any bytes, and either refuses them or gives a result that
can be used. `samples` are well-formed inputs to start from."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx_graphs import normal, one_node, small_network

import kernelwise as kw
from kernelwise.core.system.files import cache_folder
from kernelwise.tuning.store import record_files

_AWKWARD_INTEGERS = (0, 1, -1, 2, 3, 4, -2, -5, 7, 33, 2**31, 2**62, 2**63 - 1, -(2**63))
_AWKWARD_FLOATS = (0.0, -1.0, 0.3, 1e-45, 1e9, 3e38, np.inf, np.nan)
_X = np.ones(100, "f4")


class Reader(NamedTuple):
    read: Callable[[bytes], bool]  # whether it was accepted
    samples: Callable[[], list]
    mutate: Callable | None = None  # (bytes, Draw): a change that keeps the syntax


def read_layout(data):
    try:
        layout = kw.Layout(data.decode("utf-8", "surrogateescape"))
    except kw.LayoutError:
        return False
    assert kw.Layout(str(layout)) == layout
    assert layout.permutation_to(layout) == tuple(range(layout.ndim))
    return True


def read_identifier(data):
    text = data.decode("utf-8", "surrogateescape")
    kw.registry.lookup(text)
    try:
        key = kw.KernelKey.parse(text)
    except kw.Error:
        return False
    again = kw.KernelKey.parse(key.identifier)
    assert (again, again.params, again.dtypes) == (key, key.params, key.dtypes)
    return True


def _identifiers():
    return [
        b"matmul/tiled[float32,bfloat16]@cpu:NCHW8c(tile=256,order=('a',(1.5,None)),on=True)",
        *(key.identifier.encode() for key in _keys()),
    ]


def _keys():
    yield kw.KernelKey("my op", "a/b", ["f4", "q8"], "cuda", "NHWC", {"scale": -1e999, "s": "'\\"})
    yield from (kernel.key for kernel in list(kw.registry)[::80])


def _tuned_calls():
    network = kw.jit(lambda x: kw.max_pool(kw.max_pool(x, 2), 2))
    return [(kw.negative, _X), (network, np.ones((1, 8, 8, 8), "f4")), (_doubled, _X)]


@kw.op(name="fuzzed")
def _doubled(x):
    return x * 2


@_doubled.kernel
def _added(x):
    """It takes no `out`, whose shape a tuning file is trusted to state."""
    return x + x


def _tuning_files():
    """One for each record, of calls that `read_tuning` makes again."""
    record_files.clear()
    with kw.config(budget=0.5):
        for call in _tuned_calls():
            kw.tune(*call)
    kw.export_tuning(path := cache_folder() / "fuzzed.json")
    whole = json.loads(path.read_text())
    return [json.dumps(whole | {"records": [each]}).encode() for each in whole["records"]]


def read_tuning(data):
    (path := cache_folder() / "fuzzed.json").write_bytes(data)
    record_files.clear()
    try:
        kw.import_tuning(path)
    except kw.Error:
        assert not record_files.all_records()
        return False
    kw.export_tuning(path)
    assert kw.import_tuning(path) == len(record_files.all_records())
    for (function, x), right in zip(_tuned_calls(), (-1, 1, 2), strict=True):
        assert (function(x) == right).all()
        assert kw.explain(function, x).steps
    return True


def _mutate_json(data, draw):
    def places(value):
        keys = value if isinstance(value, dict) else range(len(value))
        for key in keys:
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    with suppress(ValueError, TypeError, IndexError, RecursionError):
        listed = list(places(tree := json.loads(data)))
        (parent, key), (other, other_key) = draw.choice(listed), draw.choice(listed)
        alike = {
            int: _AWKWARD_INTEGERS,
            float: (*_AWKWARD_FLOATS, 1e99, 5e-324),
            str: ("", "O", "f8", "V0", "i4,(", "NHWC>", "NCHW16c", "x/y@z", str(parent[key])[1:]),
            list: ([], [2**62] * 3, [1] * 70, [0]),
        }.get(type(parent[key]), (None, True))
        parent[key] = draw.one(*alike, json.loads(json.dumps(other[other_key])))
        return json.dumps(tree).encode()
    return data


def _models():
    image, weight, pair = [1, 4, 6, 6], normal(4, 2, 3, 3), [2, 2]
    window = {"strides": pair, "pads": [1] * 4, "dilations": [1, 1]}
    models = [
        small_network(1, 4),
        one_node("Conv", image, weight, normal(4), group=2, **window),
        one_node("ConvTranspose", image, weight, output_padding=[1, 1], **window),
        one_node("MaxPool", image, kernel_shape=pair, ceil_mode=1, **window),
        one_node("AveragePool", image, kernel_shape=pair, opset=19, **window),
        one_node("BatchNormalization", image, *[abs(normal(4))] * 4, epsilon=1e-3),
        one_node("LayerNormalization", image, normal(6), axis=-1),
        one_node("Gemm", [3, 4], normal(5, 4), normal(5), transB=1, alpha=2.0),
        one_node("Resize", image, None, np.float32([1, 1, 1.5, 2]), mode="linear"),
        one_node("Resize", image, None, None, [1, 4, 9, 3], mode="nearest"),
        one_node("Pad", image, [0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
        one_node("Slice", image, [1, -1], [5, 0], [2, 3], [2, -1]),
        one_node("Split", image, [1, 3], axis=1, outputs=("y", "z")),
        one_node("Gather", image, [0, -1], axis=2),
        one_node("Expand", [4, 1], [2, 1, 3]),
        one_node("Tile", [2, 3], pair),
        one_node("Unsqueeze", image, [0, -1]),
        one_node("ReduceMean", image, [2, 3], keepdims=0),
        one_node("Cast", image, to=onnx.TensorProto.INT8),
        one_node("Flatten", image, axis=2),
    ]
    return [model.SerializeToString() for model in models]


def read_model(data):
    try:
        model = kw.load_onnx(data)
        shapes = [
            [n if isinstance(n, int) else 2 for n in port.shape or ()]
            for port in model.get_inputs()
        ]
        if any(np.prod(np.maximum(shape, 1), dtype=float) > 1e4 for shape in shapes):
            return True
        inputs = map(np.ones, shapes, (port.dtype for port in model.get_inputs()))
        with kw.config(kernel="reference", auto_layout=False):
            inputs = list(inputs)
            steps = kw.explain(model, *inputs).steps
            if all(step.problem.output.size < 1e4 for step in steps):
                model(*inputs)
    except (kw.ModelError, MemoryError):
        return False
    return True


def _mutate_model(data, draw):
    def fields(message):
        for field, value in message.ListFields():
            single = isinstance(value, int | float | str | bytes) or hasattr(value, "ListFields")
            for item in [value] if single else value:
                if hasattr(item, "ListFields"):
                    yield from fields(item)
            yield message, field.name, value, single

    with suppress(DecodeError, ValueError, TypeError, IndexError):
        model = onnx.ModelProto.FromString(data)
        message, name, value, single = draw.choice(list(fields(model)))
        old = value if single else value[at := draw.randrange(len(value))]
        if name == "op_type":
            new = draw.choice(sorted(kw.frontends.onnx.operators.OPERATORS))
        elif name == "raw_data":
            wide = message.data_type == onnx.TensorProto.INT64
            new = np.frombuffer(old, "i8" if wide else "f4").copy()
            new[draw.randrange(len(new))] = draw.choice(
                _AWKWARD_INTEGERS if wide else _AWKWARD_FLOATS
            )
            new = new.tobytes()
        elif isinstance(old, int | float | str):
            kinds = {int: _AWKWARD_INTEGERS, float: _AWKWARD_FLOATS, str: ("", "x", "y", "w0")}
            new = draw.choice(kinds[type(old)])
        else:
            new = None
        if single:
            message.ClearField(name) if new is None else setattr(message, name, new)
        elif new is None or draw.chance(0.2):
            del value[at]
        else:
            value[at : at + draw.one(1, 1, 1, 0)] = [new]
        return model.SerializeToString()
    return data


READERS = {
    "layouts": Reader(read_layout, lambda: [b"NCHW", b"nchw16c", b"HWC", b"NCDHW8c"]),
    "identifiers": Reader(read_identifier, _identifiers),
    "tuning": Reader(read_tuning, _tuning_files, _mutate_json),
    "onnx": Reader(read_model, _models, _mutate_model),
}
