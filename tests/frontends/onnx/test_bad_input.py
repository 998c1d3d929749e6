import re
import tracemalloc
from itertools import pairwise

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_graphs import declared, model_of, node, normal, one_node, small_network

import kernelwise as kw
from kernelwise.codegen.llvm import compiler
from kernelwise.graph.ir import limits

IMAGE = [1, 2, 8, 8]


def refusal(source):
    with pytest.raises(kw.ModelError) as caught:
        kw.load_onnx(source)
    return str(caught.value)


def test_one_error_lists_all_that_is_not_supported():
    nodes = [
        node("Guess", ["x"], ["a"], name="first"),
        node("Guess", ["a"], ["b"]),
        node("Pad", ["b", "pads"], ["c"], mode="mirror"),
        node("Resize", ["c", "", "scales"], ["d"], mode="area", nearest_mode="even"),
        node("Conv", ["d", "x"], ["e"], auto_pad="SAME", strides=[0, 1]),
        node("Relu", ["e"], ["f"], alpha=0.5),
        node("Fused", ["f"], ["g"], domain="com.example"),
        node("Cast", ["g"], ["h"], to=TensorProto.STRING),
        node("MaxPool", ["x"], ["i", "y"], kernel_shape=[2, 2], storage_order=2),
        node("Guess", ["x"], ["unread"]),
    ]
    weights = {"pads": [0] * 8, "scales": np.float32([1] * 4)}
    assert refusal(model_of(nodes, {"x": IMAGE}, weights)).splitlines() == [
        "cannot load model: it has 10 problems:",
        "  Guess node 'first' and 2 more: the op is not supported",
        "  Pad node 'c': mode='mirror' is not supported",
        "  Resize node 'd': mode='area' is not supported",
        "  Resize node 'd': nearest_mode='even' is not supported",
        "  Conv node 'e': strides=[0, 1] is not supported",
        "  Conv node 'e': auto_pad='SAME' is not supported",
        "  Relu node 'f': it has no attribute 'alpha' in the model's opset",
        "  Fused node 'g': ops of the domain 'com.example' are not supported",
        "  Cast node 'h': the element type string is not supported",
        "  MaxPool node 'i': storage_order=2 is not supported",
    ]


def chain(*links, **options):
    return model_of([node("Neg", [a], [b]) for a, b in links], {"x": [2]}, **options)


