"""The interpreter's names, attributes, items and calls. This is where it meets the outside."""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import chain, pairwise, product
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, cast

import numpy as np

from kernelwise.frontends.numpy.python import names, purity
from kernelwise.frontends.numpy.python.outside import Outside, Reader, Unsupported, is_constant
from kernelwise.frontends.numpy.syntax.source import definition_of
from kernelwise.runtime.reads import ATTRIBUTE, LENGTH, MISSING

_DEEPEST = 30  # calls; Python's own stack holds many frames for each
_PLAIN_LOOKUPS: list[Any] = [
    x.__getattribute__ for x in (object, ModuleType, SimpleNamespace, dict, list, tuple)
]
_PLAIN_LOOKUPS.append(type.__getattribute__)
_CONTAINERS = (list, dict, set)
# These only move items, and so take any. Each has the positions of its iterables.
_MOVERS: dict[Any, slice] = dict.fromkeys((zip, product, chain), slice(None))
_MOVERS |= dict.fromkeys((tuple, list, enumerate, iter, pairwise, next), slice(1))
_MOVERS |= {map: slice(1, None), reduce: slice(1, 2), slice: slice(0)}
# These look only at their first argument's type.
_TYPE_TESTS: tuple[Any, ...] = (
    isinstance,
    type,
    callable,
    np.isscalar,
    np.iscomplexobj,
    np.isrealobj,
)


class Frame:
    """One call's variables. A name that is not its own is looked for by `outer`."""

    def __init__(self, own: Collection[str], outer: Callable[[str], Any], file: str) -> None:
        self.own, self.outer, self.file = own, outer, file
        self.variables: dict[str, Any] = {}
        self.is_ours = False  # whether it runs our own definition of one of NumPy's functions
        self.caller: Any = None
        self.returned: Any = None
        self.loops: list[tuple[Any, Any]] = []  # where a break goes, and where a continue does
        self.live: Collection[str] | None = None  # the variables that a later statement may read
        self.statement: ast.stmt | None = None
        self.at_jumps: frozenset[str] = frozenset()  # as `live`, after a break or a continue
        self.captured: frozenset[str] = frozenset()

    def get(self, name: str) -> Any:
        return self.variables.get(name, MISSING) if name in self.own else self.outer(name)

    def nested(self, own: Collection[str]) -> Frame:
        frame = Frame(own, self.get, self.file)
        frame.is_ours = self.is_ours
        return frame


class Closure:
    """A function that was defined inside the interpreted one."""

    def __init__(
        self,
        interpreter: Objects,
        node: ast.FunctionDef | ast.Lambda,
        defaults: Sequence[Any],
        keyword_defaults: dict[str, Any],
    ) -> None:
        self._interpreter, self.node, self.frame = interpreter, node, interpreter.frame
        self._defaults = defaults, keyword_defaults

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        frame = self.frame.nested(names.own_names(self.node))
        return self._interpreter.enter(frame, self.node, args, kwargs, *self._defaults)


class Method:
    """A function with its first argument. A string stands for a container's method."""

    def __init__(self, function: Any, owner: Any) -> None:
        self.function, self.owner = function, owner


def _bound(
    parameters: ast.arguments,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    defaults: Sequence[Any],
    keyword_defaults: dict[str, Any],
) -> dict[str, Any]:
    positional = [x.arg for x in (*parameters.posonlyargs, *parameters.args)]
    keywords = [x.arg for x in (*parameters.args, *parameters.kwonlyargs)]
    given, extra = dict(zip(positional, args, strict=False)), tuple(args[len(positional) :])
    others = {name: value for name, value in kwargs.items() if name not in keywords}
    named = {name: value for name, value in kwargs.items() if name in keywords}
    found = dict(zip(positional[::-1], defaults[::-1], strict=False)) | keyword_defaults
    found |= given | named
    unwanted = (extra and not parameters.vararg) or (others and not parameters.kwarg)
    if unwanted or given.keys() & named.keys() or found.keys() < {*positional, *keywords}:
        raise Unsupported("a call has arguments that the compiled form of its function lacks")
    rest = (parameters.vararg, extra), (parameters.kwarg, others)
    return found | {x.arg: value for x, value in rest if x}


