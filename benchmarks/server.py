"""MiniLM behind gunicorn on the loopback interface, under requests of varying length."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from fetch_models import fetch
from harness import OURS, PAUSE, duration
from model_inputs import sentences
from start import environment

from kernelwise.core import settings

THEIRS = "ONNX Runtime"
FIRST_REQUESTS = 40  # they are start-up, and their answers are compared
REQUESTS_IN_A_TURN = 100  # for each core


class Setup(NamedTuple):
    workers: int
    threads: int  # of each worker
    session_threads: int  # of each session
    preload: bool = False


def setups(cores: int) -> dict[str, Setup]:
    """The first meets an empty cache, and fills it for the others."""
    workers = max(2, cores)
    return {
        "1 worker of 8 threads, empty cache": Setup(1, 8, cores),
        "1 worker of 8 threads": Setup(1, 8, cores),
        f"{workers} workers": Setup(workers, 1, cores),
        f"{workers} workers, preloaded": Setup(workers, 1, cores, preload=True),
        f"{workers} workers, each session on 1 thread": Setup(workers, 1, 1),
        f"{workers} workers of 4 threads": Setup(workers, 4, cores),
        f"{workers} workers of 4 threads, preloaded": Setup(workers, 4, cores, preload=True),
    }


@contextmanager
def server(contender: str, setup: Setup, cache: str) -> Iterator[tuple[str, int]]:
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        command = [sys.executable, "-m", "gunicorn", "server_app", "--no-control-socket"]
        command += [f"--bind=fd://{listener.fileno()}", "--log-level=warning"]
        command += [f"--workers={setup.workers}", f"--threads={setup.threads}"]
        variables = {"CONTENDER": contender, "SESSION_THREADS": str(setup.session_threads)}
        process = subprocess.Popen(
            command + ["--preload"] * setup.preload,
            cwd=Path(__file__).parent,
            env=environment(cache) | variables | {"MODEL": str(fetch("minilm"))},
            pass_fds=[listener.fileno()],
        )
        address = listener.getsockname()
    try:
        yield address
    finally:
        process.terminate()
        process.wait()


def ask(address: tuple[str, int], body: bytes) -> tuple[float, bytes]:
    """A bare socket, because the load shares the server's cores."""
    start = time.perf_counter()
    with socket.create_connection(address, timeout=120) as connection:
        connection.sendall(b"POST / HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        reply = b"".join(iter(lambda: connection.recv(1 << 16), b""))
    head, _, answer = reply.partition(b"\r\n\r\n")
    assert head.split()[1:2] == [b"200"], head
    return time.perf_counter() - start, answer


def load(
    address: tuple[str, int], bodies: Sequence[bytes], callers: int
) -> tuple[float, Sequence[float], bytes]:
    """The whole time, each request's, and the answers. A caller waits for each of its answers."""
    start = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        seconds, answers = zip(*pool.map(lambda body: ask(address, body), bodies), strict=True)
    return time.perf_counter() - start, seconds, b"".join(answers)


def requests(draw: np.random.Generator, count: int) -> list[bytes]:
    return [json.dumps(sentences(draw)["input_ids"].tolist()).encode() for _ in range(count)]


def compare(ours: bytes, theirs: bytes) -> None:
    found, expected = np.frombuffer(ours, np.float32), np.frombuffer(theirs, np.float32)
    assert expected.std() > 0.01
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def row(title: str, setup: Setup, cache: str, rounds: int) -> tuple[float, float]:
    draw, callers = np.random.default_rng(0), setup.workers * setup.threads

    totals, latencies = {OURS: 0.0, THEIRS: 0.0}, {OURS: [], THEIRS: []}
    with ExitStack() as stack:
        addresses, first, bodies = {}, {}, requests(draw, FIRST_REQUESTS)
        for name in totals:
            addresses[name] = stack.enter_context(server(name, setup, cache))
            first[name] = load(addresses[name], bodies, callers)
        compare(*(answers for _, _, answers in first.values()))
        for _ in range(rounds):
            bodies = requests(draw, REQUESTS_IN_A_TURN * min(settings.current().threads, 8))
            for name, address in addresses.items():
                time.sleep(PAUSE)
                total, seconds, _ = load(address, bodies, callers)
                totals[name] += total
                latencies[name] += seconds

    rates = [len(latencies[name]) / total for name, total in totals.items()]
    tails = [np.percentile(each, 99) for each in latencies.values()]
    cells = [
        title,
        ", ".join(f"{rate:.0f}" for rate in rates),
        f"{rates[0] / rates[1]:.2f}×",
        ", ".join(map(duration, tails)),
        ", ".join(duration(max(each)) for each in latencies.values()),
        ", ".join(duration(total) for total, _, _ in first.values()),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return rates[0] / rates[1], tails[0] / tails[1]


def main(only: str, rounds: int) -> None:
    headers = [f"Requests a second: ours, {THEIRS}'s", "Throughput", "p99: the same"]
    headers += ["Slowest request", f"Launch and the first {FIRST_REQUESTS} requests"]
    print(f"\n| gunicorn | {' | '.join(headers)} |\n|---{'|--:' * len(headers)}|")
    with tempfile.TemporaryDirectory() as cache:
        chosen = (each for each in setups(settings.current().threads).items() if only in each[0])
        speeds, tails = zip(*(row(*each, cache, rounds) for each in chosen), strict=True)
    print(f"\nAt worst, {min(speeds):.2f}× its throughput and {max(tails):.2f}× its p99.")
