"""Runs a session's model on kernelwise, and hands it to ONNX Runtime where that cannot be done."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from kernelwise import _kwnative
from kernelwise.core import settings
from kernelwise.core.errors import warn
from kernelwise.frontends.onnx.model import Model
from kernelwise.frontends.onnx.ports import Port
from kernelwise.onnxruntime import faults, providers, real_package
from kernelwise.onnxruntime.model_edits import edited
from kernelwise.onnxruntime.options import RunOptions, SessionOptions, refused_run_options
from kernelwise.onnxruntime.ort_value import array_of, for_real, is_value

_overrides = _kwnative.overrides


def _absolute(path: str) -> str:
    """`abspath` would take `..` after a symbolic link to the wrong folder."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _signature(path: str) -> tuple[int, ...]:
    """It changes when the file does."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def call_real(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception as raised:
        raise faults.from_real(raised) from None


def require_inputs(ports: Collection[Port], feed: Mapping[str, Any]) -> None:
    fed = [*feed.keys()]
    if missing := [p.name for p in ports if p.name not in fed and "optional" not in p.type]:
        raise ValueError(f"Required inputs ({missing}) are missing from input feed ({fed}).")


def _as_array(port: Port, value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if isinstance(value, list):
        try:
            return np.array(value, port.dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise RuntimeError(f"input {port.name!r} is not a tensor: {error}") from None
    if is_value(value):
        return array_of(value)
    if value is None:
        raise faults.error("Fail", f"input {port.name!r} is None")
    raise RuntimeError(
        f"input {port.name!r} must be a NumPy array, a list or an OrtValue, not {type(value)}"
    )


class Runner:
    """`real` is ONNX Runtime's session once it has taken over, and is None until then."""

    real: Any = None

    def __init__(
        self,
        source: str | bytes,
        options: SessionOptions,
        wanted: providers.Providers,
        keywords: dict[str, Any],
    ) -> None:
        self.options, self._wanted, self._keywords = options, wanted, keywords
        self.falls_back = int(keywords.get("enable_fallback", 1)) == 1
        self._source, self._file = source, None
        self._spare: Any = None  # ONNX Runtime's session, if it has been made
        self._variants: dict[frozenset[str], Model] = {}
        self._plain_count = -1  # of the inputs in a feed that the model takes as it is
        if isinstance(source, str):
            try:
                self._source, self._file = _absolute(source), _signature(source)
            except (FileNotFoundError, NotADirectoryError):
                raise faults.error("NoSuchFile", f"the file {source} doesn't exist") from None
            except (OSError, ValueError) as raised:
                raise faults.at_load(raised) from None
        threads = options.intra_op_num_threads
        self._settings: tuple[tuple[str, Any], ...] = (
            ("steady", True),
            *[("threads", threads)] * (threads > 0),
            *[("frozen", True)] * options.use_deterministic_compute,
        )
        self._layer = settings.layer_with(None, self._settings)
        if real_package.is_calling():  # as its quantiser does, which measures its own kernels
            self.real = self._real_session()
        else:
            self._load()

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle an InferenceSession; make one in each process")

    def _load(self) -> None:
        refused = [*self.options._refusals()]
        from_model = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"
        if int(self._keywords.get("read_config_from_model", from_model)) == 1:
            refused.append("read_config_from_model")
        cause = f"the option {refused[0]} is not supported" if refused else None
        # Without ONNX Runtime, a provider that is missing yields to the CPU's, as it does there.
        if not cause and (real_package.spec() or not real_package.allows_fallback):
            cause = providers.refusal(self._wanted)
        if cause:
            self._take_over(cause, faults.error("NotImplemented", cause))
            return
        try:
            self.model = Model(edited(self._source, self.options))
        except MemoryError:
            raise
        except Exception as raised:
            self._take_over(faults.described(raised), faults.at_load(raised))
            return
        if (nodes := self.model.reference_nodes) and self._can_fall_back():
            with suppress(Exception):  # if ONNX Runtime refuses it, the slow way is the only one
                self._real_session()
            if self._spare is not None:
                self._switch(f"there is no kernel for {nodes[0]}")
                return
        self.model.warn_of_reference_nodes()
        providers.warn_of_missing(self._wanted)
        self._plain_count = len(self.model.get_inputs())

    def _is_source_unchanged(self) -> bool:
        try:
            return not isinstance(self._source, str) or _signature(self._source) == self._file
        except OSError:
            return False

    def _can_fall_back(self) -> bool:
        if not real_package.allows_fallback or not self._is_source_unchanged():
            return False
        try:
            return bool(real_package.load())
        except ImportError:
            return False

    def _real_session(self) -> Any:
        if self._spare is None:
            real, wanted = real_package.load(), providers.available_in_real(self._wanted)
            options = call_real(self.options._as_real, "SessionOptions")
            # `install` may have given its class another `__init__`.
            session = object.__new__(real.InferenceSession)
            arguments = self._source, options, [*wanted.items()] or None
            call_real(real.start_session, session, *arguments, **self._keywords)
            self._spare = session
        return self._spare

    def _switch(self, cause: str) -> None:
        was_ours, self.real, self._plain_count = self.real is None, self._spare, -1
        if was_ours:
            name = os.path.basename(self._source) if isinstance(self._source, str) else "a model"
            warn(f"kernelwise leaves {name} to ONNX Runtime: {cause}")

    def _take_over(self, cause: str, otherwise: Exception) -> None:
        """If ONNX Runtime refuses the model too, its error stands, and there is no warning."""
        if not self._can_fall_back():
            raise otherwise from None
        self._real_session()
        self._switch(cause)

    def _on_model(self, model: Model, names: Any, feed: Mapping[str, Any]) -> list[Any]:
        outer = _overrides.get()
        token = _overrides.set(settings.layer_with(outer, self._settings) if outer else self._layer)
        try:
            return model.run(names, feed)
        finally:
            _overrides.reset(token)

    def run(self, names: Any, feed: Any, run_options: Any) -> list[Any]:
        """The usual call goes straight to the model, which checks it. Others are prepared first."""
        failure = None
        if (
            type(feed) is dict
            and len(feed) == self._plain_count
            and (names is None or type(names) is list)
            and (run_options is None or self._is_plain(run_options))
        ):
            for value in feed.values():
                if type(value) is not np.ndarray:
                    break
            else:
                try:
                    return self._on_model(self.model, names, feed)
                except Exception as raised:
                    failure = raised
        names = [*names] if isinstance(names, Iterator) else names
        if self.real is not None:
            return self.on_real("run", names, feed, run_options)  # type: ignore[no-any-return]
        return self._run_prepared(names, feed, run_options, failure)

    @staticmethod
    def _is_plain(run_options: Any) -> bool:
        return not refused_run_options(run_options) and not run_options.terminate

    def on_real(self, method: str, names: Any, feed: Any, run_options: Any) -> Any:
        feed = {name: for_real(value) for name, value in feed.items()}
        function = getattr(self._real_session(), method)
        return call_real(function, names, feed, real_run_options(run_options))

    def _prepared(self, feed: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], frozenset[str]]:
        """The arrays, and the inputs for which the model must be loosened."""
        required = {port.name: port for port in self.model.get_inputs()}
        require_inputs(required.values(), feed)
        ports = {port.name: port for port in self.model.overridable_initializers} | required
        arrays, loosened = {}, set()
        for name, value in feed.items():
            if name not in ports:
                raise faults.error("InvalidArgument", f"Invalid input name: {name}")
            if value is not None or name in required:
                arrays[name] = _as_array(ports[name], value)
                # ONNX Runtime does not tell a scalar from an input of unknown shape.
                if name not in required or (ports[name].extents == () and arrays[name].ndim):
                    loosened.add(name)
        return arrays, frozenset(loosened)

    def _output_names(self, names: Any) -> list[str] | None:
        if names is None:
            return None
        is_listed = isinstance(names, Collection) and not isinstance(names, str | bytes)
        if names and not (is_listed and all(isinstance(name, str) for name in names)):
            raise TypeError(f"output_names must be a list of strings or None, not {names!r}")
        known = [port.name for port in self.model.get_outputs()]
        for name in names or ():
            if name not in known:
                raise faults.error("InvalidArgument", f"Invalid output name:{name}")
        return [*(names or known)]

    def _variant(self, loosened: frozenset[str]) -> Model:
        if loosened and loosened not in self._variants:
            if not self._is_source_unchanged():
                cause = f"{min(loosened)!r} needs the model's file, which has changed since loading"
                raise faults.error("Fail", cause)
            self._variants[loosened] = Model(edited(self._source, self.options, loosened))
            self._plain_count = -1  # or each such call would fail on the model itself first
        return self._variants[loosened] if loosened else self.model

    def _run_prepared(
        self, names: Any, feed: Any, run_options: Any, failure: Exception | None
    ) -> list[Any]:
        """`failure` is the model's error, if it has been given this call as it is."""
        (arrays, loosened), names = self._prepared(feed), self._output_names(names)
        if run_options is not None and (refused := refused_run_options(run_options)):
            failure = faults.error("NotImplemented", f"the option {refused[0]} is not supported")
        elif run_options is not None and run_options.terminate:
            raise faults.error("Fail", "Exiting due to terminate flag being set to true.")
        elif failure is None or loosened:
            try:
                return self._on_model(self._variant(loosened), names, arrays)
            except Exception as raised:
                failure = raised
        if isinstance(failure, MemoryError | Warning):
            raise failure
        if faults.is_wrong_input(failure) or not (self.falls_back and self._can_fall_back()):
            raise faults.at_run(failure) from failure
        try:
            self._real_session()
        except Exception:
            raise faults.at_run(failure) from failure
        # If ONNX Runtime fails too, the fault is the caller's, and the session stays as it is.
        results: list[Any] = self.on_real("run", names, arrays, run_options)
        self._switch(faults.described(failure))
        return results


def real_run_options(run_options: Any) -> Any:
    return (
        run_options._as_real("RunOptions") if isinstance(run_options, RunOptions) else run_options
    )