FAULTS = {
    "a cycle: Neg node": chain(("y", "a"), ("a", "y")),
    "reads 'nowhere', which nothing defines": chain(("nowhere", "y")),
    "'y' is defined twice": chain(("x", "y"), ("x", "y")),
    "nothing defines the output 'y'": chain(("x", "z")),
    "opset 6 is not supported": chain(("x", "y"), opset=6),
    "opset 999 is not supported": chain(("x", "y"), opset=999),
    "declared as int32 but computed as float32": chain(
        ("x", "y"), outputs=[declared("y", ("int32", [2]))]
    ),
    "opset 18 has no such op": one_node("Gelu", [2]),
    "one dtype, not float32 and int64": one_node("Add", [2], [1, 2]),
    "cannot be int32": one_node("Sqrt", ("int32", [2])),
    "complex64 is not supported": one_node("Identity", ("complex64", [2])),
    "cannot have 1 inputs": one_node("Add", [2]),
    "lacks the attribute kernel_shape": one_node("MaxPool", IMAGE),
    "axis must be of the type int": one_node("Softmax", [2], axis=1.0),
    "keepdims=2 is not supported": one_node("ReduceSum", [2], keepdims=2),
    "a window of 4 axes": one_node("Conv", [1] * 6, np.ones([1] * 6, "f4")),
    "x has 2 channels": one_node("Conv", IMAGE, normal(4, 3, 1, 1)),
    "kernel_shape is [3, 3]": one_node("Conv", IMAGE, normal(4, 2, 1, 1), kernel_shape=[3, 3]),
    "its window has no axes": one_node("Conv", [1, 2], normal(2)),
    "needs a batch, channels and 2 spatial axes": one_node("DepthToSpace", [2, 4], blocksize=2),
    "delta is 0": model_of([node("Range", ["a", "a", "a"], ["y"])], {}, {"a": 0}),
    "index 2 is out of bounds": one_node("Gather", [2], [2]),
    "cannot become": one_node("Reshape", [6], [4, -1]),
    "training_mode": one_node("Dropout", [2], np.float32(0.5), True),
    "depends on the values of input 'x'": one_node("ConstantOfShape", ("int64", [2000])),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_graph_is_refused_at_load(cause):
    assert cause in refusal(FAULTS[cause])


def test_a_file_cut_anywhere_is_refused(tmp_path):
    content, path = small_network().SerializeToString(), tmp_path / "cut.onnx"
    for length in [*range(0, len(content), 97), *range(len(content) - 8, len(content))]:
        path.write_bytes(content[:length])
        assert re.search(r"cut\.onnx: .*(truncated|empty)", refusal(path))
    assert "Git LFS" in refusal(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(FileNotFoundError):
        kw.load_onnx(tmp_path / "missing.onnx")
    with pytest.raises(TypeError, match="not int"):
        kw.load_onnx(3)


def test_a_damaged_file_runs_or_is_refused():
    proto = small_network(batch=1, width=4)
    for weight in proto.graph.initializer[:3]:  # so that the damage falls on the structure
        zeros = node("ConstantOfShape", [f"{weight.name}_shape"], [weight.name])
        proto.graph.node.insert(0, zeros)
        weight.CopyFrom(onnx.numpy_helper.from_array(np.array(weight.dims), zeros.input[0]))
    content, draw, refused = proto.SerializeToString(), np.random.default_rng(0), 0
    for _ in range(600):
        damaged = bytearray(content)
        damaged[draw.integers(len(content))] ^= 1 << draw.integers(8)
        try:
            model = kw.load_onnx(damaged)
            with kw.config(kernel="reference"):
                model(normal(1, 3, 8, 4))
        except kw.ModelError:
            refused += 1
    assert 300 < refused < 600


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone.data"}, "'gone.data' is missing"),
        ({"location": "."}, "'.' is missing"),
        ({"location": "../outside.data"}, "outside the model's folder"),
        ({"location": "{root}/outside.data"}, "outside the model's folder"),
        ({"location": "link.data"}, "outside the model's folder"),
        ({"location": "w.data", "offset": "4"}, "'w.data' is truncated"),
        ({"location": "w.data", "offset": "-4"}, "from offset -4"),
        ({"location": "w.data", "length": "4"}, "needs 8 bytes, not 4"),
        ({"location": "w.data", "offset": "end"}, "cannot be read"),
        ({"location": "w\0.data"}, "cannot be read"),
    ],
)
def test_external_data(tmp_path, entries, cause):
    (folder := tmp_path / "model").mkdir()
    for path in (folder / "w.data", tmp_path / "outside.data"):
        path.write_bytes(bytes(8))
    (folder / "link.data").symlink_to(tmp_path / "outside.data")
    proto = one_node("Add", [2], normal(2))
    (weight,) = proto.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=value.format(root=tmp_path))
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    assert cause in refusal(folder / "m.onnx")
    assert "load the model by path" in refusal(proto)


def with_weight_of(dims):
    proto = one_node("Add", [1], normal(1))
    proto.graph.initializer[0].dims[:] = dims
    return proto


def filled(shape, *later):
    nodes = [node("ConstantOfShape", ["shape"], ["a" if later else "y"]), *later]
    return model_of(nodes, {}, {"shape": shape, "turned": shape[::-1]})


MANY = 10**6
ABSURD = {
    "input": one_node("Neg", [MANY, MANY]),
    "rank": one_node("Neg", [1] * 40),
    "weight": with_weight_of([MANY, MANY]),
    "empty weight": with_weight_of([0, 2**62, 2**62]),
    "constant": filled([MANY, 1000]),
    "broadcast": filled([MANY, 1], node("Transpose", ["a"], ["b"]), node("Add", ["a", "b"], ["y"])),
    "product": filled([MANY, 1], node("Gemm", ["a", "a"], ["y"], transB=1)),
    "Expand": one_node("Expand", [1], [MANY, MANY]),
    "Tile": one_node("Tile", [1, 1], [MANY, MANY]),
    "Pad": one_node("Pad", [1], [0, 2**40], mode="edge"),
    "Resize": one_node("Resize", IMAGE, None, np.float32([1, 1, MANY, MANY])),
    "Range": model_of([node("Range", ["a", "b", "a"], ["y"])], {}, {"a": 1, "b": 2**60}),
    "padding": one_node("Conv", IMAGE, normal(1, 2, 1, 1), pads=[MANY] * 4, strides=[MANY] * 2),
    "stride": one_node("MaxPool", IMAGE, kernel_shape=[1, 1], strides=[2**62, 1]),
    "ConvTranspose": one_node("ConvTranspose", IMAGE, normal(2, 1, 1, 1), strides=[MANY] * 2),
}


