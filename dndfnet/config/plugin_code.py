"""Digests of a plug-in's code, which change with any edit that can change what it computes."""

import dis
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_COMMENTS = re.compile(r'(?s)""".*?"""|#[^\n]*')
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_INSTALLED = "site-packages", "dist-packages"
_CONSTANTS = bool, int, float, complex, str, bytes, range, slice, Enum, type(None)


class PluginCode:
    """A registered class, with the constants, functions and classes of its author's that it uses.

    An object counts as it was when it was first seen, since a cache or a list of results fills up
    while a run trains. A name that is given a new object, as in a notebook, counts as an edit.
    """

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._package = kind.__module__.partition(".")[0]
        self._first_seen: dict[int, tuple[Any, str]] = {}  # by id; it keeps the object alive
        self.of_the_class = _digest_of_members(kind)
        self.of_what_it_uses()

    def of_what_it_uses(self) -> str:
        """It is worked out anew each time, as a constant may stand below the class."""
        uses: list[tuple[str, str]] = []
        state: set[str] = set()  # what the code itself assigns to is no constant
        waiting, visited = [self._kind], {id(self._kind)}
        while waiting:
            code = waiting.pop()
            if inspect.isfunction(code):
                state |= _names_in(code.__code__).assigned
            for name, value in self._uses_of(code):
                uses.append((name, self._as_first_seen(value)))
                for inner in self._own_code_in(value):
                    if id(inner) not in visited:
                        visited.add(id(inner))
                        waiting.append(inner)
        return _digest(str([use for use in uses if use[0] not in state]))

    def _uses_of(self, code: Any) -> Iterator[tuple[str, Any]]:
        """What a class or a function refers to, by name. An attribute's begins with a dot."""
        if isinstance(code, type):
            yield from (("a base", base) for base in code.__bases__ if self._is_own(base))
            for name, member in sorted(vars(code).items()):
                function = _function_in(member)
                if inspect.isfunction(function):
                    yield f".{name}()", function
                elif not name.startswith(("__", "_abc")):
                    yield f".{name}", member
        elif inspect.isfunction(code):
            yield "its defaults", code.__defaults__
            yield "its keywords' defaults", code.__kwdefaults__
            names = _names_in(code.__code__)
            scope = {name: code.__globals__[name] for name in names.read & code.__globals__.keys()}
            for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
                with suppress(ValueError):  # the cell is still empty
                    scope[name] = cell.cell_contents
            for name in sorted(scope):
                yield from self._through_modules(name, scope[name], names.attributes)

    def _through_modules(
        self, name: str, value: Any, attributes: set[str]
    ) -> Iterator[tuple[str, Any]]:
        """Of a module of the author's, only the attributes that the code names count."""
        yield name, value
        if isinstance(value, ModuleType) and self._is_own(value):
            for attribute in sorted(attributes & vars(value).keys()):
                inner = vars(value)[attribute]
                others = attributes - {attribute}
                yield from self._through_modules(f"{name}.{attribute}", inner, others)

    def _own_code_in(self, value: Any) -> Iterator[Any]:
        """The author's functions and classes that a value is, holds, or is an instance of."""
        value = _function_in(value)
        if isinstance(value, partial):
            yield from self._own_code_in(value.func)
        elif isinstance(value, type | FunctionType):
            if self._is_own(value):
                yield value
        elif isinstance(value, Mapping | list | tuple):
            items = value.values() if isinstance(value, Mapping) else value
            code = [item for item in items if isinstance(item, type | FunctionType)]
            yield from filter(self._is_own, code)
        elif self._is_own(type(value)):
            yield type(value)

    def _as_first_seen(self, value: Any) -> str:
        if id(value) not in self._first_seen:
            self._first_seen[id(value)] = value, _digest(self._described(value))
        return self._first_seen[id(value)][1]

    def _described(self, value: Any, depth: int = 0) -> str:
        """Alike on every machine, so a device, a path or a logger goes only by its type."""
        value = _function_in(value)
        inner = partial(self._described, depth=depth + 1)
        if depth > 10:  # it may hold itself
            return ""
        if isinstance(value, _CONSTANTS):
            return repr(value)
        if isinstance(value, Mapping):
            return inner([*value.items()])
        if isinstance(value, set | frozenset):
            return str(sorted(map(inner, value)))
        if isinstance(value, list | tuple):
            return str([*map(inner, value)])
        if isinstance(value, partial):
            return inner([value.func, value.args, value.keywords])
        if inspect.isfunction(value) and self._is_own(value):
            return "\n".join(_lines_of(value))
        if isinstance(value, type | ModuleType) or inspect.isroutine(value):
            return str(getattr(value, "__name__", ""))
        if hasattr(type(value), "tolist") or hasattr(type(value), "extra_repr"):
            return _spelt(value)  # an array, a tensor or a layer
        if self._is_own(type(value)) or type(value).__name__ == "SimpleNamespace":
            return inner(getattr(value, "__dict__", {}))
        return type(value).__name__

    def _is_own(self, code: Any) -> bool:
        """Whether it is of the plug-in's package, or of a file that is not an installed one."""
        name = code.__name__ if isinstance(code, ModuleType) else code.__module__ or ""
        package = name.partition(".")[0]
        if package == self._package:
            return True
        file = getattr(sys.modules.get(name), "__file__", None)
        if package == "dndfnet" or not file:
            return False
        return not (file.startswith(_LIBRARIES) or any(part in file for part in _INSTALLED))


