"""Decides which of a part's parameters and buffers are constants, and notices when they change."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, is_
from typing import Any
from weakref import ref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from kernelwise.frontends.torch.part_function import PartFunction

_SAMPLED_BYTES = 64
_PAYBACK = 2  # Weights are packed again once calls have taken so many times as long as that did.

_version, _address, _bytes = attrgetter("_version"), torch.Tensor.data_ptr, attrgetter("raw")
_storage = torch.Tensor.untyped_storage


def _window(tensor: torch.Tensor) -> Any:
    """A few of its bytes. They show an edit of the whole tensor that bypasses its version."""
    storage, start = tensor.untyped_storage(), tensor.data_ptr()
    size = min(tensor.nbytes, storage.data_ptr() + storage.nbytes() - start)
    skipped = max(0, size // 2 - _SAMPLED_BYTES)
    return (ctypes.c_char * max(0, min(_SAMPLED_BYTES, size))).from_address(start + skipped)


def _note_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    """Unlike other ops in place, a fused optimiser leaves its tensors' versions as they were."""
    for group in optimiser.param_groups:
        if group.get("fused") and not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(
                [x for x in group["params"] if x.grad is not None]
            )


register_optimizer_step_post_hook(_note_step)


class _Snapshot:
    """What some of a call's tensors were like. It keeps none of their memory alive."""

    def __init__(self, args: Sequence[Any], positions: Iterable[int], on_death: Any = None) -> None:
        # A tensor that was made in inference mode has no version, so nothing would show an edit.
        self.positions = [at for at in positions if not args[at].is_inference()]
        tensors = [args[at] for at in self.positions]
        self._storages = [ref(_storage(tensor), on_death) for tensor in tensors]
        self._identities, self._addresses = [*map(id, tensors)], [*map(_address, tensors)]
        self._versions, self._windows = [*map(_version, tensors)], [*map(_window, tensors)]
        self._samples = [*map(_bytes, self._windows)]

    def holds(self, args: Sequence[Any]) -> bool:
        """A window is read only after its storage and address have been found unchanged."""
        tensors = [*map(args.__getitem__, self.positions)]
        return (
            [*map(id, tensors)] == self._identities
            and all(map(is_, map(_storage, tensors), map(ref.__call__, self._storages)))
            and [*map(_version, tensors)] == self._versions
            and [*map(_address, tensors)] == self._addresses
            and [*map(_bytes, self._windows)] == self._samples
        )

    def _marks(self) -> dict[int, Any]:
        storages = [id(storage()) for storage in self._storages]
        marks = storages, self._identities, self._addresses, self._versions, self._samples
        return dict(zip(self.positions, zip(*marks, strict=True), strict=True))

    def changed(self, args: Sequence[Any]) -> set[int]:
        now = _Snapshot(args, self.positions)._marks()  # noqa: SLF001
        return {at for at, marks in self._marks().items() if now.get(at) != marks}


class Binding:
    """A part's function for one module's weights.

    Packing takes longer than many calls. So a weight that changes before that has paid off becomes
    an ordinary input, until it has stayed the same for long enough.
    """

    function: PartFunction | None

    def __init__(
        self,
        make: Callable[[dict[int, torch.Tensor]], PartFunction],
        args: Sequence[Any],
        weights: Sequence[int],
    ) -> None:
        self._make, self._weights, self._varying = make, weights, set[int]()
        self._changes, self._cost = 0, 0.0
        self._bind(args)

    def _release(self, _: Any) -> None:
        """A deleted module's packed weights go with it."""
        self.function = None

    def _bind(self, args: Sequence[Any]) -> None:
        steady = (at for at in self._weights if at not in self._varying)
        self._steady = _Snapshot(args, steady, self._release)
        self._others, self._served = _Snapshot(args, self._varying), 0.0
        self.constants, self._is_new = {*self._steady.positions}, True
        self.function = self._make({at: args[at] for at in self._steady.positions})

    def update(self, args: Sequence[Any]) -> None:
        has_paid = self._served > _PAYBACK * self._cost
        if not self._steady.holds(args):
            self._changes += 1
            if not has_paid and self._changes > 1:
                self._varying |= self._steady.changed(args)
            self._bind(args)
        elif not self._others.holds(args):
            self._others, self._served = _Snapshot(args, self._varying), 0.0
        elif has_paid and self._others.positions:
            self._varying -= {*self._others.positions}
            self._bind(args)

    def took(self, seconds: float) -> None:
        if self._is_new:
            self._cost, self._is_new = max(self._cost, seconds), False
        else:
            self._served += seconds
