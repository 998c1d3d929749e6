"""`kernelwise convert`."""

import os
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from kernelwise.cli.array_files import read_array
from kernelwise.core.files import replacing
from kernelwise.core.layouts import Layout
from kernelwise.dispatch.explaining import explain
from kernelwise.functions.layout import convert_layout


def convert(
    source: Annotated[Path, typer.Argument(help="The .npy file to read.")],
    destination: Annotated[Path, typer.Argument(help="The .npy file to write.")],
    from_layout: Annotated[str, typer.Option("--from", help="Its layout, such as NCHW.")],
    to_layout: Annotated[str, typer.Option("--to", help="The layout to write, such as NHWC.")],
    channels: Annotated[
        int | None, typer.Option(help="How many are real, if --from is blocked.")
    ] = None,
) -> None:
    """Change the layout of an array in a file."""
    x, layout = read_array(source), Layout(from_layout)
    report = explain(convert_layout, x, layout, to_layout, channels=channels)
    shape = report.steps[0].problem.output.shape
    with replacing(destination) as temporary:
        out = np.lib.format.open_memmap(temporary, "w+", x.dtype, shape)
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error, not a bus fault
            with temporary.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, temporary.stat().st_size)
        convert_layout(x, layout, to_layout, out=out, channels=channels)
        out.flush()
    print(f"{destination}: {x.dtype} {shape}, {Layout(to_layout)}")
