"""`install` in a process that has no ONNX Runtime. tests/peers has those that do."""

import textwrap

from sessions.cases import adder, written

from support import run_python

WITHOUT_ONNX_RUNTIME = """
import sys
from importlib.machinery import PathFinder

class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, *arguments):
        return None if name == "onnxruntime" else PathFinder.find_spec(name, *arguments)

    @classmethod
    def find_distributions(cls, context):
        return () if context.name == "onnxruntime" else PathFinder.find_distributions(context)

sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
import kernelwise.onnxruntime
kernelwise.onnxruntime.install()
"""


def run_installed(script, **environment):
    return run_python(WITHOUT_ONNX_RUNTIME + textwrap.dedent(script), **environment)


def test_libraries_find_the_package_and_its_modules(tmp_path):
    run_installed(f"""
        import importlib.metadata, importlib.util, pytest
        import onnxruntime
        kernelwise.onnxruntime.install(fallback=True)
        assert sys.modules["onnxruntime"] is onnxruntime and not hasattr(onnxruntime, "install")
        assert importlib.util.find_spec("onnxruntime").name == "onnxruntime"
        assert importlib.util.find_spec("onnxruntime.training") is None
        assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
        assert onnxruntime.get_available_providers() == ["CPUExecutionProvider"]
        assert onnxruntime.get_device() == "CPU" and onnxruntime.preload_dlls() is None

        import onnxruntime.capi._pybind_state as C
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile, NotImplemented
        assert InferenceSession is kernelwise.onnxruntime.InferenceSession
        assert onnxruntime.capi.onnxruntime_pybind11_state.NoSuchFile is C.NoSuchFile is NoSuchFile
        pytest.raises(NoSuchFile, InferenceSession, "none.onnx")
        with pytest.raises(ImportError):
            import onnxruntime.quantization
        pytest.raises(AttributeError, getattr, onnxruntime, "ModelCompiler").match("stands in")
        pytest.raises(TypeError, kernelwise.onnxruntime.install, fallback="no")

        path, options = {str(written(tmp_path, adder()))!r}, onnxruntime.SessionOptions()
        with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
            session = InferenceSession(path, providers=["CUDAExecutionProvider"])
        assert session.engine == "kernelwise"
        assert isinstance(session.get_modelmeta(), onnxruntime.ModelMetadata)
        options.enable_profiling = True
        pytest.raises(NotImplemented, InferenceSession, path, options)
    """)


def test_a_warm_start_imports_no_more_than_load_onnx_does(tmp_path):
    environment = {"KERNELWISE_CACHE_DIR": str(tmp_path), "KERNELWISE_PROGRAM_CACHE_MB": ""}
    path, feed = repr(str(written(tmp_path, adder()))), '{"x": np.ones((2, 3), "f4")}'
    script = f"""
        import sys
        kw.load_onnx({path}).run(None, {feed})
        before = set(sys.modules)
        import kernelwise.onnxruntime
        kernelwise.onnxruntime.install()
        import onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession({path}, None, onnxruntime.get_available_providers())
        session.get_inputs(), session.get_outputs(), session.run(None, {feed})
        added = [name for name in sys.modules.keys() - before if "onnxruntime" not in name]
        print(added, "pybind11_state" in open("/proc/self/maps").read(), kw.stats().programs_loaded)
    """
    run_python(script, **environment)
    assert run_python(script, **environment) == "[] False 2"
