"""Runs one of our parts on PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from functools import partial
from threading import Lock
from time import perf_counter
from typing import Any

import torch
from torch import fx

from kernelwise import _kwnative
from kernelwise.core import settings
from kernelwise.core.errors import Error
from kernelwise.core.system.bounded_cache import BoundedCache
from kernelwise.frontends.torch import reports, tensors
from kernelwise.frontends.torch.conversion import example
from kernelwise.frontends.torch.part_function import PartFunction, results_of
from kernelwise.frontends.torch.threads import openmp_entry
from kernelwise.frontends.torch.weights import Binding

_MOST_MODULES = 256


class Part(torch.nn.Module):  # type: ignore[misc]
    """Dynamo gives every instance of a module's class the same graph, so each has a `Binding`."""

    def __init__(
        self,
        name: str,
        plain: fx.GraphModule,
        weights: Collection[int],
        options: dict[str, Any],
        is_strict: bool,
    ) -> None:
        super().__init__()
        self._name, self._plain, self._weights = name, plain, sorted(weights)
        self._options, self._is_strict = options, is_strict
        self._bindings: BoundedCache[Hashable, Binding] = BoundedCache(_MOST_MODULES)
        self._lock = Lock()
        orders = (tensors.memory_order(example(node)) for node in results_of(plain.graph))
        self._axes = [[*map(own.index, sorted(own))] for own in orders]

    def _bound(self, args: Sequence[Any]) -> tuple[Binding, PartFunction, tuple[Any, ...]]:
        # A module is known by its parameters, as it may put new tensors in its buffers.
        key = tuple([id(args[at]) for at in self._weights if type(args[at]) is torch.nn.Parameter])
        with self._lock:
            if binding := self._bindings.get(key):
                binding.update(args)
            else:
                make = partial(PartFunction, self._name, self._plain.graph)
                binding = self._bindings.put(key, Binding(make, args, self._weights))
            function, constants = binding.function, binding.constants
        assert function, "the call's own weights are alive"
        others = (x for at, x in enumerate(args) if at not in constants)
        return binding, function, tuple([x if type(x) is int else tensors.view(x) for x in others])

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        binding, function, values = self._bound(args)
        count = torch.get_num_threads()
        options = {"threads": count} | self._options
        layer = settings.layer_with(_kwnative.overrides.get(), (*options.items(),))
        token, start = _kwnative.overrides.set(layer), perf_counter()
        before = _kwnative.swap_openmp(openmp_entry() if options["threads"] == count else 0)
        try:
            reports.note_call(function, values, options)
            results: Sequence[Any] = function(*values)
        finally:
            _kwnative.swap_openmp(before)
            _kwnative.overrides.reset(token)
        binding.took(perf_counter() - start)
        return results

    def forward(self, *args: Any) -> Any:
        try:
            results = self._run(args)
        except Error as error:
            # A part has no effects. An index that is out of bounds then raises PyTorch's own error.
            found = self._plain(*args)
            if self._is_strict:
                raise
            reports.left_to_pytorch(f"{self._name} ran in PyTorch for this call, because {error}")
            return found
        return [*map(tensors.wrap, results, self._axes)]
