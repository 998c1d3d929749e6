import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnx_graphs import assert_agrees, declared, model_of, node, normal, one_node, small_network

import kernelwise as kw
from kernelwise.codegen.llvm import compiler
from kernelwise.core.traversal import topological_order
from kernelwise.frontends.onnx.operators import OPERATORS
from kernelwise.graph.ir.nodes import Constant
from kernelwise.onnx import Backend

from support import run_python


def by_reference(proto, **feed):
    return ReferenceEvaluator(proto).run(None, feed)


@pytest.fixture(scope="module")
def network():
    return kw.load_onnx(small_network())


def test_every_way_of_loading_and_calling(tmp_path):
    proto, x, path = small_network(), normal(2, 3, 8, 19), tmp_path / "ñ model.onnx"
    (expected,) = by_reference(proto, x=x)
    path.write_bytes(proto.SerializeToString())
    for source in (proto, path, str(path), path.read_bytes()):
        assert_agrees(kw.load_onnx(source)(x), expected)
    model, out = kw.load_onnx(path), np.empty_like(expected)
    unusual = [x.tolist(), x.astype(">f4"), np.asfortranarray(x), np.repeat(x, 2, 3)[..., ::2]]
    for result in (
        model(x=x),
        *model.run(None, {"x": x}),
        *model.run(["y"], {"x": x}),
        *map(model, unusual),
        model(x, out=out),
        out,
        kw.jit(lambda half: model(half + half))(x / 2),
    ):
        assert_agrees(result, expected)
    assert repr(model) == "<kernelwise model ñ model.onnx>"


def test_results_are_as_a_session_gives_them():
    nodes = [
        node("Transpose", ["out"], ["turned"]),
        node("ReduceSum", ["out"], ["total"], keepdims=0),
        node("Shape", ["out"], ["shape"]),
    ]
    names = ["turned", "total", "shape", "out", "weight"]
    model = kw.load_onnx(model_of(nodes, {"out": [2, 3]}, {"weight": [1.5]}, names))
    x = np.arange(6, dtype="f4").reshape(2, 3)
    for _ in range(2):  # the first round's results are overwritten
        results = model.run(None, {"out": x})
        assert [r.tolist() for r in results] == [x.T.tolist(), 15, [2, 3], x.tolist(), [1.5]]
        for result in results:
            assert type(result) is np.ndarray and result.flags.c_contiguous
            result[...] = -1
    assert [r.tolist() for r in model.run(["shape", "total"], {"out": x})] == [[2, 3], 15]
    assert model(out=x)[1] == 15


def test_shape_arithmetic_folds_and_hard_swish_fuses(network):
    steps = kw.explain(network, x=normal(1, 3, 8, 40)).steps
    assert any({"add", "clamp", "multiply"} <= {step.op, *step.fused} for step in steps)
    assert all(step.problem.output.dtype == "float32" for step in steps)
    assert all(step.kernel.variant != "reference" for step in steps)


def test_tune_takes_a_model(network):
    # Tuning stops when it is done. A short budget could all go on compiling if the machine is busy.
    with kw.config(budget=30):
        assert any(step.measured for step in kw.tune(network, normal(1, 3, 8, 24)).steps)


def test_new_widths_share_code_and_weights_and_keep_no_graph(monkeypatch):
    proto, code = small_network(), set()
    model, generate = kw.load_onnx(proto), compiler.generate
    with kw.config(frozen=True):
        for width in (200, 211, 256):
            model(normal(1, 3, 8, width))
        monkeypatch.setattr(compiler, "generate", lambda *args: code.add(args) or generate(*args))
        for width in range(201, 209):
            x = normal(1, 3, 8, width)
            assert_agrees(model(x), *by_reference(proto, x=x))
    assert not code
    graphs = [model._graph((normal(1, 3, 8, width),), ()) for width in range(201, 205)]
    weights = {
        id(n.array) for g in graphs for n in topological_order(g.results) if isinstance(n, Constant)
    }
    assert not model._graphs.values() and len(weights) <= 3


