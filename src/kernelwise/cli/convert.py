"""`kernelwise convert`."""

import os
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from kernelwise.cli.array_files import read_array
from kernelwise.core.files import replacing
from kernelwise.core.layouts import Layout
from kernelwise.functions.layout import convert_layout


def convert(
    source: Annotated[Path, typer.Argument(help="The .npy file to read.")],
    destination: Annotated[Path, typer.Argument(help="The .npy file to write.")],
    from_layout: Annotated[str, typer.Option("--from", help="Its layout, such as NCHW.")],
    to_layout: Annotated[str, typer.Option("--to", help="The layout to write, such as NHWC.")],
) -> None:
    """Change the layout of an array in a file."""
    x, layout = read_array(source), Layout(from_layout)
    layout.require_rank("convert", x.shape)
    shape = tuple(x.shape[axis] for axis in layout.permutation_to(to_layout))
    with replacing(destination) as temporary:
        out = np.lib.format.open_memmap(temporary, "w+", x.dtype, shape)
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error, not a bus fault
            with temporary.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, temporary.stat().st_size)
        convert_layout(x, layout, to_layout, out=out)
        out.flush()
    print(f"{destination}: {x.dtype} {shape}, {Layout(to_layout)}")
