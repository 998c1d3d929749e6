"""The small graph that finds the real tokens, and checks what the proof assumes of the masks.

The masks themselves say what is padding: a key that no query sees. So it does not matter how a
model makes them from its inputs.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from kernelwise.core.arrays import dtypes
from kernelwise.graph.ir import builder, composites, nodes
from kernelwise.graph.ir.builder import Value, reshape
from kernelwise.graph.ir.composites import apply
from kernelwise.graph.ir.nodes import Call, Node
from kernelwise.graph.passes.skip_padding import moves
from kernelwise.graph.passes.skip_padding.proof import MASKS, Proof, describe

PLAIN, CAUSAL, OTHER = range(3)
"""What a mask lets real tokens see of their sequence: all, those up to their own, or anything."""

# BERT adds -10,000 to hide a key. Its weight is then zero, unless scores differ by thousands.
HIDING = -9000.0

_both, _either = partial(apply, "bitwise_and"), partial(apply, "bitwise_or")
_not = partial(apply, "invert")


class Conditions(NamedTuple):
    real: Value  # whether each (batch, length) is a real token
    forms: list[Value]  # of each distinct mask
    faults: dict[str, Value]  # each a flag, under the reason that it gives for running all


def mask_forms(proof: Proof) -> tuple[list[Call], dict[Node, int]]:
    """An attention for each distinct mask, and the number of each attention's mask."""
    first: dict[Hashable, Call] = {}
    numbers: dict[Node, int] = {}
    for call in proof.attentions:
        assert isinstance(call, Call)
        key = *map(call.operands.get, MASKS), call.options["fill"], call.options["window"]
        first.setdefault(key, call)
        numbers[call] = [*first].index(key)
    return [*first.values()], numbers


def _any(flags: Value, axis: tuple[int, ...] | None = None) -> Value:
    return composites.call("max", flags, axis=axis)


def _visible_and_neutral(call: Call) -> tuple[Value, Value]:
    """For each score, whether the masks leave it a weight, and whether they leave it as it is."""
    added: list[Value] = []
    for name, x in call.operands.items():
        if name in MASKS and x.dtype == dtypes.boolean:
            fill = np.array(max(call.options["fill"], np.finfo("f4").min), "f4")
            # A mild fill replaces the score, and so is not neutral even if it is zero.
            fill = fill if fill <= HIDING else np.array(np.nan, "f4")
            added.append(apply("where", x, np.zeros((), "f4"), fill))
        elif name in MASKS:
            added.append(builder.cast(x, dtypes.working_dtype(x.dtype)))
    total = reduce(partial(apply, "add"), added)
    total = reshape(total, (1,) * (4 - len(total.shape)) + total.shape)
    return _not(apply("less_equal", total, HIDING)), apply("equal", total, 0)


def _form_and_fault(proof: Proof, call: Call, real: Value) -> tuple[Value, Value]:
    """The fault is a real token that cannot see itself, and so might see only padding."""
    (visible, neutral), length = _visible_and_neutral(call), proof.grid.length
    keys, queries = (reshape(real, (-1, 1, *x)) for x in ((1, length), (length, 1)))
    not_causal: Value
    if visible.shape[2] == 1:  # it is the same for every query
        pairs, own, not_causal = keys, keys, np.array(True)
    else:
        at = composites.arange(length)
        pairs, later = _both(keys, queries), apply("greater", at, reshape(at, (length, 1)))
        own = _both(keys, apply("equal", at, reshape(at, (length, 1))))
        not_causal = _any(_both(pairs, apply("where", later, visible, _not(neutral))))
    not_plain = _any(_both(pairs, _not(neutral)))
    kinds = [np.array(kind, np.uint8) for kind in (PLAIN, CAUSAL, OTHER)]
    form = apply("where", not_plain, apply("where", not_causal, kinds[2], kinds[1]), kinds[0])
    # A window counts padded positions too.
    windowed = call.options["window"] != (None, None)
    return kinds[2] if windowed else form, _any(_both(own, _not(visible)))


def _reads_padding(proof: Proof, node: Node, number: int, real: Value) -> Value:
    tokens = node.args[number]
    padding = _not(moves.spread(proof.grid, real, proof.axes[tokens], tokens.shape))
    if not isinstance(node, nodes.Map):
        return _any(node.with_args((builder.as_node(builder.broadcast(padding, tokens.shape)),)))
    first, second, *_ = (node.args[x.value] if x.op == "input" else None for x in node.expr.args)
    if node.expr.op == "multiply":
        reads = apply("not_equal", (second if first is tokens else first) or tokens, 0)
    else:
        reads = builder.cast(first or tokens, dtypes.boolean)
        reads = reads if second is tokens else _not(reads)
    return _any(_both(padding, reads))


def _dropping_nodes(proof: Proof) -> dict[Node, int]:
    """The nodes whose leaving out of padding the results rely on."""
    pending = [(node, node not in proof.axes) for node in proof.results]
    seen, found = set[tuple[Node, bool]](), dict[Node, int]()
    while pending:
        node, exactly = need = pending.pop()
        if node not in proof.mixed or need in seen:
            continue
        seen.add(need)
        if not exactly:
            sources = proof.sources(node, proof.axes[node]) or ()
            pairs = zip(node.args, sources, strict=True)
            pending += [(arg, not proof.has_tokens_at(arg, source)) for arg, source in pairs]
        elif (dropped := proof.drops_padding(node)) is None:
            pending += [(arg, True) for arg in node.args]
        else:
            found[node] = dropped
            pending.append((node.args[dropped], False))
    return found


def conditions(proof: Proof) -> Conditions:
    calls, grid = mask_forms(proof)[0], (proof.grid.batch, proof.grid.length)
    seen = [_any(_visible_and_neutral(call)[0], (1, 2)) for call in calls]
    real = builder.broadcast(reduce(_either, seen), grid)
    forms, unseen = zip(*(_form_and_fault(proof, call, real) for call in calls), strict=True)
    faults = {"the mask hides a real token from itself": reduce(_either, unseen)}
    for node, number in _dropping_nodes(proof).items():
        reason = f"padded positions reach {describe(node)}"
        reads = _reads_padding(proof, node, number, real)
        faults[reason] = _either(faults[reason], reads) if reason in faults else reads
    return Conditions(real, [*forms], faults)
