"""Turns a declaration into the function of the built-in op of the same name."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    overload,
)

from kernelwise.dispatch.calls.op_function import OpFunction
from kernelwise.ops.sweep_catalogue import SWEEP_OPS

P = ParamSpec("P")

Array: TypeAlias = Any
"""An array, anything NumPy makes one of, or a traced array inside `jit`."""

if TYPE_CHECKING:
    from numpy.typing import NDArray

    # No protocol may match NumPy's arrays. Their type contains `Any`, and when such an argument
    # fits two overloads, mypy infers `Any` for the result.
    class _TorchTensor(Protocol):
        def detach(self) -> Any: ...

    class _JaxArray(Protocol):
        def copy_to_host_async(self) -> Any: ...

    class _CudaArray(Protocol):
        @property
        def __cuda_array_interface__(self) -> Any: ...

    Foreign = TypeVar("Foreign", bound=_TorchTensor | _JaxArray | _CudaArray)
    Rest = ParamSpec("Rest")

    class BuiltinFunction(OpFunction[P, NDArray[Any]]):
        """If one of the first two arguments is another library's array, the result has its type."""

        @overload  # type: ignore[no-overload-impl]
        def __call__(
            self: BuiltinFunction[Concatenate[Any, Rest]],
            first: Foreign,
            /,
            *args: Rest.args,
            **kwargs: Rest.kwargs,
        ) -> Foreign: ...
        @overload
        def __call__(
            self: BuiltinFunction[Concatenate[Any, Any, Rest]],
            first: Any,
            second: Foreign,
            /,
            *args: Rest.args,
            **kwargs: Rest.kwargs,
        ) -> Foreign: ...
        @overload
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> NDArray[Any]: ...


def builtin(declaration: Callable[P, Array]) -> BuiltinFunction[P]:
    if (op := SWEEP_OPS.get(declaration.__name__)) is None:
        from kernelwise.ops.catalogue import OPS

        op = OPS[declaration.__name__]
    op.signature = inspect.signature(declaration)
    return OpFunction(op, declaration)  # type: ignore[return-value]
