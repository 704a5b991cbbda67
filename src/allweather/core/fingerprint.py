"""Identity by content: short hashes of files, folders and Python code.

A hash is the same in every process, and after its folder has moved. None means that the content
cannot be known, so that a result made from it is not to be reused. Code may also read files and
environment variables, which no hash of it sees.
"""

import copyreg
import dis
import functools
import hashlib
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from allweather.core.files import StrPath, file_hash, short_hash, walk
from allweather.core.modules import Sources, compiled_form, is_users

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range)
_COMMON = {"allweather", "numpy", "torch", *sys.stdlib_module_names}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def path_hash(path: StrPath) -> str | None:
    """Hashes a file's bytes, or the names and bytes of all but the hidden files under a folder."""
    path = Path(path).expanduser()
    try:
        if not path.is_dir():
            return file_hash(path) if path.is_file() else None
        found = sorted(file for _, _, files in walk(path) for file in files if file.is_file())
        return short_hash(repr([(f.relative_to(path).as_posix(), file_hash(f)) for f in found]))
    except OSError:
        return None


def module_hash(name: str) -> str | None:
    """Hashes the source of a module, or of `module:name`, and of all that it imports.

    It imports nothing. An installed package counts by its version's list of files.
    """
    sources = Sources()
    found = sources.add(name.partition(":")[0])
    return sources.hash() if found else None


def code_hash(*values: object) -> str | None:
    """Hashes functions, classes, modules or any other objects, as they are now.

    That takes in their code; their defaults, closures, attributes, arrays and tensors; the global
    values that they name; and `module_hash` of the modules of all those. Of the running script,
    only what they reach counts. allweather's own code never does.
    """
    try:
        return _Hasher(strict=True).hash(values)
    except _UnknownError:
        return None


def partial_hash(*values: object) -> str:
    """Is `code_hash` without what cannot be read, such as a socket, and without random states.

    It is for callers that also check a replayed sample, or that cannot start again.
    """
    return _Hasher(strict=False).hash(values)


def source_hash(objects: Iterable[object]) -> str | None:
    """Hashes the code of functions, and of the classes of other objects, but none of their state.

    So it stays the same while they run, and goes with a replayed sample. It is None where all the
    code is that of allweather, Python, NumPy or PyTorch.
    """
    modules, code = {}, set()
    for value in objects:
        is_function = isinstance(value, FunctionType)
        for owner in [value] if is_function else type(value).__mro__:
            if (name := str(owner.__module__)).partition(".")[0] not in _COMMON:
                modules[name] = sys.modules.get(name)
                members = [owner] if is_function else vars(owner).values()
                functions = [one for one in members if isinstance(one, FunctionType)]
                code |= {compiled_form(f.__code__) for f in functions if is_users(f.__globals__)}
    return partial_hash(sorted(modules.items()), sorted(code)) if modules else None


class _UnknownError(Exception):
    """A value keeps its state to itself."""