@pytest.mark.parametrize("kind", ABSURD)
def test_absurd_sizes_are_refused_before_memory_is_taken(kind):
    kw.load_onnx(one_node("Neg", [1]))
    tracemalloc.start()
    try:
        assert re.search(r"beyond the limit of \d", refusal(ABSURD[kind]))
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_only_a_tensor_that_is_stored_must_be_within_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENSOR_BYTES", 100_000)
    x = normal(300, 1)
    outer = [node("Transpose", ["x"], ["row"]), node("Mul", ["x", "row"], ["outer"])]
    summed = kw.load_onnx(model_of([*outer, node("ReduceMax", ["outer"], ["y"])], {"x": x}))
    assert summed(x) == (x * x.T).max()
    stored = kw.load_onnx(model_of([*outer, node("MatMul", ["outer", "x"], ["y"])], {"x": x}))
    with pytest.raises(kw.ModelError, match=r"multiply must be stored.*\[300, 300\] is beyond"):
        stored(x)


def test_many_large_constants_are_refused_too(monkeypatch):
    monkeypatch.setattr(limits, "MAX_COMPUTED_BYTES", 10_000)
    names = ["a", *"bcdefg", "y"]
    negations = [node("Neg", [a], [b]) for a, b in pairwise(names)]
    assert "the constants that the model computes" in refusal(filled([1000], *negations))


X = normal(1, 3, 8, 5)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda m: m.run(None, {"image": X}), kw.ModelError, "no input 'image'; its inputs are"),
        (lambda m: m.run(None, {}), kw.ModelError, "input 'x' is missing"),
        (lambda m: m.run(["z"], {"x": X}), kw.ModelError, "no output 'z'"),
        (lambda m: m.run("y", {"x": X}), TypeError, "a list of output names"),
        (lambda m: m.run(None, {"x": X}, object()), TypeError, "run_options"),
        (lambda m: m(X, X), kw.ModelError, "2 inputs were given"),
        (lambda m: m(X, x=X), kw.ModelError, "given twice"),
        (lambda m: m(X.astype("f8")), kw.DTypeError, "is float64 but the model expects float32"),
        (lambda m: m(X.astype(object)), kw.DTypeError, "is object"),
        (lambda m: m(np.ma.array(X)), kw.DTypeError, "masked"),
        (lambda m: m("x.npy"), kw.DTypeError, "must be an array, not str"),
        (lambda m: m([["a"]]), kw.DTypeError, "values that are not float32"),
        (lambda m: m(X[0]), kw.ShapeError, r"\[3, 8, 5\] but .* \['batch', 3, 8, 'width'\]"),
        (lambda m: m(X[:, :2]), kw.ShapeError, r"has shape \[1, 2, 8, 5\]"),
        (lambda m: m(X[..., :0]), kw.ModelError, r"Conv node 'conv', on float32\[1, 3, 8, 0\]"),
        (lambda m: m(np.broadcast_to(X, (10**9, 3, 8, 5))), kw.ShapeError, "limit of 8 GiB"),
        (lambda m: kw.explain(m, image=X), kw.ModelError, "no input 'image'"),
        (lambda m: kw.tune(m, X[0]), kw.ShapeError, "has shape"),
    ],
)
def test_a_wrong_call(call, error, cause):
    with pytest.raises(error, match=cause):
        call(kw.load_onnx(small_network()))


def test_names_stay_text(tmp_path, monkeypatch):
    name, code, generate = '../x"; }\n<script>[red]\x1b[2J%s{0}', [], compiler.generate
    monkeypatch.setattr(compiler, "generate", lambda *a: code.append(generate(*a)) or code[-1])
    nodes = [node("Mul", [name, f"{name}w"], [f"{name}y"], name=name)]
    proto = model_of(nodes, {name: [3]}, {f"{name}w": np.float32(1.2345)}, [f"{name}y"])
    proto.graph.name = name
    helper.set_model_props(proto, {name: name})
    (path := tmp_path / "<b>\x1b[2J.onnx").write_bytes(proto.SerializeToString())
    model = kw.load_onnx(path)
    assert model.run(None, {name: np.ones(3, "f4")})[0][0] == np.float32(1.2345)
    assert code and not any("script" in text for text in code)
    report = kw.explain(model, np.ones(3, "f4"))
    assert "\x1b" not in str(report) and "<script>" not in report._repr_html_()
    assert "script" not in report.to_dot() + report.to_mermaid()
    proto.graph.node[0].op_type = name
    assert refusal(proto).isprintable()
