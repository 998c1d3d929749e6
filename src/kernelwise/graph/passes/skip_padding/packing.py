"""Makes the graph that computes only the real tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from kernelwise.core.traversal import topological_order
from kernelwise.graph.ir import builder, nodes
from kernelwise.graph.ir.builder import Value, as_node
from kernelwise.graph.ir.nodes import Call, Node
from kernelwise.graph.passes.skip_padding import moves
from kernelwise.graph.passes.skip_padding.conditions import CAUSAL, OTHER, mask_forms
from kernelwise.graph.passes.skip_padding.proof import Proof
from kernelwise.graph.passes.skip_padding.token_axes import TokenAxes, guard_equal, is_whole


class Tokens(NamedTuple):
    """Where the real tokens are. They are inputs of the packed graph."""

    positions: Node  # of each, in the flattened grid
    rows: Node  # for each position, its token, or their count if it is padding
    ends: Node  # of the sequences


class _Need:
    """A node in one form: packed along `axes`, or else on the padded grid.

    A `zeroed` one is on the grid with zeros for the padding, and any other there is exact.
    """

    def __init__(self, packer: _Packer, node: Node, axes: TokenAxes | None, zeroed: bool) -> None:
        self._packer, self.node, self.axes, self.zeroed = packer, node, axes, zeroed

    @cached_property
    def args(self) -> tuple[_Need, ...]:
        return self._packer.needs_of(self)


class _Packer:
    def __init__(self, proof: Proof, tokens: Tokens, forms: Sequence[int]) -> None:
        self._proof, self._grid, self._tokens = proof, proof.grid, tokens
        self._forms = {node: forms[number] for node, number in mask_forms(proof)[1].items()}
        self._needs: dict[tuple[Node, TokenAxes | None, bool], _Need] = {}

    def need(self, node: Node, axes: TokenAxes | None = None, zeroed: bool = False) -> _Need:
        return self._needs.setdefault((node, axes, zeroed), _Need(self, node, axes, zeroed))

    def _is_computed_packed(self, node: Node, axes: TokenAxes) -> bool:
        """If not, it is computed on the grid, and its real tokens are gathered."""
        if node in self._proof.mixed:
            return self._proof.axes.get(node) == axes
        return self._proof.sources(node, axes) is not None

    def needs_of(self, need: _Need) -> tuple[_Need, ...]:
        node, axes, proof = need.node, need.axes, self._proof
        if need.zeroed:
            return (self.need(node, axes or proof.axes[node]),)
        if axes is None:
            dropped = proof.drops_padding(node)
            given = node.args if node in proof.mixed else ()
            return tuple(self.need(arg, zeroed=n == dropped) for n, arg in enumerate(given))
        if not self._is_computed_packed(node, axes):
            return (self.need(node),)
        # Attention with an unusual mask stays on the grid, where only its products are spared.
        zeroed = self._forms.get(node) == OTHER
        return tuple(
            self.need(arg, source, zeroed)
            if source and is_whole(arg.shape, source)
            else self.need(arg)
            for arg, source in zip(node.args, proof.sources(node, axes) or (), strict=True)
        )

    def _attention(self, call: Call, axes: TokenAxes, args: Sequence[Node]) -> Value:
        if self._forms[call] == OTHER:
            padded = call.with_args(tuple(args))
            return moves.pack(self._grid, padded, axes, self._tokens.positions)
        given = dict(zip(call.operands, args[:3], strict=False)) | {"offsets": self._tokens.ends}
        causal = call.options["causal"] or self._forms[call] == CAUSAL
        return builder.call(call.op, given, {**call.options, "causal": causal})[0]

    def _packed(self, node: Node, axes: TokenAxes, args: list[Node]) -> Value:
        grid, positions = self._grid, self._tokens.positions
        if not self._is_computed_packed(node, axes):
            return moves.pack(grid, args[0], axes, positions)
        if isinstance(node, Call) and node in self._forms:
            return self._attention(node, axes, args)
        sources = self._proof.sources(node, axes) or []
        for n, (arg, source) in enumerate(zip(node.args, sources, strict=True)):
            if source and not is_whole(arg.shape, source):
                args[n] = as_node(moves.pack_repeated(grid, args[n], axes, node.shape, positions))
        shape = moves.packed_shape(grid, node.shape, axes, positions.shape[0])
        if isinstance(node, Call):
            return builder.call_again(node, args)
        if isinstance(node, nodes.Reshape) and (source := sources[0]):
            guard_equal(
                grid.positions(node.shape, axes), grid.positions(node.args[0].shape, source)
            )
            return builder.reshape(args[0], shape)
        if isinstance(node, nodes.Slice):
            starts = [0 if axis in axes[:2] else n for axis, n in enumerate(node.starts)]
            return replace(node, shape=shape, args=tuple(args), starts=tuple(starts))
        return replace(node, shape=shape, args=tuple(args))

    def build(self, need: _Need, args: list[Node]) -> Value:
        node, axes = need.node, need.axes
        if need.zeroed:
            axes = axes or self._proof.axes[node]
            return moves.unpack(self._grid, args[0], axes, node.shape, self._tokens.rows)
        if axes is None:
            return node.with_args(tuple(args)) if node in self._proof.mixed else node
        return self._packed(node, axes, args)


def packed_results(proof: Proof, tokens: Tokens, forms: Sequence[int]) -> tuple[Node, ...]:
    """The results, with zeros for padded positions. `forms` is what `conditions` found."""
    packer = _Packer(proof, tokens, forms)
    # A result such as the embeddings comes before any attention, yet has a part for each token.
    wanted = [packer.need(node, zeroed=node in proof.axes) for node in proof.results]
    packed = {x.node: x.axes for x in topological_order(wanted) if x.axes and x.node.args}
    for n, node in enumerate(proof.results):
        if node not in proof.mixed and node in packed:
            wanted[n] = packer.need(node, packed[node], zeroed=True)
    built: dict[_Need, Node] = {}
    for need in topological_order(wanted):
        built[need] = as_node(packer.build(need, [built[arg] for arg in need.args]))
    return tuple(built[need] for need in wanted)
