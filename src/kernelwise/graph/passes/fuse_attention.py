"""Replaces a spelt-out `softmax(query @ key.T) @ value` with one call of `fused_attention`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from math import inf
from typing import Any, NamedTuple

from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.arrays.sizes import same
from kernelwise.graph.ir import builder, composites
from kernelwise.graph.ir.builder import as_node
from kernelwise.graph.ir.nodes import Call, Concatenate, Constant, Copy, Map, Node
from kernelwise.graph.passes.attention_masks import Masks, split_causal
from kernelwise.graph.passes.attention_operands import (
    as_scaled,
    regrouped,
    regroups_matrices,
    reshaped,
    swapped,
    without_repeats,
    without_scale,
)
from kernelwise.graph.passes.matching import (
    WIDE_FLOATS,
    Op,
    Subgraphs,
    array,
    name_of,
    number,
)

_MAX_STEPS = 10  # between the first product and the softmax

_x, _term, _flags, _fill = array(), array(), array(), number(lambda n: n < inf)
_GUARDED = Op("where", Op("not_equal", _x, _x), 0, _x)
_ADDED, _KEPT, _FILLED = _x + _term, Op("where", _flags, _x, _fill), Op("where", _flags, _fill, _x)
_TANH = Op("tanh", _x)
_HIDING = Op("where", _flags, 0, -inf)
_INVERTED = Op("invert", _flags)


class _Term(NamedTuple):
    """An array that is added to the scores, or with a `fill`, one that selects among them."""

    values: Node
    outer: Shape  # the scores' axes before the last two, where it is applied
    fill: float | None = None


class _Scores(NamedTuple):
    """The product is scaled, then capped, and then each of the terms is applied in turn."""

    query: Node
    product: Node
    scale: float = 1
    softcap: float | None = None
    terms: tuple[_Term, ...] = ()

    def times(self, factor: float) -> _Scores:
        terms = [
            term._replace(values=_apply("multiply", term.values, factor))
            if term.fill is None
            else term._replace(fill=term.fill * factor)
            for term in self.terms
        ]
        softcap = self.softcap and self.softcap * factor
        return self._replace(scale=self.scale * factor, softcap=softcap, terms=tuple(terms))

    def then(self, term: _Term) -> _Scores:
        return self._replace(terms=(*self.terms, term))


def _apply(row: str, *arguments: Node | float) -> Node:
    return as_node(composites.apply(row, *arguments))


def _inverted(flags: Node) -> Node:
    match = _INVERTED.first(flags)
    return match[_flags] if match else _apply("invert", flags)


def _is_product(node: Node) -> bool:
    if name_of(node) != "matmul" or node.dtype not in WIDE_FLOATS:
        return False
    return all(arg.dtype == node.dtype and len(arg.shape) > 1 for arg in node.args)


def _scales_at_run_time(node: Node) -> bool:
    """Whether it multiplies or divides a product by a number that is not a constant."""
    if not isinstance(node, Map) or node.expr.op not in ("multiply", "divide"):
        return False
    if [not arg.shape for arg in node.args] not in ([False, True], [True, False]):
        return False
    sides = node.expr.args[: 1 + (node.expr.op == "multiply")]
    return any(side.op == "input" and _is_product(node.args[side.value]) for side in sides)


class AttentionFinder:
    def __init__(self, graph: Subgraphs) -> None:
        self._graph, self._masks = graph, Masks()

    def _scores(self, node: Node, steps: int = _MAX_STEPS) -> Iterator[_Scores]:
        """Each way to read the node as scores."""
        if not steps or not self._graph.is_private(node):
            return

        def before(source: Node) -> Iterator[_Scores]:
            fits = source.dtype == node.dtype and same(source.shape, node.shape)
            return self._scores(source, steps - 1) if fits else iter(())

        if _is_product(node):
            yield _Scores(node.args[0], node)
        elif regroups_matrices(node):
            yield from self._scores(node.args[0], steps - 1)
        elif scaled := as_scaled(node):
            yield from (scores.times(scaled[1]) for scores in before(scaled[0]))
        elif _scales_at_run_time(node):
            for scores in before(next(arg for arg in node.args if arg.shape)):
                args = tuple(scores.query if arg.shape else arg for arg in node.args)
                yield scores._replace(query=replace(node, shape=scores.query.shape, args=args))
        elif match := _TANH.first(node):
            plain = (x for x in before(match[_x]) if not x.terms and x.softcap is None)
            yield from (scores._replace(softcap=1.0) for scores in plain)
        elif match := _KEPT.first(node) or _FILLED.first(node):
            if match[_flags].dtype == dtypes.boolean:
                flags = match[_flags] if _KEPT in match else _inverted(match[_flags])
                term = _Term(flags, node.shape[:-2], match[_fill])
                yield from (scores.then(term) for scores in before(match[_x]))
        else:
            for match in _ADDED.matches(node, {}):
                term = _Term(match[_term], node.shape[:-2])
                yield from (scores.then(term) for scores in before(match[_x]))

    def _before_regrouping(self, node: Node, outers: list[Shape]) -> Node:
        while regroups_matrices(node) and self._graph.is_private(node.args[0]):
            node = node.args[0]
            outers.append(node.shape[:-2])
        return node

    def _masking(
        self, terms: tuple[_Term, ...], outer: Shape, lengths: Shape
    ) -> tuple[Node | None, Node | None, dict[str, Any]] | None:
        """The op's mask and bias, and their options. None if it cannot express the terms."""
        values = [self._masks.narrowed(regrouped(t.values, t.outer, outer)) for t in terms]
        fills = [term.fill for term in terms]
        if fills.count(None) == len(fills):
            # Adding 0 or -inf is the same as selecting, and a boolean mask may prove to be causal.
            hiding = values and _HIDING.first(values[-1])
            if not hiding or hiding[_flags].dtype != dtypes.boolean:
                return (values.pop() if values else None), _total("add", values), {}
            values[-1], fills[-1] = hiding[_flags], -inf
        selecting = [at for at, fill in enumerate(fills) if fill is not None]
        start, stop = selecting[0], selecting[-1] + 1
        if len(set(fills[start:stop])) > 1 or (start and stop < len(fills)):
            return None
        mask, bias = _total("bitwise_and", values[start:stop]), values[:start] + values[stop:]
        options: dict[str, Any] = {"fill": fills[start], "bias_after_mask": stop < len(fills)}
        if mask and fills[start] == -inf:
            mask, position = split_causal(mask, *lengths)
            if position is not None:
                options |= {"causal": True, "first_position": position}
        return mask, _total("add", bias), options

    def fused(self, root: Node) -> Node | None:
        """The replacement for the second product, or for a reshape of it."""
        graph, outers = self._graph, [root.shape[:-2]]
        product = self._before_regrouping(root, outers)
        if not _is_product(product) or not graph.is_private(product.args[0]):
            return None
        if product.args[0] is product.args[1]:
            return None
        weights, masked_rows = self._before_regrouping(product.args[0], outers), "nan"
        if not same(product.args[0].shape[:-2], product.shape[:-2]):
            return None
        if guard := next(graph.matches(_GUARDED, weights), None):
            if any(
                weights not in (x, *graph.readers[x or weights]) for x in graph.readers[guard[_x]]
            ):
                return None
            weights, masked_rows = guard[_x], "guarded"
        if name_of(weights) != "softmax" or not isinstance(weights, Call):
            return None
        if weights.problem.detail.axes != (len(weights.shape) - 1,):
            return None
        scores = next(self._scores(weights.args[0]), None)
        # A constant second factor is a layer's weight, which the product's kernels pack once.
        if scores is None or isinstance(scores.product.args[1], Constant):
            return None

        query, query_scale = without_scale(scores.query, graph)
        key, key_scale = without_scale(scores.product.args[1], graph)
        inner = scores.product.shape[:-2]
        # Some exporters merge the batch and the heads for the products. Splitting them is free.
        outer = max([*outers, inner, *(term.outer for term in scores.terms), (1,)], key=len)
        query, key = (regrouped(x, inner, outer) for x in (query, swapped(key)))
        value = regrouped(product.args[1], product.shape[:-2], outer)
        shared = without_repeats(key), without_repeats(value)
        if same(shared[0].shape[-3], shared[1].shape[-3]) and same(query.shape[-3], outer[-1]):
            key, value = shared
        if not (masking := self._masking(scores.terms, outer, weights.shape[-2:])):
            return None
        *masks, options = masking
        options |= {"scale": scores.scale * query_scale * key_scale, "softcap": scores.softcap}
        result = composites.call(
            "fused_attention", query, key, value, *masks, masked_rows=masked_rows, **options
        )
        heads_first = as_node(composites.move_axis(result, len(outer), len(outer) - 1))
        # As a result of the graph, a product is C-contiguous.
        return reshaped(Copy(heads_first.shape, root.dtype, (heads_first,), "copy"), root.shape)


def _total(row: str, values: list[Node]) -> Node | None:
    return reduce(lambda a, b: _apply(row, a, b), values) if values else None


def fused_caches(graph: Subgraphs) -> dict[Node, Node]:
    """Replacements by which attention itself appends the new keys and values to the past ones."""
    replacements: dict[Node, Node] = {}
    for call in graph.nodes:
        if name_of(call) != "fused_attention" or not isinstance(call, Call):
            continue
        given, detail = call.operands, call.problem.detail
        joined, outer = (given["key"], given["value"]), (*detail.batch, detail.key_heads)
        if given.keys() & {"past_key", "offsets"} or not all(
            isinstance(x, Concatenate)
            and (x.axis, len(x.args)) == (len(outer), 2)
            and same(x.shape[:-2], outer)
            and [*filter(None, graph.readers[x])] == [call]
            for x in joined
        ):
            continue
        (past_key, key), (past_value, value) = (x.args for x in joined)
        if same(past_key.shape[-2], past_value.shape[-2]):
            given |= {"key": key, "value": value, "past_key": past_key, "past_value": past_value}
            results = map(as_node, builder.call(call.op, given, call.options))
            replacements.update(zip((call, *joined), results, strict=True))
    return replacements
