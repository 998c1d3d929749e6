"""Skips the keys that a mask hides from a whole panel, or buries under a large negative number.

A buried key has no weight unless its product is huge, or the query's other keys are buried too.
So such keys are skipped on trust, and `may_have_mattered` says afterwards whether that was wrong.
"""

from __future__ import annotations

from kernelwise.backends.cpu.attention.panel import Panel
from kernelwise.codegen.attention_scores import INF
from kernelwise.codegen.language.shuffles import fold_lanes
from kernelwise.codegen.language.values import Value
from kernelwise.codegen.maths.transcendental import least_exponent
from kernelwise.core.arrays.dtypes import boolean

_BURIED = -4096.0  # Models use -10000, -1e9 or the lowest float, and biases stay far above this.


class KeySkipper:
    def __init__(self, panel: Panel, on_trust: Value) -> None:
        k, call = panel.k, panel.call
        self._panel = panel
        # A boolean mask that fills with -inf can bury nothing.
        only_hides = call.mask and call.mask.dtype == boolean and call.fill == -INF
        self._may_bury = bool(call.bias or not only_hides)
        self._on_trust = on_trust & self._may_bury
        # These hold the highest addend of a skipped key, and the largest magnitude in the skipped
        # keys and values. That is compared as bits, by which NaN is largest.
        panel.store("addend", 0, 0, k.constant(-INF, call.dtype, panel.tile.lanes))
        panel.store("largest", 0, 0, k.constant(0, call.dtype, panel.tile.lanes))

    def _is_skipped(self, key: Value) -> Value:
        panel, k = self._panel, self._panel.k
        counts = k.variable(k.constant(False, boolean))
        highest = k.variable(earlier := panel.load("addend", 0, 0))
        limit = k.where(self._on_trust, _BURIED, k.constant(-INF, earlier.dtype, earlier.lanes))
        for v in k.range(panel.vectors):
            addend, _ = panel.mask_terms(key, v)
            assert addend is not None
            counts.value |= (~(addend <= limit)).any()
            highest.value = k.max(addend, highest.value)
        panel.store("addend", 0, 0, k.where(counts.value, earlier, highest.value))
        return ~counts.value

    def _buried_any(self) -> Value:
        return (self._panel.load("addend", 0, 0) > -INF).any()

    def trim(self, start: Value, count: Value) -> tuple[Value, Value]:
        """The part of the staged block that remains once both of its ends are skipped."""
        k, dtype = self._panel.k, self._panel.call.dtype
        first, stop, no = k.variable(0), k.variable(count), k.constant(False, boolean)

        def skips(key: Value) -> Value:
            return k.choose(first.value < stop.value, lambda: self._is_skipped(key), lambda: no)

        for _ in k.loop_while(lambda: skips(first.value)):
            first.value += 1
        for _ in k.loop_while(lambda: skips(stop.value - 1)):
            stop.value -= 1
        if self._may_bury:
            with k.when(self._buried_any()):
                largest = k.variable(self._panel.load("largest", 0, 0).bits)
                for end in k.range(2):
                    low, high = (
                        k.where(end == 0, 0, stop.value),
                        k.where(end == 0, first.value, count),
                    )
                    for _, matrix in self._panel.keys_and_values(start + low, start + high):
                        for *_, vector in matrix.each_vector(dtype):
                            largest.value = k.max(largest.value, abs(vector).bits)
                self._panel.store("largest", 0, 0, largest.value.view(dtype))
        return first.value, stop.value

    def may_have_mattered(self) -> Value:
        """Whether a skipped key could have a weight, or could make some result NaN or infinite."""
        panel, k, call = self._panel, self._panel.k, self._panel.call
        doubt = k.variable(k.constant(False, boolean))
        if not self._may_bury:
            return doubt.value
        with k.when(self._buried_any()):
            largest = fold_lanes(panel.load("largest", 0, 0).bits, k.max).view(call.dtype)
            for v in k.range(panel.vectors):
                norm = k.variable(k.constant(0, call.dtype, panel.tile.lanes))
                for column in k.range(call.width):
                    norm.value += abs(panel.load("query", column, v))
                # Doubling the bound on the products covers their rounding.
                most = panel.load("addend", 0, 0) + 2 * norm.value * largest
                weightless = most - panel.load("highest", 0, v) < least_exponent(call.dtype)
                doubt.value |= (~weightless).any()
        return doubt.value
