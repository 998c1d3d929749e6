"""A model's inputs from the command line: read from files, or made up in a shape."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from kernelwise.cli import array_files
from kernelwise.core.arrays import dtypes
from kernelwise.core.arrays.shapes import Shape
from kernelwise.core.errors import ArgumentError

if TYPE_CHECKING:
    from kernelwise.frontends.onnx.model import Model
    from kernelwise.frontends.onnx.ports import Port

_USUAL_EXTENT = 64

InputOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="NAME=FILE",
        help="An input, from a .npy or .npz file. NAME= may be left out if the model has only "
        "one, or for an .npz file whose arrays are named as the inputs are.",
    ),
]
ShapeOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=SHAPE",
        help="An input of random values, in a shape such as 1,3,224,224.",
    ),
]


def _split_option(option: str, text: str, names: Sequence[str]) -> tuple[str, str]:
    """A name may itself hold an equals sign, and so may a path."""
    for name in sorted(names, key=len, reverse=True):
        if found := re.match(rf"\s*{re.escape(name)}\s*=\s*", text):
            return name, text[found.end() :]
    if len(names) == 1 and ("=" not in text or Path(text).exists()):
        return names[0], text
    given = f"no input {text.partition('=')[0]!r}" if "=" in text else f"{len(names)} inputs"
    raise ArgumentError(
        f"{option} {text!r}: the model has {given}; write NAME=..., with one of {list(names)}"
    )


def _inputs_given_by(option: str, text: str, names: Sequence[str]) -> list[tuple[str, str]]:
    """An archive that is given with no name supplies the inputs that it has arrays for."""
    if option == "--input" and names[1:] and os.path.isfile(text):
        with array_files.reading(Path(text)) as source:
            if source.archive:
                if unknown := [key for key in source.keys if key not in names]:
                    raise ArgumentError(
                        f"{text} holds {unknown[0]!r}, but the model's inputs are {list(names)}; "
                        "write NAME=FILE for each that it is to supply"
                    )
                return [(key, text) for key in source.keys]
    return [_split_option(option, text, names)]


def _shape(text: str) -> Shape:
    inner = text.strip()
    inner = inner[1:-1] if inner[:1] + inner[-1:] in ("[]", "()") else inner
    parts = re.split(r"\s*[,xX×]\s*|\s+", inner.strip().removesuffix(","))
    if parts == [""] and text.strip():
        return ()
    if not all(re.fullmatch(r"[0-9]{1,18}", part) for part in parts):
        raise ArgumentError(f"--shape {text!r}: a shape is whole numbers, such as 1,3,224,224")
    return tuple(map(int, parts))


def _random_input(port: Port, shape: Shape) -> np.ndarray:
    """Integers are 0 or 1, since they may be indices."""
    port.require_shape(shape)
    draw = np.random.default_rng(0)
    floats = dtypes.is_float(port.dtype)
    drawn = draw.standard_normal(shape, np.float32) if floats else draw.integers(0, 2, shape, "u1")
    return np.asarray(drawn, port.dtype)


def _read(port: Port, text: str) -> np.ndarray:
    if not text:
        raise ArgumentError(f"--input names no file for {port.name!r}")
    with array_files.reading(Path(text).expanduser()) as source:
        key = source.keys[0] if len(source.keys) == 1 else port.name
        if source.archive:
            source.require(key)
        array = source.load(key)
    port.require_dtype(dtypes.native(array.dtype))
    port.require_shape(array.shape)
    return np.asarray(array, port.dtype, order="C")


def feed_for(
    model: Model, files: Sequence[str] | None, shapes: Sequence[str] | None, random_if_fixed: bool
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The inputs by name, and the names of those that are made up.

    With `random_if_fixed`, an input whose shape the model fixes needs no option.
    """
    ports, given = model.get_inputs(), {}
    for option, texts in (("--input", files), ("--shape", shapes)):
        for text in texts or ():
            for name, value in _inputs_given_by(option, text, [port.name for port in ports]):
                if name in given:
                    raise ArgumentError(f"input {name!r} is given twice")
                given[name] = option, value

    feed, made_up = {}, []
    for port in ports:
        option, value = given.get(port.name, ("", ""))
        if option == "--input":
            feed[port.name] = _read(port, value)
            continue
        if port.name in model.loaded.size_inputs:
            raise ArgumentError(f"the values of input {port.name!r} decide a shape: give --input")
        shape = _shape(value) if option else port.fixed_shape if random_if_fixed else None
        if shape is None:
            raise ArgumentError(
                f"input {port.name!r} ({port.dtype}{port.shape}) needs --input or --shape"
            )
        feed[port.name] = _random_input(port, shape)
        made_up.append(port.name)
    return feed, made_up


def feeds_for(
    model: Model, files: Sequence[str] | None, shapes: Sequence[str] | None
) -> list[dict[str, np.ndarray]]:
    """A feed for each set of shapes. An input that is named again begins the next set."""
    ports, sets = model.get_inputs(), [dict[str, str]()]
    for text in shapes or ():
        name = _split_option("--shape", text, [port.name for port in ports])[0]
        if name in sets[-1]:
            sets.append({})
        sets[-1][name] = text
    if not shapes and not files:
        sets = [{port.name: _usual_shape(port, batch) for port in ports} for batch in (1, 2)]
    distinct = dict.fromkeys(tuple(each.values()) for each in sets)
    return [feed_for(model, files, each, random_if_fixed=True)[0] for each in distinct]


def _usual_shape(port: Port, batch: int) -> str:
    """A batch of one has a program apart from larger ones. Other axes get a size that most take."""
    if port.extents is None:
        raise ArgumentError(f"input {port.name!r} declares no shape, so it needs --shape")
    usual = (batch, *[_USUAL_EXTENT] * len(port.shape))
    shape = [n if isinstance(n, int) else free for n, free in zip(port.shape, usual, strict=False)]
    return f"{port.name}={shape}"
