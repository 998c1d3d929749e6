"""The cache of programs under killed writers, racing processes and random damage."""

import os
import signal
import time
from collections import Counter
from contextlib import ExitStack
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np
from onnx_graphs import one_node
from program_stores import counts, replace, restart, stored_files
from stress.concurrency import exit_code, forked
from stress.drawing import Draw

import kernelwise as kw
from kernelwise.runtime import cache_writer, program_cache

_MODELS = 12
_X = Draw(0).whole((3, 256))


def _weight(number):
    return (np.arange(1 << 16).reshape(256, 256) * (number + 1) % 13 + number).astype("f4")


@cache
def _model(number):
    return one_node("MatMul", ["rows" if number % 2 else 3, 256], _weight(number))


def _start(number, source=None):
    """Start anew, and check a model, a jit function and an op. Their sums are exact."""
    restart()
    weight, model = _weight(number), kw.load_onnx(source or _model(number).SerializeToString())
    assert np.array_equal(model(_X), np.einsum("ij,jk", _X, weight))
    assert np.array_equal(kw.jit(lambda x: x + weight)(_X[:1]), _X[:1] + weight)
    assert np.array_equal(kw.negative(_X), -_X)
    cache_writer.flush()
    return model


def _set_up(mebibytes):
    """Everything is imported and compiled here, so that children spend their time on the cache."""
    os.environ["KERNELWISE_PROGRAM_CACHE_MB"] = str(mebibytes)
    for number in (0, 1, 0, 1):
        _start(number)


def _require_whole_entries():
    for entry in cache_writer.listing(program_cache.folder())[0]:
        if not entry.name.endswith(".tmp"):
            stored = program_cache.read(entry.name)
            assert stored and stored.are_intact_on_disk(), f"{entry.name} is incomplete"


def _require_healing(number):
    _start(number), _start(number)
    assert counts() == (3, 0), "the cache did not heal"


def kills(scale):
    """Each writer has new weights. It is killed once it is seen to write, or a little later."""
    _set_up(4096)
    draw, times, in_mid_file = Draw(0), round(200 * scale), 0
    folder = Path(program_cache.folder())

    def write_for_ever(first):
        for number in count(first):
            _start(number)

    for first in range(2, 2 + times):
        with forked(partial(write_for_ever, first)) as child:
            deadline = time.monotonic() + 1
            while not any(folder.glob("*/.*.tmp")) and time.monotonic() < deadline:
                pass
            time.sleep(draw.one(0, draw.uniform(0, 0.005)))
            os.kill(child, signal.SIGKILL)
            assert exit_code(child) == -signal.SIGKILL
        in_mid_file += any(folder.glob("*/.*.tmp"))
        _require_whole_entries()
        _require_healing(first)
        cache_writer.discard()
    print(
        f"{times} writers of programs were killed, {in_mid_file} in mid-file; no entry was partial"
    )


def races(scale):
    """The cap holds a third of the weights, so each process evicts what the others have mapped."""
    _set_up(2)
    workers, starts = 4, round(400 * scale)

    def work(seed):
        draw, kept = Draw(seed), {}
        for _ in range(starts):
            kept[number] = _start(number := draw.randrange(_MODELS))
            number = draw.choice([*kept])
            x = _X[: draw.randint(1, 3)] if number % 2 else _X
            assert np.array_equal(kept[number](x), np.einsum("ij,jk", x, _weight(number)))
        cache_writer.flush()

    with ExitStack() as stack:
        children = [stack.enter_context(forked(partial(work, n), 300)) for n in range(workers)]
        assert [*map(exit_code, children)] == [0] * workers
    # An array that a race has left with no entry goes once it is too old to be a writer's.
    for file in stored_files("arrays"):
        os.utime(file, (0, 0))
    cache_writer.trim(program_cache.folder(), 2 << 20)
    assert sum(file.stat().st_size for file in stored_files("*")) <= 2 << 20
    _require_healing(0)
    print(
        f"{workers} processes made {workers * starts} starts under a cap of 2 MiB, and were right"
    )


def damage(scale):
    _set_up(4096)
    draw, times, seen = Draw(0), round(1000 * scale), Counter()
    path = Path(program_cache.folder()).with_name("model.onnx")

    def damaged(content, other):
        at, length = draw.randrange(len(content) + 1), draw.one(1, 8, 4096)
        return draw.one(
            content[:at],
            content[:at] + draw.randbytes(length) + content[at + length :],
            content[:at] + bytes(length) + content[at + length :],
            content + draw.randbytes(length),
            other,
        )

    for _ in range(times):
        files, number = stored_files("*"), draw.randrange(3)
        for file in draw.sample(files, draw.randint(1, 4)):
            other = draw.choice([each for each in files if each.exists()]).read_bytes()
            replace(file, damaged(file.read_bytes(), other))
            if draw.chance(0.2):
                draw.one(file.unlink, partial(file.chmod, 0o666))()
        path.write_bytes(_model(number).SerializeToString())
        _start(number, draw.one(path, None))
        seen.update(dict(zip(("loaded", "chosen"), counts(), strict=True)))
        _require_healing(number)
    assert seen["loaded"] and seen["chosen"]
    print(f"{times} starts on a damaged cache were right, and healed it; programs: {dict(seen)}")
