"""An ONNX op is declared by a function that reads a node's attributes and returns a converter.

The converter takes the values of the node's inputs, with None for one that is left out, and builds
its output or a list of them. It runs again for each new program, and extents may be symbolic.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from kernelwise.graph.ir.builder import Value

Converter: TypeAlias = Callable[..., Value | list[Value]]


@dataclass
class NodeInfo:
    """One node of a model. An attribute that is given but never asked for is refused."""

    label: str  # names the node in errors
    version: int  # the opset in which the op last changed
    attributes: Mapping[str, Any]  # with the defaults
    constants: Sequence[np.ndarray | None]  # the inputs that are known at load
    dtypes: Sequence[np.dtype | None]  # of the inputs, as the model declares them
    used: Sequence[bool]  # for each output, whether anything reads it
    asked: set[str] = field(default_factory=set)
    refusals: list[str] = field(default_factory=list)
    output_dtypes: dict[int, np.dtype] = field(default_factory=dict)  # that no input decides

    def get(self, name: str, otherwise: Any = None) -> Any:
        self.asked.add(name)
        value = self.attributes.get(name)
        return otherwise if value is None else value

    def refuse(self, what: str) -> None:
        self.refusals.append(f"{what} is not supported")

    def choice(self, name: str, *allowed: Any) -> Any:
        """The first that is allowed also serves for versions of the op without the attribute."""
        value = self.get(name, allowed[0])
        if value in allowed:
            return value
        self.refuse(f"{name}={value!r}")
        return allowed[0]

    def flag(self, name: str) -> bool:
        """Runtimes disagree on what any other number means."""
        return bool(self.choice(name, 0, 1))

    def at_least(self, name: str, least: int) -> Any:
        """A number or a list of them; None if it is not given."""
        value = self.get(name)
        if value is not None and (np.array(value) < least).any():
            self.refuse(f"{name}={value}")
        return value

    def ignore(self, *names: str) -> None:
        """Accept attributes that matter only to training, or to refused element types."""
        self.asked.update(names)

    def constant(self, index: int) -> np.ndarray | None:
        return self.constants[index] if index < len(self.constants) else None


class SizedByData(NamedTuple):
    """In place of a converter, for an op whose result's size depends on its inputs' values.

    `measure` takes the inputs. It gives a count, as an int64 with no axes, and then `carried` more
    values. `finish` takes the count as a size, and those values, and gives the outputs.
    """

    measure: Callable[..., list[Value]]
    finish: Converter
    carried: int


class Random(NamedTuple):
    """In place of a converter, for an op that draws afresh in each run.

    `convert` takes a key, as a uint64 with no axes, and then the inputs. A `seed` fixes the
    sequence of keys.
    """

    convert: Converter
    seed: float | None


class InNumPy(NamedTuple):
    """In place of a converter, for an op that a function in `python_steps` computes in each run.

    `function` is its module and name, as in `sequences.at`. It gets the inputs and then the
    options, which must be plain data.
    """

    function: str
    options: Mapping[str, Any]


Reader: TypeAlias = Callable[[NodeInfo], Converter | SizedByData | Random | InNumPy]
Declared = TypeVar("Declared", bound=Reader)


class Operator(NamedTuple):
    read: Reader
    static_inputs: tuple[int, ...] = ()  # the inputs whose values must be known to build the graph
    unread_inputs: tuple[int, ...] = ()  # those of which it needs only the shape or the dtype
    old_attributes: tuple[str, ...] = ()  # the inputs after the first, as old opsets' attributes
    moves_data: bool = False  # it only moves or casts elements, so narrow floats stay narrow
    takes_codes: bool = False  # its inputs and outputs may have the types of `CODE_BITS`
    defers: bool = False  # even on constants its result may be a node, and so is never static
    folds_sizes: bool = False  # on sizes it gives formulas, and no input is larger than its output
    signature: Mapping[str, Any] | None = None  # if ONNX has no schema for it; see `signatures`


OPERATORS: dict[str, Operator] = {}


def operator(name: str, **facts: Any) -> Callable[[Declared], Declared]:
    """Declare an op, as `domain.Name` outside ONNX's domain, with `Operator`'s fields."""

    def declare(read: Declared) -> Declared:
        OPERATORS[name] = Operator(read, **facts)
        return read

    return declare


def register(name: str, convert: Converter, **facts: Any) -> None:
    """Declare an op that has no attributes of its own."""
    operator(name, **facts)(lambda node: convert)