def test_threads_get_their_own_results(network):
    inputs = [normal(1, 3, 8, 30 + seed % 3, seed=seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(network, inputs))
    for x, result in zip(inputs, results, strict=True):
        assert_agrees(result, network(x), 1e-6)


def test_the_parsed_file_is_let_go_and_later_changes_to_it_do_nothing():
    proto, x = one_node("Add", [2], np.float32([1, 2])), np.float32([10, 20])
    model = kw.load_onnx(proto)
    proto.graph.initializer[0].raw_data = bytes(8)
    assert model(x).tolist() == [11, 22]
    weight = weakref.ref(model.loaded.constants["w0"])
    del model
    gc.collect()
    assert weight() is None


def test_inputs_may_decide_shapes():
    nodes = [node("Neg", ["negated"], ["shape"]), node("Reshape", ["x", "shape"], ["y"])]
    model = kw.load_onnx(model_of(nodes, {"x": [12], "negated": (np.int64, [2])}))
    x, shape = normal(12), np.array([-3, -4])
    np.testing.assert_array_equal(model(x, shape), x.reshape(3, 4))
    shape[:] = -6, 1
    np.testing.assert_array_equal(model(negated=shape, x=x), x.reshape(6, 2))
    assert kw.explain(model, x, negated=[-2, -6]).steps[0].problem.output.shape == (2, 6)


def test_habits_of_real_files(tmp_path):
    """Nodes out of order, weights among the inputs or stored as lists, and a spare domain."""
    listed = helper.make_tensor("listed", TensorProto.FLOAT, [3], [1, 2, 3])
    nodes = [
        node("Mul", ["sum", "listed"], ["y"]),
        node("Add", ["x", "weight"], ["sum"]),
        node("Constant", [], ["listed"], value=listed),
    ]
    weight = normal(400, 3)
    proto = model_of(nodes, {"x": [-1, "?"], "weight": weight}, {"weight": weight})
    proto.opset_import.append(helper.make_opsetid("com.example", 1))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    assert (tmp_path / "m.onnx").stat().st_size < weight.nbytes
    # As a download cache keeps them: two links into one other folder.
    (links := tmp_path.parent / f"{tmp_path.name}-links").mkdir()
    for name in ("m.onnx", "m.onnx.data"):
        (links / name).symlink_to(tmp_path / name)
    for folder in (tmp_path, links):
        model, x = kw.load_onnx(folder / "m.onnx"), normal(1, 3)
        assert [(port.name, port.shape) for port in model.get_inputs()] == [("x", [None, "?"])]
        np.testing.assert_array_equal(model(x), (x + weight) * np.float32([1, 2, 3]))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_indices_that_come_with_the_call_are_checked(dtype, each_kind_of_kernel):
    table, nodes = normal(257, 19), [node("Gather", ["table", "x"], ["y"])]
    model = kw.load_onnx(model_of(nodes, {"x": (dtype, [2, 3])}, {"table": table}))
    indices = np.array([[0, 256, -1], [-257, 7, 7]], dtype)
    np.testing.assert_array_equal(model(indices), table[indices])
    for outside in (257, -258, np.iinfo(dtype).min, np.iinfo(dtype).max):
        indices[1, 2], out = outside, np.zeros((2, 3, 19), "f4")
        with pytest.raises(kw.Error, match="index is out of bounds"):
            model(indices, out=out)
        assert not out.any()


@pytest.mark.parametrize("outputs", [["y", "mean"], ["y", "", "inverse"], ["y", "mean", "inverse"]])
def test_a_node_may_list_only_some_of_its_optional_outputs(outputs):
    x, listed = np.float32([[1, 5], [0, 8]]), [*filter(None, outputs)]
    nodes = [node("LayerNormalization", ["x", "gain"], outputs, epsilon=0.0)]
    model = kw.load_onnx(model_of(nodes, {"x": x}, {"gain": np.ones(2, "f4")}, listed))
    expected = {"y": [[-1, 1], [-1, 1]], "mean": [[3], [4]], "inverse": [[0.5], [0.25]]}
    assert [each.tolist() for each in model(x)] == [expected[name] for name in listed]


def test_bounds_with_one_element_leave_the_shape_of_a_scalar():
    x, low, high = np.array(2.5, "f4"), np.float32([0]), np.float32([1])
    for bounds in [(low, high), (None, high)]:
        (y,) = kw.load_onnx(one_node("Clip", x, *bounds)).run(None, {"x": x})
        assert (y.shape, y) == ((), 1)


def test_nearest_resize_by_whole_factors_is_no_gather():
    x = normal(1, 5, 4, 6)
    model = kw.load_onnx(one_node("Resize", x, None, np.float32([1, 1, 2, 3])))
    np.testing.assert_array_equal(model(x), x.repeat(2, 2).repeat(3, 3))
    assert "gather" not in {step.op for step in kw.explain(model, x).steps}


def test_backend():
    a, b, subtract = normal(2, 3), normal(3), node("Sub", ["a", "b"], ["a/b:0"])
    results = Backend.run_node(subtract, [a, b], outputs_info=[(a.dtype, a.shape)])
    np.testing.assert_array_equal(results["a/b:0"], a - b)
    squeeze = node("Squeeze", ["a"], ["y"], axes=[0])
    assert Backend.run_node(squeeze, {"a": a[:1]}, opset_version=11)[0].shape == (3,)
    np.testing.assert_array_equal(Backend.run_model(one_node("Neg", a), a)[0], -a)
    assert Backend.is_compatible(one_node("Neg", a))
    assert not Backend.is_compatible(one_node("Guess", a))
    assert Backend.supports_device("CPU") and not Backend.supports_device("CUDA")
    with pytest.raises(kw.DeviceError, match="CUDA"):
        Backend.prepare(one_node("Neg", a), "CUDA")
    with pytest.raises(kw.Error, match="no option 'threads'"):
        Backend.prepare(one_node("Neg", a), threads=1)


@pytest.mark.parametrize("cached", [False, True])
def test_a_load_does_not_import_all_of_onnx_or_hinder_its_import(tmp_path, cached):
    onnx.save(one_node("HardSigmoid", [2]), tmp_path / "m.onnx")
    cache = {"KERNELWISE_CACHE_DIR": str(tmp_path)}
    if cached:
        run_python(f"kw.load_onnx({str(tmp_path / 'm.onnx')!r})", **cache)
    script = f"""
        import sys
        assert not {{"onnx", "google.protobuf"}} & sys.modules.keys()
        print(kw.load_onnx({str(tmp_path / "m.onnx")!r})([0, 9]), "onnx" in sys.modules)
        import onnx
        onnx.checker.check_node(onnx.helper.make_node("Neg", ["x"], ["y"]))
        assert onnx.onnx_cpp2py_export.checker.ValidationError is onnx.checker.ValidationError
        assert onnx.defs.get_schema("Elu").attributes["alpha"].default_value.f == 1
        print(kw.load_onnx(onnx.load({str(tmp_path / "m.onnx")!r}))([-9, 0]))
    """
    assert run_python(script, **cache).splitlines() == ["[0.5 1. ] False", "[0.  0.5]"]


def test_without_the_onnx_package():
    script = "import sys; sys.modules['onnx'] = None; kw.load_onnx('m.onnx')"
    assert "install kernelwise with its `onnx` extra" in run_python(script, check=False).stderr


def test_the_manual_lists_the_ops():
    manual = (Path(__file__).parents[3] / "docs/onnx.md").read_text()
    rows = manual.partition("| Kind | Ops |\n|---|---|\n")[2].partition("\n\n")[0].splitlines()
    assert sorted(op for row in rows for op in row.split("|")[2].split()) == sorted(OPERATORS)


def test_an_input_named_out():
    proto = model_of([node("Sub", ["x", "out"], ["y"])], {"x": [3], "out": [3]})
    model, (x, given) = kw.load_onnx(proto), normal(2, 3)
    with kw.config(budget=0.1):
        for report in (kw.explain, kw.tune):
            for args, kwargs in [((x,), {}), ((), {"x": x}), ((x, given), {})]:
                (step,) = report(model, *args, **kwargs, out=given.copy()).steps
                assert len(step.problem.inputs) == 2
    np.testing.assert_array_equal(model(out=given, x=x), x - given)


@pytest.mark.parametrize(
    ("given", "expected"),
    [([2, 3, 8, 9], [2, 20, 6, 7]), (["batch", 3, 8, "width"], ["batch", 20, 6, None])],
)
def test_a_shape_that_the_file_does_not_declare_is_inferred(given, expected):
    nodes = [
        node("Conv", ["x", "weight"], ["conv"]),
        node("LayerNormalization", ["conv", "scale"], ["y"]),
        node("Transpose", ["large"], ["turned"]),
        node("Shape", ["x"], ["shape"]),
    ]
    weights = {"weight": normal(20, 3, 3, 3), "scale": normal(7), "large": normal(50, 40)}
    outputs = ["y", "turned", "shape", declared("conv", ["a", "b", "c", "d"])]
    model = kw.load_onnx(model_of(nodes, {"x": given}, weights, outputs, opset=13))
    assert [port.shape for port in model.get_outputs()] == [expected, [40, 50], [4], [*"abcd"]]


@pytest.mark.parametrize(
    ("op", "attributes", "expected"),
    [
        ("MaxPool", {"strides": [2]}, [2]),
        ("MaxPool", {"strides": [2], "ceil_mode": 1}, [2]),
        ("MaxPool", {}, []),
        ("MaxPool", {"auto_pad": "SAME_UPPER", "pads": [2, 1]}, [2, 2]),
        ("AveragePool", {"strides": [2]}, [1.5]),
        ("AveragePool", {"strides": [2], "count_include_pad": 1}, [1]),
        ("AveragePool", {"strides": [2], "count_include_pad": 1, "opset": 19}, [1.5]),
        ("AveragePool", {"auto_pad": "SAME_LOWER", "pads": [0, 2]}, [1.5, 1.5]),
    ],
)
def test_a_pooling_window_of_3_on_2_elements(simd, op, attributes, expected):
    """As ONNX Runtime 1.32 gives."""
    x = np.float32([[[1, 2]]])
    model = kw.load_onnx(one_node(op, x, kernel_shape=[3], **attributes))
    assert model(x).tolist() == [[expected]]


@pytest.mark.parametrize("opset", [7, 13])
def test_layer_normalization_before_its_opset(simd, opset):
    x, scale = normal(2, 4, 5)[0], normal(5, seed=1)
    expected = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale
    assert_agrees(kw.load_onnx(one_node("LayerNormalization", x, scale, opset=opset))(x), expected)