class _Names(NamedTuple):
    read: set[str]  # the globals
    attributes: set[str]
    assigned: set[str]  # globals, variables of an outer function, and .attributes


def _names_in(code: CodeType) -> _Names:
    """In a function, and in those inside it."""
    names = _Names(set(), set(code.co_names), set())
    for instruction in dis.get_instructions(code):
        action, name = instruction.opname, instruction.argval
        if action == "LOAD_GLOBAL":
            names.read.add(name)
        elif action == "STORE_GLOBAL" or (action == "STORE_DEREF" and name in code.co_freevars):
            names.assigned.add(name)
        elif action == "STORE_ATTR":
            names.assigned.add(f".{name}")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for ours, nested in zip(names, _names_in(constant), strict=True):
                ours.update(nested)
    return names


def _function_in(member: Any) -> Any:
    """The function behind a property or a decorator. Anything else stays as it is."""
    if isinstance(member, cached_property):
        member = member.func
    if isinstance(member, property):
        member = member.fget
    return inspect.unwrap(member) if callable(member) or isinstance(member, classmethod) else member


def _lines_of(function: Any) -> list[str]:
    """Its source without comments. It is empty if the function has none."""
    try:
        source = _COMMENTS.sub("", inspect.getsource(function))
    except OSError:
        return []
    return [line.rstrip() for line in source.splitlines() if line.strip()]


def _digest_of_members(kind: Any) -> str:
    """Of its methods and attributes, and those of its bases in its package. Runs store it."""
    package = kind.__module__.partition(".")[0]
    ancestors = getattr(kind, "__mro__", ())
    bases = [base for base in ancestors if base.__module__.partition(".")[0] == package]
    members = [member for base in bases for member in sorted(vars(base).items())]
    lines = []
    for name, member in members or [("", kind)]:
        if inspect.isfunction(function := _function_in(member)):
            lines += _lines_of(function)
        elif not name.startswith("__"):
            lines.append(f"{name} = {_spelt(member)}".rstrip())
    return _digest("\n".join(lines)) if lines else ""


def _spelt(value: Any) -> str:
    """In full, and alike in every process: without addresses, and with sets in order."""
    if isinstance(value, dict):
        value = [*value.items()]
    elif hasattr(type(value), "tolist"):  # an array or a tensor
        value = value.tolist()
    if isinstance(value, set | frozenset):
        return str(sorted(map(_spelt, value)))
    if isinstance(value, list | tuple):
        return str([*map(_spelt, value)])
    return re.sub(r" at 0x\w+", "", repr(value))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
