"""Reads a model's large weights straight into arrays, and leaves the rest for protobuf to parse.

Protobuf would copy them twice more: into its message, and out again. This walks the wire format
only as far as the `raw_data` of the graph's initializers.
"""

from collections.abc import Callable, Iterator
from io import SEEK_END, BufferedIOBase
from itertools import count

import numpy as np
from xxhash import xxh3_128

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # fields of ModelProto, GraphProto and TensorProto
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # wire types
_LARGE_BYTES = 16 << 10


class Unreadable(Exception):
    """The bytes are damaged or unusual, so protobuf must judge them."""


def _read_varint(file: BufferedIOBase) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise Unreadable


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _occurrences(
    file: BufferedIOBase, start: int, end: int, field: int
) -> Iterator[tuple[int, int, int]]:
    """For each time that a message has the field: where its length, its payload and its end are."""
    while start < end:
        file.seek(start)
        number, kind = divmod(_read_varint(file), 8)
        after_tag = file.tell()
        if kind in (_VARINT, _DELIMITED):
            length = _read_varint(file) * (kind == _DELIMITED)
        elif (length := _FIXED_BYTES.get(kind, -1)) < 0:
            raise Unreadable
        payload = file.tell()
        if (start := payload + length) > end:
            raise Unreadable
        if (number, kind) == (field, _DELIMITED):
            yield after_tag, payload, start


def detach(file: BufferedIOBase) -> tuple[bytes, str, dict[int, np.ndarray]]:
    """The model with its large `raw_data` emptied, the file's digest, and that data by index.

    The digest is of the very bytes that are returned, even if the file changes meanwhile.
    """
    detached: dict[int, np.ndarray] = {}
    indices, digest = count(), xxh3_128()

    def read(start: int, end: int) -> bytes:
        file.seek(start)
        if len(content := file.read(end - start)) < end - start:
            raise Unreadable
        digest.update(content)
        return content

    def rewritten(start: int, end: int, field: int, change: Callable[[int, int], bytes]) -> bytes:
        """The message, with `change(start, end)` in place of each payload of the field."""
        parts = []
        for length, payload, after in _occurrences(file, start, end, field):
            parts.append(read(start, length))
            if read(length, payload) != _varint(after - payload):
                raise Unreadable
            parts += [_varint(len(changed := change(payload, after))), changed]
            start = after
        return b"".join([*parts, read(start, end)])

    def tensor(start: int, end: int) -> bytes:
        index = next(indices)

        def raw_data(start: int, end: int) -> bytes:
            detached[index] = data = np.empty(end - start, np.uint8)
            file.seek(start)
            if file.readinto(data.data) < end - start:
                raise Unreadable
            digest.update(data.data)
            return b""

        is_large = end - start >= _LARGE_BYTES
        return rewritten(start, end, _RAW_DATA, raw_data) if is_large else read(start, end)

    def graph(start: int, end: int) -> bytes:
        return rewritten(start, end, _INITIALIZER, tensor)

    content = rewritten(0, file.seek(0, SEEK_END), _GRAPH, graph)
    return content, digest.hexdigest(), detached
