"""`kernelwise.onnxruntime` beside the real package: the same behaviour, fallbacks and `install`."""

import builtins
import textwrap
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_graphs import node
from onnxruntime.capi import onnxruntime_pybind11_state as real_errors
from sessions import cases
from sessions.cases import W, X, adder, serialised, with_values, written

import kernelwise as kw
import kernelwise.onnxruntime as ort
from kernelwise.frontends.onnx.model import Model
from kernelwise.onnxruntime.capi import onnxruntime_pybind11_state as errors

from support import run_python

onnxruntime.disable_telemetry_events()


def foreign_adder():
    """As `adder`, with an op that only ONNX Runtime has."""
    model = onnx.load_from_string(adder())
    model.graph.node[1].CopyFrom(node("Scaler", ["y"], ["z"], domain="ai.onnx.ml"))
    for name, values in {"scale": [-1.0], "offset": [0.0]}.items():
        model.graph.node[1].attribute.append(onnx.helper.make_attribute(name, values))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    return model.SerializeToString()


@pytest.mark.parametrize("name", cases.ANSWERS)
def test_onnx_runtime_gives_the_answer(name, tmp_path):
    cases.check_answer(name, onnxruntime, tmp_path)


@pytest.mark.parametrize("module", [onnxruntime, ort], ids=["real", "ours"])
@pytest.mark.parametrize("name", cases.FAULTS)
def test_its_class_catches_the_fault_and_there_is_no_fallback(name, module, tmp_path):
    class_name, call = cases.FAULTS[name]
    with pytest.raises(getattr(real_errors, class_name, None) or getattr(builtins, class_name)):
        call(module, tmp_path)  # a fallback's warning would be an error


def test_options_and_errors_are_all_there():
    for name in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ort, name)(), getattr(onnxruntime, name)()
        plain = [n for n in dir(theirs) if n[0] != "_" and not callable(getattr(theirs, n))]
        assert {n: str(getattr(ours, n)) for n in plain} == {
            n: str(getattr(theirs, n)) for n in plain
        }
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        members = getattr(onnxruntime, name).__members__
        assert getattr(ort, name).__members__ == {n: int(value) for n, value in members.items()}
    classes = {n for n, v in vars(real_errors).items() if getattr(v, "__base__", 0) is Exception}
    assert classes <= set(errors.__all__)


