"""Decodes the PTX that a GPU's driver would be given, and runs it through interpreter.c.

It refuses any instruction that it does not know, and any that would round unlike the CPU: one that
flushes subnormals or approximates, or that ptxas may fuse because it states no rounding.
"""

import ctypes
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

SOURCE = Path(__file__).with_name("interpreter.c")


def _listed(name):
    names = re.search(rf"enum {name} {{(.*?)}}", SOURCE.read_text(), re.DOTALL)[1].split(",")
    return {each.strip().strip("_").lower(): number for number, each in enumerate(names)}


OPS, MODES = _listed("Op"), _listed("Mode")
_TYPE = re.compile(r"([busf])(8|16|32|64)|pred")
_NEED_ROUNDING = {"add", "sub", "mul", "div", "fma", "sqrt", "rcp"}
_WITHOUT_EFFECT = {"rn", "lo", "uni", "sync", "bfly", "clamp", "nc"}


class Fault(RuntimeError):
    """An error that would stop a GPU, or behaviour that a GPU might get wrong."""


class _Launch(ctypes.Structure):
    _fields_ = (
        *(
            (n, ctypes.c_void_p)
            for n in ("code", "constants", "parameters", "allocations", "trace")
        ),
        *((n, ctypes.c_int64) for n in ("registers", "parameter_bytes", "shared_bytes")),
        *((n, ctypes.c_int64) for n in ("allocation_count", "threads", "find_races")),
        *((n, ctypes.c_int64) for n in ("trace_room", "traced", "executed")),
        ("fault", ctypes.c_char * 200),
    )


@cache
def _interpreter():
    library = Path(os.environ["KERNELWISE_CACHE_DIR"], f"interpreter-{os.getpid()}.so")
    flags = ["-O2", "-march=native", "-ffp-contract=off", "-shared", "-fPIC", "-Wall", "-Werror"]
    library.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", *flags, SOURCE, "-o", library, "-lm"], check=True)
    run = ctypes.CDLL(library).run_blocks
    run.argtypes = (ctypes.POINTER(_Launch), ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    return run


@cache
def _opcode(text):
    """Its op, mode, count, and the kind and bits of its type and of the type that it converts."""
    name, *suffixes = text.split(".")
    types = [
        (found[1] or "u", int(found[2] or 1)) for s in suffixes if (found := _TYPE.fullmatch(s))
    ]
    words = {s.lower() for s in suffixes if not _TYPE.fullmatch(s)}
    if types and types[0][0] == "f" and name in _NEED_ROUNDING and "rn" not in words:
        raise Fault(f"{text} does not say that it rounds to nearest")
    name += "".join(words & {"hi", "wide"})
    count = next((int(w[1]) for w in words & {"v2", "v4"}), "wrap" in words or name in ("ld", "st"))
    modes = words - _WITHOUT_EFFECT - {"hi", "wide", "v2", "v4", "wrap"}
    if (
        name not in OPS
        or len(modes) > 1
        or not modes <= MODES.keys()
        or (name == "shfl" and "bfly" not in words)
    ):
        raise Fault(f"the test device has no instruction {text}")
    types = [(ord("u" if kind == "b" else kind), bits) for kind, bits in types] or [(0, 0)]
    return name, MODES[modes.pop() if modes else "none"], count, (*types[0], *types[-1])


class Kernel:
    def __init__(self, ptx):
        self.text = ptx
        head, body = re.sub(r"//.*", "", ptx).split("{", 1)
        self.capability = divmod(int(re.search(r"\.target sm_(\d+)", head)[1]), 10)
        self.name = re.search(r"\.entry (\w+)", head)[1]
        ((parameter, size),) = re.findall(r"\.param \.align 8 \.b8 (\w+)\[(\d+)\]", head)
        self.parameter_bytes = int(size)
        # A larger block might not find its registers, unless the assembler was told of it.
        self.max_threads = int(re.search(r"\.maxntid (\d+)|$", head)[1] or 256)
        self._symbols, self.shared_bytes = {parameter: 0}, 0
        for name, size in re.findall(r"\.shared \.align 16 \.b8 (\w+)\[(\d+)\]", head + body):
            self._symbols[name] = self.shared_bytes = -(-self.shared_bytes // 16) * 16
            self.shared_bytes += int(size)
        self._numbers, self._constants = {"%tid.x": 0, "%ctaid.x": 1}, [0]
        self.statements, labels = [], {}
        for statement in re.split(r"[;\n]", body):
            # Braces around a line only scope a temporary register.
            statement = statement.strip("\t {")
            if statement.endswith(":"):
                labels[statement[:-1]] = len(self.statements)
            elif statement.strip("} ") and not statement.startswith("."):
                self.statements.append(statement)
        self._code = np.array([self._decoded(each, labels) for each in self.statements], np.int64)
        self._pool = np.array(self._constants, np.uint64)

    def _operand(self, text):
        if text not in self._numbers:
            if text in self._symbols or text[0] in "-0123456789":
                bits = text[:2] in ("0f", "0d", "0x")
                value = (
                    int(text[2:].rstrip("U"), 16) if bits else int(self._symbols.get(text, text))
                )
                self._numbers[text] = ~len(self._constants)
                self._constants.append(value % 2**64)
            elif re.fullmatch(r"%?[a-z_]+\d*|_", text):
                self._numbers[text] = len(self._numbers)
            else:
                raise Fault(f"the test device has no operand {text}")
        return self._numbers[text]

    def _decoded(self, statement, labels):
        unless, guard, opcode, rest = re.fullmatch(
            r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", statement
        ).groups()
        name, mode, count, types = _opcode(opcode)
        texts, offset = re.findall(r"[^\s,{}]+", rest), 0
        if name == "bra":
            texts, offset = [], labels[texts[0]]
        elif name in ("ld", "st"):
            base, _, distance = texts.pop(0 if name == "st" else -1).strip("[]").partition("+")
            texts, offset = [base, *texts], int(distance or 0)
        elif name == "mov" and len(texts) > 2:
            name, count = "unpack" if rest.startswith("{") else "pack", len(texts) - 1
            texts = [texts[-1], *texts[:-1]] if name == "unpack" else texts
        elif name == "shfl" and texts[3:] != ["31", "-1"]:
            raise Fault(f"the test device shuffles whole warps, unlike {statement}")
        operands = [*map(self._operand, texts), *[~0] * (5 - len(texts))]
        flags = (self._operand(guard) if guard else 0, unless == "!")
        return OPS[name], mode, *flags, count, offset, *types, *operands

    def run(self, parameters, blocks, order, allocations, find_races=True, trace=None):
        """Gives the number of instructions executed, and how much of `trace` was filled."""
        blocks, order = (
            np.ascontiguousarray(blocks, np.int64),
            np.ascontiguousarray(order, np.int32),
        )
        bounds, words = np.array(allocations, np.uint64), np.frombuffer(parameters, np.uint8)
        arrays = [array.ctypes.data for array in (self._code, self._pool, words, bounds)]
        sizes = (len(self._numbers), len(parameters), self.shared_bytes, len(bounds), len(order))
        launch = _Launch(*arrays, None, *sizes, find_races)
        if trace is not None:
            launch.trace, launch.trace_room = trace.ctypes.data, len(trace)
        if not _interpreter()(launch, blocks.ctypes.data, len(blocks), order.ctypes.data):
            raise Fault(launch.fault.decode())
        return launch.executed, launch.traced
