"""The `kernelwise` command."""

import signal
import sys
from typing import Annotated

import typer

from kernelwise import __version__
from kernelwise.cli import bench, cache, convert, info, models
from kernelwise.cli.compile import compile_model
from kernelwise.cli.output import printable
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
app.command("compile")(compile_model)
app.command()(models.tune)
app.command()(models.explain)
app.add_typer(cache.app, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kernelwise {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


# Typer does not export the base of its usage errors.
_UsageError: type[Exception] = typer.BadParameter.__mro__[1]


def _line(message: str) -> str:
    first, *others = (line.strip() for line in message.splitlines() or ["out of memory"])
    return f"kernelwise: {printable(' '.join([first, '; '.join(others)]).strip())}"


def main() -> None:
    """Run the command. An error prints one line, and exits with 2 for bad usage or else with 1."""
    # SIGTERM raises SystemExit, so that a half-written output is removed as the stack unwinds.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        sys.exit(app(prog_name="kernelwise", standalone_mode=False))
    except _UsageError as error:
        if message := error.format_message():  # type: ignore[attr-defined]  # else help is printed
            print(_line(message), file=sys.stderr)
        sys.exit(2)
    except (Error, OSError, MemoryError, ImportError) as error:
        named = isinstance(error, OSError) and error.filename and error.strerror
        sys.exit(_line(f"{error.filename}: {error.strerror}" if named else str(error)))  # type: ignore[union-attr]
    finally:
        signal.signal(signal.SIGTERM, before)
