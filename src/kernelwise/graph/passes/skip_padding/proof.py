"""Proves from a graph that no padded position reaches a real one, or says where one may.

Only attention may mix tokens. What follows it must either keep each token to itself, or provably
leave the padded ones out, as the mean of `x * mask` and the slice of the first token do.
"""

from __future__ import annotations

from collections.abc import Sequence

from kernelwise.core.arrays.sizes import example
from kernelwise.core.traversal import topological_order
from kernelwise.graph.ir import nodes
from kernelwise.graph.ir.nodes import Call, Node
from kernelwise.graph.passes.skip_padding.token_axes import Grid, Sources, TokenAxes, is_whole
from kernelwise.ops.catalogue import OPS

_ATTENTION = OPS["fused_attention"]
MASKS = ("mask", "bias")


class MustRunAll(Exception):
    """The message says why the padding cannot be skipped."""


def describe(node: Node) -> str:
    name = getattr(node, "name", None) or type(node).__name__.lower()
    return f"the {name} that gives {node.dtype}{list(example(node.shape))}"


class Proof:
    """A node is *mixed* if it follows a masked attention.

    A mixed node in `axes` holds one part for each token, and a real token's part does not depend on
    padding. Of one in `exact`, no element does. A node may be in both.
    """

    def __init__(self, results: Sequence[Node]) -> None:
        self.results, self.attentions = results, dict[Node, None]()
        self.mixed, self.exact, self._fed = set[Node](), set[Node](), set[Node]()
        self.axes: dict[Node, TokenAxes] = {}
        self.grid = Grid(1, 1)
        spoilt: dict[Node, Node] = {}  # each with the first node in which padding reached it
        for node in topological_order(results):
            if isinstance(node, nodes.Input) or not self._fed.isdisjoint(node.args):
                self._fed.add(node)
            if self._is_masked_attention(node):
                self.attentions[node] = None
            elif self.mixed.isdisjoint(node.args):
                continue
            self.mixed.add(node)
            self._follow(node)
            if node not in self.axes and node not in self.exact:
                spoilt[node] = next((spoilt[x] for x in node.args if x in spoilt), node)
        if not self.attentions:
            raise MustRunAll("the model has no self-attention with a mask that comes from an input")
        for node in filter(spoilt.__contains__, results):
            raise MustRunAll(f"padded positions reach {describe(spoilt[node])}")

    def _is_masked_attention(self, node: Node) -> bool:
        """The first one sets the grid, which the others must share."""
        if not isinstance(node, Call) or node.op is not _ATTENTION:
            return False
        given = node.operands
        masks = [given.pop(name) for name in MASKS if name in given]
        grids = {
            example((x.shape[0], x.shape[2])) if len(x.shape) == 4 else None for x in given.values()
        }
        if len(given) > 3 or len(grids) > 1 or None in grids or node.options["first_position"]:
            return False
        if self._fed.isdisjoint(masks) or not self.mixed.isdisjoint(masks):
            return False
        if not self.attentions:
            self.grid = Grid(*given["query"].shape[::2])
        batch, length = example((self.grid.batch, self.grid.length))
        if grids != {(batch, length)} or batch < 1 or length < 2:
            return False
        # Cross-attention may have equal lengths by chance, but its mask is not about the queries.
        return self._origins(given["query"]) == self._origins(given["key"])

    def _origins(self, heads: Node) -> set[Node | None]:
        """The earliest values whose tokens these heads hold. None stands for any mixed one."""
        pending = [(heads, TokenAxes(0 if self.grid.has_batch else None, 2))]
        seen, origins = set(pending), set[Node | None]()
        while pending:
            node, axes = pending.pop()
            if node in self.mixed:
                origins.add(None)
                continue
            earlier = {
                (arg, source)
                for arg, source in zip(node.args, self.grid.sources(node, axes) or (), strict=False)
                if source and arg in self._fed and is_whole(arg.shape, source)
            }
            if not earlier:
                origins.add(node)
            pending += earlier - seen
            seen |= earlier
        return origins

    def sources(self, node: Node, axes: TokenAxes) -> Sources | None:
        """As the grid's. A masked attention counts as keeping tokens apart, and reads no mask."""
        if node not in self.attentions:
            return self.grid.sources(node, axes)
        batch = 0 if self.grid.has_batch else None
        if axes != TokenAxes(batch, 1):
            return None
        return [TokenAxes(batch, 2) if n < 3 else None for n in range(len(node.args))]

    def is_exact(self, node: Node) -> bool:
        return node in self.exact or node not in self.mixed

    def has_tokens_at(self, node: Node, axes: TokenAxes | None) -> bool:
        return axes is not None and self.axes.get(node) == axes and is_whole(node.shape, axes)

    def _follow(self, node: Node) -> None:
        for axes in self.grid.candidates(node.shape):
            if (sources := self.sources(node, axes)) is None:
                continue
            follows = [*map(self.has_tokens_at, node.args, sources)]
            if (node in self.attentions or any(follows)) and all(
                flag or self.is_exact(arg) for arg, flag in zip(node.args, follows, strict=True)
            ):
                self.axes[node] = axes
                break
        if node not in self.attentions and (
            self.drops_padding(node) is not None or all(map(self.is_exact, node.args))
        ):
            self.exact.add(node)

    def drops_padding(self, node: Node) -> int | None:
        """The number of the argument whose padded parts the node may leave out, if it has one.

        Whether it does depends on the inputs, and is one of the conditions.
        """
        mixed = [n for n, arg in enumerate(node.args) if arg in self.mixed]
        if len(mixed) != 1 or node.args[mixed[0]] not in self.axes:
            return None
        if isinstance(node, nodes.Slice):
            return None if node in self.axes else 0
        if not isinstance(node, nodes.Map) or node.expr.op not in ("multiply", "where"):
            return None
        given = [node.args[x.value] if x.op == "input" else None for x in node.expr.args]
        if given.count(tokens := node.args[mixed[0]]) != 1 or any(x.args for x in node.expr.args):
            return None
        selector = given[0] if node.expr.op == "where" or given[0] is not tokens else given[1]
        return mixed[0] if selector in self._fed and selector is not tokens else None
