"""Decides which of a part's parameters and buffers are constants, and notices when they change."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from operator import attrgetter, is_
from typing import Any
from weakref import ref

import torch

from kernelwise.frontends.torch.part_function import PartFunction

_SAMPLED_BYTES = 64
_PAYBACK = 2  # Weights are packed again once calls have taken so many times as long as that did.

_version, _address, _bytes = attrgetter("_version"), torch.Tensor.data_ptr, attrgetter("raw")


def _window(tensor: torch.Tensor) -> Any:
    """A few of its bytes. They show an edit of the whole tensor that bypasses its version."""
    storage, start = tensor.untyped_storage(), tensor.data_ptr()
    size = min(tensor.nbytes, storage.data_ptr() + storage.nbytes() - start)
    skipped = max(0, size // 2 - _SAMPLED_BYTES)
    return (ctypes.c_char * max(0, min(_SAMPLED_BYTES, size))).from_address(start + skipped)


class _Snapshot:
    """What some tensors were like. It keeps none of them alive."""

    def __init__(self, tensors: Sequence[torch.Tensor], on_death: Callable[[Any], Any]) -> None:
        self._tensors = [ref(tensor, on_death) for tensor in tensors]
        self._addresses, self._versions = [*map(_address, tensors)], [*map(_version, tensors)]
        self._windows = [*map(_window, tensors)]
        self._samples = [*map(_bytes, self._windows)]

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """A window is read only after its tensor's address has been found unchanged."""
        return (
            all(map(is_, tensors, map(ref.__call__, self._tensors)))
            and [*map(_version, tensors)] == self._versions
            and [*map(_address, tensors)] == self._addresses
            and [*map(_bytes, self._windows)] == self._samples
        )

    def changed(self, tensors: Sequence[torch.Tensor]) -> set[int]:
        now = _Snapshot(tensors, lambda _: None)
        pairs = zip(now._marks(), self._marks(), strict=True)
        return {number for number, (new, old) in enumerate(pairs) if new != old}

    def _marks(self) -> list[Any]:
        identities = [id(tensor()) for tensor in self._tensors]
        return [*zip(identities, self._addresses, self._versions, self._samples, strict=True)]


class Binding:
    """A part's function for one module's weights.

    Packing takes longer than many calls. So a weight that changes before that has paid off becomes
    an ordinary input, until it has stayed the same for long enough.
    """

    def __init__(
        self,
        make: Callable[[dict[int, torch.Tensor]], PartFunction],
        weights: dict[int, torch.Tensor],
        on_death: Callable[[Any], Any],
    ) -> None:
        # A tensor that was made in inference mode has no version, so nothing would show an edit.
        weights = {at: tensor for at, tensor in weights.items() if not tensor.is_inference()}
        self._make, self._on_death, self._positions = make, on_death, [*weights]
        self._varying: set[int] = set()
        self._changes, self._cost = 0, 0.0
        self._note([*weights.values()])
        self._bind([*weights.values()])

    def _note(self, weights: Sequence[torch.Tensor]) -> None:
        self._snapshot, self._served = _Snapshot(weights, self._on_death), 0.0

    def _bind(self, weights: Sequence[torch.Tensor]) -> None:
        each = enumerate(zip(self._positions, weights, strict=True))
        constants = {at: tensor for number, (at, tensor) in each if number not in self._varying}
        self.function, self.constants, self._is_new = self._make(constants), {*constants}, True

    def update(self, args: Sequence[Any]) -> None:
        weights = [args[at] for at in self._positions]
        has_paid = self._served > _PAYBACK * self._cost
        if not self._snapshot.holds(weights):
            changed = self._snapshot.changed(weights) - self._varying
            self._note(weights)
            if changed:
                self._changes += 1
                self._varying |= set() if has_paid or self._changes == 1 else changed
                self._bind(weights)
        elif self._varying and has_paid:
            self._varying, self._served = set(), 0.0
            self._bind(weights)

    def took(self, seconds: float) -> None:
        if self._is_new:
            self._cost, self._is_new = max(self._cost, seconds), False
        else:
            self._served += seconds