class _Hasher:
    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._sources = Sources()
        # Each object's number, for when it is met again. Holding it keeps its id from reuse.
        self._seen: dict[int, tuple[int, object]] = {}

    def hash(self, value: object) -> str:
        return short_hash(self._digest(value) + self._sources.hash())

    def _digest(self, root: object) -> str:
        digest = hashlib.sha256()
        stack = [root]
        while stack:
            value = stack.pop()
            if type(value) in _PLAIN:
                digest.update(value if type(value) is bytes else ascii(value).encode())
                digest.update(b"\0" + type(value).__name__.encode())
            elif id(value) in self._seen:
                stack.append(f"object {self._seen[id(value)][0]}")
            else:
                if type(value) not in (tuple, frozenset):  # Python shares these as it likes
                    self._seen[id(value)] = len(self._seen), value
                parts = self._readable_parts(value)
                stack += [*reversed(parts), len(parts)]
        return digest.hexdigest()

    def _readable_parts(self, value: object) -> list[Any]:
        try:
            return self._parts(value)
        except Exception as error:  # pickling runs the value's own code
            if self._strict:
                raise _UnknownError from error
            return [type(value)]

    def _parts(self, value: Any) -> list[Any]:
        """Returns the values that make up a value."""
        torch = sys.modules.get("torch")
        if type(value) in (tuple, list):
            return [type(value).__name__, *value]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(map(self._digest_alone, value))]
        if type(value) in (dict, type(vars(type))):
            return ["dict", *value.items()]
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, value.tobytes()]
        if torch and isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().reshape(-1)
            return [str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()]
        if isinstance(value, _GENERATORS) and not self._strict:
            return [type(value)]
        if isinstance(value, CodeType):
            return [compiled_form(value)]
        if isinstance(value, ModuleType):
            self._sources.add_loaded(vars(value))
            return [value.__name__]
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, functools.cached_property):
            return [value.func]
        return self._object_parts(value)

    def _digest_alone(self, value: object) -> str:
        """Digests a member of a set, whose order must leave no trace."""
        seen = self._seen
        self._seen = dict(seen)
        digest = self._digest(value)
        self._seen = seen
        return digest

    def _function_parts(self, function: FunctionType) -> list[Any]:
        namespace = function.__globals__
        self._sources.add_loaded(namespace)
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        if not is_users(namespace):
            return [namespace.get("__name__"), function.__code__.co_qualname, *closure]
        code = function.__code__
        reached = self._reached(code, namespace, closure)
        return [code, function.__defaults__, function.__kwdefaults__, *closure, *reached]

    def _reached(self, code: CodeType, namespace: dict[str, Any], closure: list[Any]) -> list[Any]:
        """Returns the global values that code names, and the attributes of users' modules."""
        steps = list(_instructions(code))
        imported = ""
        for step in steps:
            if step.opname == "IMPORT_NAME":
                imported = step.argval
                self._sources.add(imported)
            elif step.opname == "IMPORT_FROM":
                self._sources.add(f"{imported}.{step.argval}")
        names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        attributes = [step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
        values = _look_up(names, namespace)
        modules = {value for value in (*closure, *values) if isinstance(value, ModuleType)}
        waiting = sorted(modules, key=lambda module: module.__name__)
        while waiting:
            members = vars(waiting.pop())
            for value in _look_up(attributes, members) if is_users(members) else ():
                values.append(value)
                if isinstance(value, ModuleType) and value not in modules:
                    modules.add(value)
                    waiting.append(value)
        return values

    def _class_parts(self, cls: type) -> list[Any]:
        module = sys.modules.get(cls.__module__)
        namespace = vars(module) if module else {}
        self._sources.add_loaded(namespace)
        if not is_users(namespace) and cls.__qualname__.partition(".")[0] in namespace:
            return [cls.__module__, cls.__qualname__]
        members = [
            (name, member)
            for name, member in vars(cls).items()
            if name != "_abc_impl" and (callable(member) or not name.startswith("__"))
        ]
        return [cls.__qualname__, cls.__bases__, *members]

    def _object_parts(self, value: Any) -> list[Any]:
        """Returns what pickle would store."""
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # a compiled or a cached function
            self._sources.add(getattr(value, "__module__", None) or "builtins")
            return [reduced, getattr(value, "__wrapped__", None)]
        return [type(value), *(list(p) if isinstance(p, Iterator) else p for p in reduced)]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _look_up(names: list[str], namespace: Mapping[str, Any]) -> list[Any]:
    """Returns a module's values. Paths lose the module's folder, as that may be moved."""
    home = str(Path(namespace["__file__"]).parent) if namespace.get("__file__") else ""
    values = [namespace[name] for name in dict.fromkeys(names) if name in namespace]
    return [str(v).removeprefix(home) if isinstance(v, str | Path) else v for v in values]
