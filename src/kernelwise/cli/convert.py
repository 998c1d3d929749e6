"""`kernelwise convert`. It works a tile at a time, so a file may be larger than memory."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from pathlib import Path
from typing import IO, Annotated, NamedTuple

import numpy as np
import typer

from kernelwise.cli import array_files
from kernelwise.cli.array_files import ArrayFile
from kernelwise.cli.output import doing, printable
from kernelwise.cli.stored_arrays import StoredArray, Tile
from kernelwise.core import settings
from kernelwise.core.arrays.layouts import Layout
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.errors import ArgumentError, Error
from kernelwise.dispatch.explain import explain
from kernelwise.functions.layout import convert_layout

TILE_BYTES = 32 << 20


class _Conversion(NamedTuple):
    """The options of `convert_layout`."""

    source: Layout
    target: Layout
    channels: int | None

    def result_shape(self, stored: StoredArray) -> Shape:
        shape = stored.shape[::-1] if stored.fortran else stored.shape
        try:
            element = bytes(stored.dtype.itemsize)
            placeholder = np.ndarray(shape, stored.dtype, element, 0, [0] * len(shape))
            report = explain(convert_layout, placeholder, **self._asdict())
        except (Error, ValueError) as error:
            raise ArgumentError(f"{stored.name}: {error}") from None
        return report.steps[0].problem.output.shape

    def tiles(self, stored: StoredArray, shape: Shape) -> Iterator[tuple[Tile, Tile]]:
        """Yield each tile twice: as it lies in the source's file, and in the result's."""
        read, written = _letters(self.source), _letters(self.target)
        read = read[::-1] if stored.fortran else read
        extents = dict(zip(read, stored.shape, strict=True))
        # Blocking and padding regroup the channels, so a tile must then hold all of them.
        tied = self.source.block or self.target.block or self.channels is not None
        whole = "Cc" if tied else ""
        depth = max(
            prod(n for letter, n in zip(letters, sizes, strict=True) if letter in whole)
            for letters, sizes in ((read, stored.shape), (written, shape))
        )
        tile = _tile_extents(
            {letter: n for letter, n in extents.items() if letter not in whole},
            (read, written),
            TILE_BYTES // max(1, depth * stored.dtype.itemsize),
        )
        for corner in product(*(range(0, extents[letter], n) for letter, n in tile.items())):
            spans = {
                letter: range(start, min(start + n, extents[letter]))
                for (letter, n), start in zip(tile.items(), corner, strict=True)
            }
            yield _ranges(spans, read, stored.shape), _ranges(spans, written, shape)

    def write(self, stored: StoredArray, file: IO[bytes]) -> str:
        """Convert the array into `file`, and return a description of the result."""
        result = StoredArray.create(file, stored.dtype, self.result_shape(stored))
        for source, target in self.tiles(stored, result.shape) if result.nbytes else ():
            x, out = stored.read(source), np.empty([*map(len, target)], stored.dtype)
            convert_layout(x.T if stored.fortran else x, out=out, **self._asdict())
            result.write(target, out)
        return f"{stored.dtype} {result.shape}, {self.target}"


def _letters(layout: Layout) -> str:
    return layout.axes + "c" * (layout.block is not None)


def _ranges(spans: dict[str, range], letters: str, shape: Shape) -> Tile:
    return tuple(spans.get(letter, range(n)) for letter, n in zip(letters, shape, strict=True))


def _tile_extents(extents: dict[str, int], orders: Sequence[str], elements: int) -> dict[str, int]:
    """Double each file's innermost incomplete axis in turn, so both get long contiguous runs."""
    tile = dict.fromkeys(extents, 1)
    while tile != extents:
        for order in orders:
            unfinished = [letter for letter in order if tile.get(letter) != extents.get(letter)]
            for letter in unfinished[-1:]:
                larger = tile | {letter: min(2 * tile[letter], extents[letter])}
                if prod(larger.values()) > elements:
                    return tile
                tile = larger
    return tile


def _to_archive(
    source: ArrayFile, keys: Sequence[str], conversion: _Conversion, file: IO[bytes], scratch: Path
) -> Iterator[str]:
    """Write an .npz file. The source's other members and its compression are kept."""
    members = source.archive.infolist() if source.archive else [zipfile.ZipInfo("arr_0.npy")]
    chosen = {f"{key}.npy" if source.archive else "arr_0.npy": key for key in keys}
    with zipfile.ZipFile(file, "w") as archive:
        for member in members:
            entry = zipfile.ZipInfo(member.filename, member.date_time)
            entry.compress_type = member.compress_type
            key = chosen.get(member.filename)
            with (
                source.open_member(member)
                if key is None
                else tempfile.TemporaryFile(dir=scratch) as content
            ):
                if key is not None:
                    with source.array(key, scratch) as stored:
                        yield f"{printable(key or 'arr_0')} is {conversion.write(stored, content)}"
                    content.seek(0)
                with archive.open(entry, "w", force_zip64=True) as packed:
                    shutil.copyfileobj(content, packed)


def convert(
    source: Annotated[Path, typer.Argument(help="The .npy or .npz file to read.")],
    destination: Annotated[Path, typer.Argument(help="The .npy or .npz file to write.")],
    from_layout: Annotated[str, typer.Option("--from", help="Its layout, such as NCHW.")],
    to_layout: Annotated[str, typer.Option("--to", help="The layout to write, such as NHWC.")],
    channels: Annotated[
        int | None, typer.Option(help="How many are real, if --from is blocked.")
    ] = None,
    arrays: Annotated[
        list[str] | None,
        typer.Option("--array", metavar="NAME", help="One to convert in an .npz; by default all."),
    ] = None,
) -> None:
    """Change the layout of an array in a file."""
    conversion = _Conversion(Layout(from_layout.strip()), Layout(to_layout.strip()), channels)
    archived = destination.suffix.lower() == ".npz"
    with array_files.reading(source) as given, settings.config(frozen=True), doing("Converting"):
        for key in arrays or ():
            given.require(key)
        keys = list(dict.fromkeys(arrays or given.keys))
        if keys[1:] and not archived:
            raise ArgumentError(
                f"{destination} can hold only one of {keys}: choose with --array, or write an .npz"
            )
        for key in keys:
            with given.array(key) as stored:
                conversion.result_shape(stored)
        with array_files.writing(destination) as file:
            scratch = Path(file.name).parent  # the system's temporary folder may be in memory
            if archived:
                results = list(_to_archive(given, keys, conversion, file, scratch))
            else:
                with given.array(keys[0], scratch) as stored:
                    results = [conversion.write(stored, file)]
    for result in results:
        print(f"{destination}: {result}")
