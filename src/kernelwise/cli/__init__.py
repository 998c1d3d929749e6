"""The `kernelwise` command."""

import sys

import typer

from kernelwise.cli import bench, cache, convert, info, models
from kernelwise.core.errors import Error

app = typer.Typer(
    help="Tensor operations on the fastest correct kernel for this machine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(info.info)
app.command()(bench.bench)
app.command()(convert.convert)
app.command()(models.run)
app.command()(models.tune)
app.command()(models.explain)
app.add_typer(cache.app, name="cache")


def main() -> None:
    """A mistake gets one line and a status of 1."""
    try:
        app(prog_name="kernelwise")
    except (Error, OSError, MemoryError, ImportError) as error:
        named = isinstance(error, OSError) and error.filename and error.strerror
        message = f"{error.filename}: {error.strerror}" if named else str(error)  # type: ignore[union-attr]
        sys.exit(f"kernelwise: {message or 'out of memory'}")