def _is_plain_class(kind: Any) -> bool:
    """Whether Python never runs code of its own for an instance, without being asked by name."""
    if type(kind) is not type or purity.is_trusted(kind):
        return False
    members = (item for own in kind.__mro__[:-1] for item in vars(own).items())
    special = {
        name for name, x in members if name.startswith("__") and callable(x)
    }  # `__new__` too
    return special <= {"__init__", "__post_init__", "__repr__", "__eq__", "__replace__"}


def name_of(function: Any) -> str:
    function = function.value if isinstance(function, Outside) else function
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    module = str(getattr(function, "__module__", None) or "").replace("numpy", "np", 1)
    shown = module.startswith(("np", "scipy", "math")) and "._" not in module
    return f"{module}.{name}" if shown and name else str(name or type(function).__name__)


class Objects:
    frame: Frame

    def __init__(self, reader: Reader) -> None:
        self.reader, self.frame = reader, Frame((), lambda _: MISSING, "")
        self.own: dict[int, Any] = {}  # the containers that may be changed
        self._depth = 0

    def run_body(self, frame: Frame, body: Sequence[ast.stmt]) -> Any:
        raise NotImplementedError

    def samples(self, value: Any) -> list[Any] | None:
        """A value of each type that a stand-in may have. None if it is no stand-in."""
        raise NotImplementedError

    def call_compiled(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call a function that is not interpreted."""
        raise NotImplementedError

    # Containers

    def made(self, value: Any) -> Any:
        if type(value) in _CONTAINERS:
            self.own[id(value)] = value
        return value

    def require_own(self, value: Any) -> None:
        if isinstance(value, Outside) or (type(value) in _CONTAINERS and id(value) not in self.own):
            kind = type(value.value if isinstance(value, Outside) else value).__name__
            raise Unsupported(f"it changes a {kind} that was made before this loop, branch or call")

    def opened(self, value: Any) -> Any:
        return self.reader.opened(value) if isinstance(value, Outside) else value

    def items(self, iterable: Any) -> Iterator[Any]:
        return iter(cast(Iterable[Any], self.opened(iterable)))

    def plain(self, value: Any) -> Any:
        """The value with nothing `Outside` at any depth. It is itself if it has no such part."""
        value = self.opened(value)
        if type(value) not in (list, tuple, dict):
            return value
        old = [*value.values()] if type(value) is dict else value
        new = [*map(self.plain, old)]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return value
        return dict(zip(value, new, strict=True)) if type(value) is dict else type(value)(new)

    def key(self, value: Any) -> Any:
        """A value that is to be hashed, compared or shown, and so must be known."""
        return self.plain(value)

    def item(self, container: Any, key: Any) -> Any:
        if not isinstance(container, Outside):
            return (
                self.made(container[self.key(key)])
                if type(key) is slice
                else container[self.key(key)]
            )
        kind, key = type(container.value), self.key(key)
        if kind not in (list, tuple, dict) or type(key) is slice:
            return self.made(self.opened(container)[key])
        if (found := self.reader.item(container, key)) is MISSING:
            raise Unsupported(f"a dict has no key {key!r}")
        return found

    def set_item(self, container: Any, key: Any, value: Any) -> None:
        self.require_own(container)
        container[self.key(key)] = value

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        defined = getattr(type(owner), name, None)
        if id(owner) not in self.own or isinstance(defined, property):
            raise Unsupported("it sets an attribute of an object that was made elsewhere")
        setattr(owner, name, value)

    def is_identical(self, a: Any, b: Any) -> bool:
        unknown = [x for x in (a, b) if isinstance(x, Outside) or self.samples(x)]
        if a is b or not unknown:
            return a is b
        other = b if a is unknown[0] else a
        types = {*map(type, self.samples(unknown[0]) or [unknown[0].value])}
        if unknown[1:] or type(other) in types or not is_constant(other):
            raise Unsupported("it asks whether two objects are the same")
        return False

    # Names and attributes

    def own_name(self, name: str) -> str:
        if name not in self.frame.own:
            raise Unsupported(f"it assigns to {name}, which is not local")
        return name

    def look_up(self, name: str) -> Any:
        if (value := self.frame.get(name)) is MISSING:
            raise Unsupported(f"{name} has no value")
        return value

    def global_value(self, namespace: dict[str, Any], name: str) -> Any:
        value = self.reader.item(self.reader.known(namespace), name)
        return vars(builtins).get(name, MISSING) if value is MISSING else value

    def imported(self, name: str) -> ModuleType:
        if name not in sys.modules:
            raise Unsupported(f"it imports {name}")
        return sys.modules[name]

    def require_quiet(self, context: Any, modes: list[Any]) -> None:
        if context is not np.errstate:
            raise Unsupported("it has a with statement")
        if not all(mode in ("ignore", "warn", None) for mode in modes):
            raise Unsupported(
                "np.errstate asks for floating-point errors, which only NumPy notices"
            )

    def _field(self, owner: Outside, name: str) -> Any:
        return self.reader.read(ATTRIBUTE, owner.read, name, getattr(owner.value, name, MISSING))

    def _found(self, owner: Any, name: str) -> Any:
        """The attribute or `MISSING`. The only code that runs for it is interpreted."""
        if isinstance(owner, ModuleType | type) and not purity.is_trusted(owner):
            is_builtin = isinstance(owner, type) and owner.__module__ == "builtins"
            owner = owner if is_builtin else self.reader.known(owner)
        value = owner.value if isinstance(owner, Outside) else owner
        kind = type(value)
        if kind in _CONTAINERS and hasattr(kind, name):
            return Method(name, owner)
        classes = value.__mro__ if isinstance(value, type) else kind.__mro__
        defined = next((vars(x)[name] for x in classes if name in vars(x)), MISSING)
        is_code = isinstance(defined, FunctionType | property) and not isinstance(value, type)
        if is_code and not purity.is_trusted(value) and name not in getattr(value, "__dict__", ()):
            member = self._field(self.reader.known(kind), name)
            if isinstance(defined, property):
                return self.call(self._field(member, "fget"), [owner], {})
            if isinstance(owner, Outside) and hasattr(value, "__dict__"):
                self.reader.item(self._field(owner, "__dict__"), name)
            return Method(member, owner)
        if not isinstance(owner, Outside):
            return getattr(owner, name, MISSING)
        is_inert = isinstance(
            defined, MemberDescriptorType | staticmethod | classmethod | FunctionType
        )
        is_inert |= not hasattr(type(defined), "__get__") or kind in (FunctionType, MethodType)
        is_stored = name in getattr(value, "__dict__", ()) and not hasattr(type(defined), "__set__")
        computes = defined is MISSING and hasattr(kind, "__getattr__")
        if kind.__getattribute__ not in _PLAIN_LOOKUPS or not (
            is_stored or (is_inert and not computes)
        ):
            raise Unsupported(f"it reads .{name} of an object of type {kind.__name__}")
        return self._field(owner, name)

    def attribute(self, owner: Any, name: str) -> Any:
        if (found := self._found(owner, name)) is MISSING:
            raise Unsupported(f"it reads .{name}, which is missing")
        return found

    # Calls

    def enter(
        self,
        frame: Frame,
        node: ast.FunctionDef | ast.Lambda,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        *defaults: Any,
    ) -> Any:
        if self._depth >= _DEEPEST:
            raise Unsupported("its calls nest too deeply")
        if names.yields(node):
            raise Unsupported("it calls a generator")
        frame.variables = _bound(node.args, args, kwargs, *defaults)
        frame.captured = names.captured(node)
        if node.args.kwarg:
            self.made(frame.variables[node.args.kwarg.arg])
        self._depth += 1
        try:
            return self.run_body(frame, names.body_of(node))
        finally:
            self._depth -= 1

    def cell_value(self, cell: Outside) -> Any:
        try:
            value = cell.value.cell_contents
        except ValueError:
            value = MISSING
        return self.reader.read(ATTRIBUTE, cell.read, "cell_contents", value)

    def _call_python(self, function: Outside, args: list[Any], kwargs: dict[str, Any]) -> Any:
        code, namespace = self._field(function, "__code__"), function.value.__globals__
        if (node := definition_of(code, namespace)) is None:
            raise Unsupported(f"the source of {name_of(function)} cannot be found")

        def outer(name: str) -> Any:
            if name not in code.co_freevars:
                return self.global_value(namespace, name)
            return self.cell_value(
                self._field(function, "__closure__")[code.co_freevars.index(name)]
            )

        frame = Frame(names.own_names(node), outer, code.co_filename)
        defaults, named = (), dict[str, Any]()
        if len(args) < code.co_argcount:
            defaults = self._field(function, "__defaults__") or ()
        if code.co_kwonlyargcount:
            named = self.opened(self._field(function, "__kwdefaults__")) or {}
        return self.enter(frame, node, args, kwargs, defaults, named)

    def _call_outside(self, function: Outside, args: list[Any], kwargs: dict[str, Any]) -> Any:
        kind = type(function.value)
        if kind is FunctionType:
            return self._call_python(function, args, kwargs)
        if kind is MethodType:
            inner, owner = (self._field(function, name) for name in ("__func__", "__self__"))
            return self.call(inner, [owner, *args], kwargs)
        if kind is partial:
            inner, first, named = (self._field(function, x) for x in ("func", "args", "keywords"))
            return self.call(inner, [*first, *args], self.opened(named) | kwargs)
        if isinstance(kind.__call__, FunctionType):
            return self.call(self.attribute(function, "__call__"), args, kwargs)
        raise Unsupported(f"it calls {name_of(function)}")

    def call_on_container(self, name: str, owner: Any, args: list[Any], kwargs: Any) -> Any:
        if name in purity.CHANGING_METHODS:
            self.require_own(owner)
        if name in ("get", "pop", "setdefault", "index", "count", "remove", "add", "discard"):
            args = [*map(self.key, args[:1]), *args[1:]]
        if name in ("extend", "update"):
            args = [*map(self.opened, args)] if name == "update" else [[*self.items(*args)]]
        if name in ("index", "count", "remove", "sort") or name.startswith("_"):
            self.key(owner)
        result = getattr(self.opened(owner), name)(*args, **self.key(kwargs))
        return self.made(result) if name == "copy" else result

    def _test_type(self, test: Any, value: Any, others: list[Any]) -> Any:
        if isinstance(value, Closure | Method):
            value = _bound
        samples = self.samples(value) or [value.value if isinstance(value, Outside) else value]
        first, *rest = (test(sample, *others) for sample in samples)
        if any(each != first for each in rest):
            raise Unsupported("it tests a type that depends on the path taken")
        return first

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, Closure):
            return function(*args, **kwargs)
        if isinstance(function, Method) and isinstance(function.function, str):
            return self.call_on_container(function.function, function.owner, args, kwargs)
        if isinstance(function, Method):
            return self.call(function.function, [function.owner, *args], kwargs)
        if isinstance(function, Outside):
            return self._call_outside(function, args, kwargs)
        if any(function is test for test in _TYPE_TESTS) and 0 < len(args) < 3 and not kwargs:
            return self._test_type(function, args[0], self.plain(args[1:]))
        if function is hasattr and (samples := self.samples(args[0])):
            return self._test_type(hasattr, samples[0], args[1:])
        if function is hasattr or function is getattr:
            found = self._found(args[0], self.key(args[1]))
            if function is hasattr:
                return found is not MISSING
            return args[2] if found is MISSING else found
        outside = args[0] if function is len else None
        if isinstance(outside, Outside) and type(outside.value) in (list, tuple, dict):
            return self.reader.fixed(LENGTH, outside, None, len(outside.value))
        if function in _MOVERS or (
            function is reversed and isinstance(self.opened(args[0]), list | tuple)
        ):
            return self.made(self._move(function, [*args], kwargs))
        if function is len and isinstance(args[0], list | tuple | dict):
            return len(args[0])
        if function is dict and len(args) < 2:
            pairs = self.opened(args[0]) if args else {}
            pairs = pairs.items() if isinstance(pairs, dict) else self.items(pairs)
            return self.made({self.key(key): value for key, value in pairs} | kwargs)
        if isinstance(function, type) and issubclass(function, tuple) and "_make" in vars(function):
            return function(*args, **kwargs)
        if _is_plain_class(function):
            made = object.__new__(function)
            self.own[id(made)] = made
            if function.__init__ is not object.__init__ or args or kwargs:
                self.call(self.attribute(made, "__init__"), args, kwargs)
            return made
        return self.call_compiled(function, args, kwargs)

    def _move(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if function is reversed:
            return reversed(self.opened(*args))
        if function is iter and len(args) > 1:
            raise Unsupported("it makes an iterator of a function")
        args[_MOVERS[function]] = map(self.items, args[_MOVERS[function]])
        if function in (map, reduce):
            args[0] = partial(lambda inner, *given: self.call(inner, [*given], {}), args[0])
        return function(*args, **self.key(kwargs))
