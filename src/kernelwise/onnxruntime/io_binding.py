"""`IOBinding`: a session's inputs and outputs, given ahead of a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelwise.onnxruntime.ort_value import OrtValue, array_at, array_of, for_real
from kernelwise.onnxruntime.runner import Runner, call_real, real_run_options


def _require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise RuntimeError(f"the session runs on the device 'cpu', not on {device_type!r}")


class IOBinding:
    """Bound memory is read at each run, and results are copied into it."""

    def __new__(cls, session: Any) -> IOBinding:
        if type(session._sess) is not Runner:  # it is ONNX Runtime's own, from before `install`
            return session.io_binding()  # type: ignore[no-any-return]
        has_fallen_back = session._sess.real is not None
        return super().__new__(_RealBinding if has_fallen_back and cls is IOBinding else cls)

    def __init__(self, session: Any) -> None:
        self._runner: Runner = session._sess
        self._names = {
            port.name for port in (*session.get_inputs(), *session.get_overridable_initializers())
        }
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # None for one that each run allocates
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._names:
            raise RuntimeError(f"the model has no input {name!r}")
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_cpu(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, element_type, shape, None))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, array_of(ortvalue))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:  # as in ONNX Runtime, the result is on the CPU whatever the device
            self._outputs[name] = None
            self._results.pop(name, None)
            return
        if element_type is None or shape is None:
            raise ValueError("`element_type` and `shape` must be given with `buffer_ptr`")
        _require_cpu(device_type)
        self.bind_ortvalue_output(name, OrtValue(array_at(buffer_ptr, element_type, shape, None)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name], self._results[name] = array_of(ortvalue), ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        if missing := [name for name in self._outputs if name not in self._results]:
            raise RuntimeError(f"output {missing[0]!r} has no value before a run")
        return [self._results[name] for name in self._outputs]

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [array_of(value).copy() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """The CPU has nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """The CPU has nothing to wait for."""

    def _run(self, run_options: Any) -> None:
        if not self._outputs:
            raise RuntimeError("Error in execution: At least one output should be requested.")
        try:
            results = self._runner.run([*self._outputs], self._inputs, run_options)
        except (MemoryError, TypeError, Warning):
            raise
        except Exception as error:
            raise RuntimeError(f"Error in execution: {error}") from error
        bound = [*zip(self._outputs.items(), results, strict=True)]
        for (name, memory), result in bound:
            if memory is not None and (memory.dtype, memory.shape) != (result.dtype, result.shape):
                raise RuntimeError(
                    f"Error in execution: output {name!r} is {result.dtype}{list(result.shape)}, "
                    f"but {memory.dtype}{list(memory.shape)} is bound to it"
                )
        for (name, memory), result in bound:
            if memory is None:
                self._results[name] = OrtValue(result)
            else:
                memory[...] = result


class _RealBinding(IOBinding):
    """ONNX Runtime's own binding, which may be to a GPU, made to take our values too."""

    def __init__(self, session: Any) -> None:
        self._runner = session._sess
        self._real = self._runner.real.io_binding()
        self._values: dict[tuple[str, Any], Any] = {}  # which own the bound memory

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattribute__(name)
        method = getattr(self._real, name)

        def forwarded(*args: Any, **kwargs: Any) -> Any:
            self._values[name, args[0] if args else kwargs.get("name")] = args, kwargs
            named = {keyword: for_real(value) for keyword, value in kwargs.items()}
            return call_real(method, *map(for_real, args), **named)

        return forwarded

    def _run(self, run_options: Any) -> None:
        call_real(self._runner.real.run_with_iobinding, self._real, real_run_options(run_options))
