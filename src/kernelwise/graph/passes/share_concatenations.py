"""Makes a concatenation that extends an earlier one read that one, instead of its parts.

In a densely connected network the number of copies is then linear in the depth, not quadratic.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from kernelwise.graph.ir.nodes import Concatenate, Node


@dataclass
class _Trie:
    following: dict[Node, _Trie] = field(default_factory=dict)
    joined: Node | None = None  # the concatenation of the parts that lead here

    def longest(self, parts: Iterable[Node]) -> tuple[int, list[Node], _Trie]:
        """The number of leading parts that one node joins, that node, and the parts' own trie."""
        trie, count, found = self, 0, []
        for depth, part in enumerate(parts, start=1):
            if part not in trie.following:
                trie.following[part] = _Trie()
            trie = trie.following[part]
            if trie.joined is not None and depth > 1:
                count, found = depth, [trie.joined]
        return count, found, trie


class Concatenations:
    """The concatenations that have been met so far in one graph."""

    def __init__(self) -> None:
        self._tries: dict[int, tuple[_Trie, _Trie]] = {}  # by axis: from the front and the back

    def reuse_earlier(self, node: Node) -> Node:
        """Any other node is returned as it is."""
        if not isinstance(node, Concatenate):
            return node
        parts = node.args
        front, back = self._tries.setdefault(node.axis, (_Trie(), _Trie()))
        leading, head, front_end = front.longest(parts)
        trailing, tail, back_end = back.longest(reversed(parts))
        if leading == len(parts):
            return head[0]
        if leading >= trailing:
            node = node.with_args((*head, *parts[leading:]))
        else:
            node = node.with_args((*parts[:-trailing], *tail))
        front_end.joined = back_end.joined = node
        return node