@pytest.mark.parametrize("name", sorted(cases.ANSWERS.keys() - {"a vector for a scalar"}))
def test_a_session_that_has_fallen_back_gives_the_answer(name, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise kw.ModelError("it is not supported")

    monkeypatch.setattr(Model, "__init__", refuse)
    with pytest.warns(UserWarning, match="to ONNX Runtime: it is not supported"):
        cases.check_answer(name, ort, tmp_path)


def test_a_fallback_warns_once_and_keeps_the_options_and_the_error_classes(tmp_path):
    options = with_values(ort.SessionOptions(), intra_op_num_threads=1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with pytest.warns(UserWarning, match=r"model\.onnx to ONNX Runtime: .*ai\.onnx\.ml") as caught:
        session = ort.InferenceSession(written(tmp_path, foreign_adder()), options)
        np.testing.assert_array_equal(session.run(["z"], {"x": X})[0], -X - W)
    assert (len(caught), caught[0].filename, session.engine) == (1, __file__, "onnxruntime")
    given = session._sess.real.get_session_options()
    assert (given.intra_op_num_threads, int(given.graph_optimization_level)) == (1, 1)
    assert len(session.get_input_memory_infos()) == 1
    with pytest.raises(errors.InvalidArgument, match="Invalid rank"):
        session.run(None, {"x": W})


def test_a_refused_option_or_provider_goes_to_onnx_runtime(tmp_path):
    options = with_values(ort.SessionOptions(), optimized_model_filepath=f"{tmp_path}/saved.onnx")
    with pytest.warns(UserWarning, match="optimized_model_filepath"):
        ort.InferenceSession(adder(), options)
    assert onnx.load(tmp_path / "saved.onnx").graph.node
    session = ort.InferenceSession(adder(), providers=onnxruntime.get_available_providers())
    assert session.engine == "kernelwise"
    with pytest.warns(UserWarning, match="CUDAExecutionProvider") as caught:
        session.set_providers(["CUDAExecutionProvider"])
    assert (session.engine, len(caught)) == ("onnxruntime", 1)


def test_a_model_with_a_reference_step_goes_to_onnx_runtime(monkeypatch):
    monkeypatch.setattr(Model, "reference_nodes", ("Rare node 'a'",))
    with pytest.warns(UserWarning, match="no kernel for Rare node 'a'") as caught:
        assert ort.InferenceSession(adder()).engine == "onnxruntime"
    assert len(caught) == 1


def test_a_run_falls_back_only_if_onnx_runtime_can_do_it(monkeypatch):
    model = serialised([node("Add", ["a", "b"], ["y"])], {"a": ["n"], "b": ["m"]})
    session, strict = ort.InferenceSession(model), ort.InferenceSession(model)
    strict.disable_fallback()
    with pytest.raises(errors.Fail):
        session.run(None, {"a": W, "b": W[:2]})
    assert session.engine == "kernelwise"

    def refuse(*arguments):
        raise kw.ModelError("this shape is not supported")

    monkeypatch.setattr(Model, "_plan", refuse)
    with pytest.raises(errors.NotImplemented, match="this shape"):
        strict.run(None, {"a": W, "b": W})
    with pytest.warns(UserWarning, match="to ONNX Runtime: this shape") as caught:
        for _ in range(2):
            np.testing.assert_array_equal(session.run(None, {"a": W, "b": W})[0], 2 * W)
    assert (session.engine, strict.engine, len(caught)) == ("onnxruntime", "kernelwise", 1)


def run_script(folder, *parts):
    (folder / "foreign.onnx").write_bytes(foreign_adder())
    start = f"""
        import os, pathlib, sys, warnings, pytest
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        os.chdir({str(folder)!r})
        from sessions import cases
        from sessions.cases import W, X, adder
        import kernelwise.onnxruntime
        from kernelwise.onnxruntime import install
        warnings.simplefilter("error", UserWarning)
    """
    run_python("".join(map(textwrap.dedent, (start, *parts))))


ORDERS = {"first": "install(); import onnxruntime\n", "last": "import onnxruntime; install()\n"}


@pytest.mark.parametrize("order", ORDERS)
def test_install(order, tmp_path):
    script = """
        import importlib.metadata, importlib.util
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NotImplemented
        assert onnxruntime.__version__ == importlib.metadata.version("onnxruntime")
        assert importlib.util.find_spec("onnxruntime").origin == onnxruntime.__file__
        onnxruntime.set_default_logger_severity(4)
        ours = onnxruntime.InferenceSession(adder())
        with pytest.warns(UserWarning, match="foreign.onnx"):
            theirs = onnxruntime.InferenceSession("foreign.onnx")
        assert (ours.engine, theirs.engine) == ("kernelwise", "onnxruntime")
        for session in (ours, theirs):
            assert isinstance(session, onnxruntime.InferenceSession)
            assert np.array_equal(session.run(["z"], {"x": X})[0], -X - W)
            pytest.raises(InvalidArgument, session.run, None, {"x": W})
        assert sys.modules["onnxruntime"] is onnxruntime and onnxruntime.get_build_info()
        assert onnxruntime.InferenceSession is kernelwise.onnxruntime.InferenceSession
        install(fallback=False)
        pytest.raises(NotImplemented, onnxruntime.InferenceSession, "foreign.onnx")
    """
    run_script(tmp_path, ORDERS[order], script)


@pytest.mark.parametrize("order", ORDERS)
def test_the_quantiser_goes_on_working(order, tmp_path):
    script = """
        install(fallback=False)
        import onnx
        from onnx_graphs import node, normal
        from onnxruntime import quantization
        from onnxruntime.quantization import matmul_bnb4_quantizer  # it needs the extension

        class Reader(quantization.CalibrationDataReader):
            feeds = iter([{"x": normal(4, 8)}])
            def get_next(self):
                return next(self.feeds, None)

        nodes, weights = [node("MatMul", ["x", "w"], ["y"])], {"w": normal(8, 8)}
        pathlib.Path("a.onnx").write_bytes(cases.serialised(nodes, {"x": [4, 8]}, weights))
        quantization.quant_utils.optimize_model(pathlib.Path("a.onnx"), pathlib.Path("b.onnx"))
        quantization.quantize_static("b.onnx", "c.onnx", Reader())
        assert "QuantizeLinear" in [n.op_type for n in onnx.load("c.onnx").graph.node]
        assert onnxruntime.InferenceSession("a.onnx").engine == "kernelwise"
    """
    run_script(tmp_path, ORDERS[order], script)


def test_names_that_were_imported_before_install_lead_to_kernelwise(tmp_path):
    script = """
        import onnxruntime, types
        early = types.SimpleNamespace(**vars(onnxruntime))
        class Subclass(early.InferenceSession):
            def __init__(self, model):
                early.InferenceSession.__init__(self, model)
        old = early.InferenceSession(adder())
        install(fallback=False)

        sessions = [old, Subclass(adder()), onnxruntime.InferenceSession(adder())]
        assert [s.engine for s in sessions] == ["onnxruntime", "kernelwise", "kernelwise"]
        for session in sessions:
            assert isinstance(session, early.InferenceSession)
            assert isinstance(session, onnxruntime.InferenceSession)
            assert np.array_equal(session.run(["y"], {"x": X})[0], X + W)
        assert not isinstance(3, onnxruntime.InferenceSession)
        assert np.array_equal(early.InferenceSession(adder()).run(["y"], {"x": X})[0], X + W)
        for name in cases.ANSWERS:
            cases.check_answer(name, early, pathlib.Path.cwd())

        # The old session still takes the options and values that the package now gives.
        value, options = onnxruntime.OrtValue.ortvalue_from_numpy(X), onnxruntime.RunOptions()
        assert np.array_equal(old.run(["y"], {"x": value}, options)[0], X + W)
        install()
        with pytest.warns(UserWarning, match="foreign.onnx"):
            assert Subclass("foreign.onnx").engine == "onnxruntime"
    """
    run_script(tmp_path, script)
