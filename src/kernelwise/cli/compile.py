"""`kernelwise compile` stores a model's programs ahead of time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from kernelwise import _kwnative
from kernelwise.cli.model_inputs import InputOptions, ShapeOptions, feeds_for
from kernelwise.cli.models import TUNING_SECONDS, ModelFile, load_model
from kernelwise.cli.output import doing, printable
from kernelwise.core import settings
from kernelwise.core.errors import ArgumentError, ModelError
from kernelwise.core.system.cache_folder import cache_root, is_trusted
from kernelwise.dispatch import explain
from kernelwise.onnx import load_onnx
from kernelwise.runtime import cache_writer, counters, program_cache

Feed = dict[str, np.ndarray]


def _require_usable_cache() -> None:
    if not program_cache.max_bytes():
        raise ArgumentError("KERNELWISE_PROGRAM_CACHE_MB is 0, so no program can be stored")
    if not is_trusted(program_cache.FOLDER):
        raise ArgumentError(
            f"other users can write to {cache_root()}, so it is not trusted with code"
        )


def _is_stored(path: Path, feeds: Sequence[Feed]) -> bool:
    """Whether a new load of the model runs every feed without planning."""
    cache_writer.flush()
    model, before = load_onnx(path), counters.programs["chosen"]
    for feed in feeds:
        model.run(None, feed)
    return counters.programs["chosen"] == before


def compile_model(
    path: ModelFile,
    files: InputOptions = None,
    shapes: ShapeOptions = None,
    tune: Annotated[bool, typer.Option("--tune", help="Tune for each shape first.")] = False,
    budget: Annotated[
        float | None, typer.Option(help="The most seconds to tune each shape for; 30 by default.")
    ] = None,
) -> None:
    """Fill the cache for an ONNX model, so that its first run anywhere with this cache is quick.

    Repeat --shape for each shape that is to have a program of its own.
    """
    if budget is not None and not tune:
        raise ArgumentError("--budget is the time for --tune, which is not given")
    _require_usable_cache()
    model = load_model(path)
    feeds = feeds_for(model, files, shapes)
    try:
        with settings.config(budget=TUNING_SECONDS if budget is None else budget):
            for feed in feeds if tune else ():
                explain.tune(model, *feed.values())
        with doing("Planning and compiling"), settings.config(frozen=False):
            model = load_onnx(path)  # whose first programs are general, whatever has been tuned
            for feed in feeds:
                model.run(None, feed)
            for feed in feeds:
                model.keep_exact(model.to_plain_arrays(tuple(feed.values()), ()) or (), ())
        for frozen in (False, True):
            with doing("Planning and compiling"), settings.config(frozen=frozen):
                for feed in feeds:
                    _kwnative.invalidate()  # or a general program would take the call
                    model.run(None, feed)
    except ModelError as error:
        if shapes or files:
            raise
        raise ArgumentError(
            f"the model does not take a made-up shape; give --shape: {error}"
        ) from None
    if not _is_stored(path, feeds):
        raise ArgumentError(
            f"the programs could not be stored in {cache_root()}: it is read-only or full, they "
            "are beyond KERNELWISE_PROGRAM_CACHE_MB, or a plug-in has registered kernels"
        )
    threads = settings.current().threads
    for feed in feeds:
        inputs = ", ".join(f"{name}={list(array.shape)}" for name, array in feed.items())
        print(printable(f"stored {model.__name__} for {inputs} on {threads} threads"))
