"""`InferenceSession`."""

from __future__ import annotations

import os
from abc import ABCMeta
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kernelwise.frontends.onnx.ports import Port
from kernelwise.onnxruntime import providers as provider_lists
from kernelwise.onnxruntime.io_binding import IOBinding
from kernelwise.onnxruntime.options import RunOptions, SessionOptions
from kernelwise.onnxruntime.ort_value import OrtValue
from kernelwise.onnxruntime.process import CPU
from kernelwise.onnxruntime.runner import Runner, require_inputs

if TYPE_CHECKING:
    from kernelwise.frontends.onnx.metadata import Metadata

NodeArg = Port
ProviderList = Sequence[str | tuple[str, dict[Any, Any]]]


class _Engine:
    """Unlike a property, it lets a subclass use the name for an attribute of its own."""

    def __get__(self, session: Any, owner: type | None = None) -> str:
        runner = getattr(session, "_sess", None)
        return "kernelwise" if type(runner) is Runner and runner.real is None else "onnxruntime"


def _start(session: Any, providers: Any, provider_options: Any) -> None:
    source = session._model_bytes if session._model_path is None else session._model_path
    wanted = provider_lists.normalised(providers, provider_options)
    session._sess = runner = Runner(source, session._sess_options, wanted, session._keywords)
    session._providers = runner.real.get_providers() if runner.real else [CPU]
    session._provider_options = runner.real.get_provider_options() if runner.real else {CPU: {}}


class _Base:
    """`install` may add a base class, which Python refuses if the only one is `object`."""


# `install` lends these methods to ONNX Runtime's class, so they call no private method of `self`.
class InferenceSession(_Base, metaclass=ABCMeta):
    """A model that runs on kernelwise, or on ONNX Runtime after a fallback. `engine` says which."""

    engine = _Engine()
    _sess: Runner
    _providers: list[str]
    _provider_options: dict[str, dict[str, str]]

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: ProviderList | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._sess_options, self._keywords = SessionOptions._copy_of(sess_options), kwargs
        _start(self, providers, provider_options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them, as new arrays."""
        return self._sess.run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        arguments = output_names, input_dict_ort_values, run_options
        if self._sess.real:
            return [*self._sess.on_real("run_with_ort_values", *arguments)]
        return [*map(OrtValue, self._sess.run(*arguments))]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """A thread calls `callback(outputs, user_data, error)`. The error is empty on success."""
        from contextvars import copy_context
        from threading import Thread

        runner, feed = self._sess, dict(input_feed)
        require_inputs(self.get_inputs(), feed)

        def work() -> None:
            try:
                outputs, error = runner.run(output_names, feed, run_options), ""
            except Exception as raised:
                outputs, error = [], str(raised)
            callback(outputs, user_data, error)

        Thread(target=copy_context().run, args=(work,)).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if getattr(iobinding, "_runner", None) is not self._sess:
            raise ValueError("IOBinding must be used with the session that created it.")
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        return (self._sess.real or self._sess.model).get_inputs()

    def get_outputs(self) -> list[NodeArg]:
        return (self._sess.real or self._sess.model).get_outputs()

    def get_overridable_initializers(self) -> list[NodeArg]:
        if real := self._sess.real:
            return [*real.get_overridable_initializers()]
        return [*self._sess.model.overridable_initializers]

    def get_modelmeta(self) -> Metadata:
        return (self._sess.real or self._sess.model).get_modelmeta()

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def set_providers(
        self,
        providers: ProviderList | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
    ) -> None:
        """Loads the model again."""
        falls_back = self._sess.falls_back
        _start(self, providers, provider_options)
        self._sess.falls_back = falls_back

    def disable_fallback(self) -> None:
        """A run that kernelwise cannot do is then an error."""
        self._sess.falls_back = False
        if self._sess.real:
            self._sess.real.disable_fallback()

    def enable_fallback(self) -> None:
        self._sess.falls_back = True
        if self._sess.real:
            self._sess.real.enable_fallback()

    def end_profiling(self) -> str:
        """The profile's file. Only a session that has fallen back can have one."""
        return str(self._sess.real.end_profiling()) if self._sess.real else ""

    def get_profiling_start_time_ns(self) -> int:
        return int(self._sess.real.get_profiling_start_time_ns()) if self._sess.real else 0

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """After a fallback, the rest of ONNX Runtime's session is there too."""
            if real := getattr(vars(self).get("_sess"), "real", None):
                if not name.startswith("__"):
                    return getattr(real, name)
            elif name in _META and "_sess" in vars(self):
                return getattr(self, _META[name])()
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


# Some clients read these attributes in place of calling the methods.
_META = {
    "_inputs_meta": "get_inputs",
    "_outputs_meta": "get_outputs",
    "_overridable_initializers": "get_overridable_initializers",
    "_model_meta": "get_modelmeta",
}
