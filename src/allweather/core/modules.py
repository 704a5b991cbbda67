"""Finding and hashing the source of modules, without importing them."""

import ast
import contextlib
import functools
import importlib.util
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType
from typing import Any

from allweather.core.files import file_hash, short_hash

_SITES = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = Path(ast.__file__).parent
_PACKAGE = Path(__file__).parent.parent


class Sources:
    """A set of modules, with all that the user's own among them import."""

    def __init__(self) -> None:
        self._hashes: dict[str, str] = {}

    def hash(self) -> str:
        """12 hex digits, which do not depend on the order in which modules were added."""
        return short_hash(repr(sorted(item for item in self._hashes.items() if item[1])))

    def add(self, name: str) -> bool:
        """Adds a module and its parent packages by name, and returns whether it was found."""
        spec = None
        for part in name.split("."):
            spec = _find(part, spec)
            if spec is None:
                return False
            if spec.has_location and spec.origin:
                self._add_file(spec.name, Path(spec.origin))
                if not _is_users_file(Path(spec.origin)):
                    break
        return True

    def add_loaded(self, namespace: Mapping[str, Any]) -> None:
        """Adds the module of these globals, unless it is the running script."""
        name, file = namespace.get("__name__"), namespace.get("__file__")
        if name and file and name not in ("__main__", "__mp_main__"):
            self._add_file(name, Path(file))

    def _add_file(self, name: str, file: Path) -> None:
        if name in self._hashes:
            return
        self._hashes[name] = ""
        if site := _site(file):
            top = file.relative_to(site).parts[0].partition(".")[0]
            if not file.is_relative_to(_PACKAGE):
                self._hashes[top] = _installed_hash(site, top)
        elif _is_users_file(file) and file.is_file():
            self._hashes[name], imports = _read_module(file.read_bytes())
            package = name if file.stem == "__init__" else name.rpartition(".")[0]
            for imported in (package, *imports):
                with contextlib.suppress(ImportError):  # a relative import outside a package
                    self.add(importlib.util.resolve_name(imported, package))


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether these globals are of the user's own code: not installed, Python's or allweather's."""
    if file := namespace.get("__file__"):
        return _is_users_file(Path(file))
    return str(namespace.get("__name__")).partition(".")[0] not in sys.stdlib_module_names


def compiled_form(code: CodeType) -> str:
    """Hashes what code does, without its comments, its line numbers or its file's path."""
    constants = [_constant(value) for value in code.co_consts]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_argcount
    return short_hash(ascii([code.co_code, code.co_exceptiontable, names, constants]))


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return compiled_form(value)
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else value


def _find(name: str, parent: ModuleSpec | None) -> ModuleSpec | None:
    """Finds a module where `import_object` would, or in a package."""
    if not name.isidentifier() or name == "__main__":
        return None
    if parent is None:
        with contextlib.suppress(ValueError):  # a module that was made in memory
            return importlib.util.find_spec(name) or PathFinder.find_spec(name, [str(Path.cwd())])
        return None
    # Under its full name, a folder without __init__.py would need its parent to be imported.
    spec = PathFinder.find_spec(name, list(parent.submodule_search_locations or ()))
    if spec:
        spec.name = f"{parent.name}.{name}"
    return spec


def _site(file: Path) -> Path | None:
    """The folder of installed packages that a file is in."""
    return next((folder for folder in file.parents if folder.name in _SITES), None)


@functools.cache
def _is_users_file(file: Path) -> bool:
    return not (_site(file) or any(map(file.is_relative_to, (_STANDARD_LIBRARY, _PACKAGE))))


@functools.cache
def _installed_hash(site: Path, top: str) -> str:
    """Hashes the checksums that pip has recorded, which tell two builds of one version apart."""
    pattern = re.compile(rf"\n({re.escape(top)}[/.][^,\n]*,\w[^\r\n]*)")
    checksums = sorted(pattern.findall(_records(site)))
    own = [file_hash(f) for f in (site / top / "__init__.py", site / f"{top}.py") if f.is_file()]
    return short_hash("".join(checksums + own))


@functools.cache
def _records(site: Path) -> str:
    paths = site.glob("*.dist-info/RECORD")
    return "".join("\n" + path.read_text("utf-8", errors="replace") for path in paths)


@functools.lru_cache(maxsize=1024)
def _read_module(source: bytes) -> tuple[str, list[str]]:
    """Returns a module's hash, and the names that it may import."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            code = compile(tree, "", "exec", dont_inherit=True, optimize=0)
    except (SyntaxError, ValueError):  # a compiled extension, or a mistake
        return short_hash(source), []
    return compiled_form(code), list(_imports(tree))


def _imports(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = "." * node.level + (f"{node.module}." if node.module else "")
        yield from (module + alias.name for alias in node.names)
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _imports(child)
