"""Import a user's Python file, and find the user's other files that it imports.

The user's code finds its own modules before installed ones, as under `python FILE.py` and
`python -m`. Other code finds them last, so a stray `profile.py` cannot break a framework.
"""

import ast
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import FrozenImporter, ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from spanbench.conf.paths import PACKAGE_FOLDER
from spanbench.errors import InputError

_IMPORT_MACHINERY = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "pkgutil")


def import_file(path: Path) -> ModuleType:
    """Import a file as a script, or as a module of its package if it has relative imports."""
    path = path.absolute()
    roots, names = _import_roots(path), set(_own_imports(path).names)
    if is_in_package := _relative_depth(path):
        dotted = path.with_suffix("").relative_to(_package_root(path)).parts
        names.add(dotted[0])
    for name in names:
        _forget_installed(name, roots, path)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _OwnModulesFirst(roots, names))
    sys.path += [root for root in map(str, roots) if root not in sys.path]
    try:
        return importlib.import_module(".".join(dotted)) if is_in_package else _run_script(path)
    except SyntaxError as error:
        raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}") from None


def script_roots(path: Path) -> list[Path]:
    """Return the folders that a file imports from, or none if it cannot be run as a script."""
    return [] if _relative_depth(path) else _import_roots(path.absolute())


def _import_roots(path: Path) -> list[Path]:
    """Return the folders in which a file's imports are looked for, in order."""
    if _relative_depth(path):
        roots = [_package_root(path)]
    elif (path.parent / "__init__.py").is_file():
        roots = [path.parent, _package_root(path)]
    else:
        roots = [path.parent]
    return list(dict.fromkeys([*roots, Path.cwd()]))


def imported_files(path: Path) -> set[Path]:
    """Return the file and the user's files that it names in imports, even indirectly."""
    return _own_imports(path.absolute()).files


def imported_packages(path: Path) -> set[Path]:
    """Return the folders of the user's packages that the file imports from, even indirectly."""
    path = path.absolute()
    roots = _import_roots(path)
    specs = (_find(name, roots) for name in _own_imports(path).names)
    return {Path(each) for spec in specs if spec for each in spec.submodule_search_locations or ()}


def loaded_files() -> set[Path]:
    """Return the user's Python files that this process has imported."""
    # This reads `__dict__`, because asking a lazy module for an attribute can trigger imports.
    files = {
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    }
    return {Path(str(file)) for file in files if _is_users(file) and Path(str(file)).is_file()}


@dataclass(frozen=True)
class _OwnModulesFirst:
    """This import hook looks in the user's folders when it is the user's code that imports."""

    roots: Sequence[Path]
    names: set[str]
    """The user's files name these modules in their imports, so every importer gets the user's."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path is not None or not (name in self.names or _is_users(_importing_file())):
            return None
        spec = _find(name, self.roots)
        # As in Python's own search, a folder with no `__init__.py` loses to an installed package.
        return spec if spec and spec.origin else None


def _importing_file() -> object:
    frame: FrameType | None = sys._getframe(2)
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _IMPORT_MACHINERY:
        frame = frame.f_back
    return frame.f_globals.get("__file__") if frame else None


def _is_users(file: object) -> bool:
    return isinstance(file, str) and not file.startswith(_installed_folders())


@cache
def _installed_folders() -> tuple[str, ...]:
    folders = [*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), PACKAGE_FOLDER]
    return tuple(f"{folder}/" for folder in folders)


def _find(name: str, folders: Sequence[Path]) -> ModuleSpec | None:
    """Find a module in these folders. Python never looks there for one of its built-in modules."""
    if name in (*sys.builtin_module_names, "spanbench") or FrozenImporter.find_spec(name):
        return None
    spec = PathFinder.find_spec(name, [str(folder) for folder in folders])
    if spec and spec.submodule_search_locations:
        # The locations of a folder with no `__init__.py` would otherwise follow `sys.path`.
        spec.submodule_search_locations = list(spec.submodule_search_locations)
    return spec


def _forget_installed(name: str, roots: Sequence[Path], script: Path) -> None:
    """Drop a module that was imported before the user's own module of that name could be."""
    spec, loaded = _find(name, roots), getattr(sys.modules.get(name), "__file__", None)
    if spec and spec.origin not in (None, loaded, str(script)):
        for each in [each for each in sys.modules if each.partition(".")[0] == name]:
            del sys.modules[each]


def _run_script(path: Path) -> ModuleType:
    name = path.stem if path.stem not in sys.modules else f"_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _package_root(path: Path) -> Path:
    """Return the folder that holds the outermost package of a file that is in a package."""
    package = path.parents[min(_relative_depth(path) or 1, len(path.parents)) - 1]
    while (package.parent / "__init__.py").is_file() and package != package.parent:
        package = package.parent
    return package.parent


@dataclass
class _OwnImports:
    files: set[Path]
    names: set[str]
    """These are the top-level modules and packages that were found in the user's folders."""


def _own_imports(path: Path) -> _OwnImports:
    roots, found, unread = _import_roots(path), _OwnImports({path}, set()), [path]
    while unread:
        for start, dotted in _imports_in(unread.pop(), roots):
            folders = start
            for part in dotted:
                if not (spec := _find(part, folders)):
                    break
                if folders is roots:
                    found.names.add(part)
                if spec.origin and (file := Path(spec.origin)) not in found.files:
                    found.files.add(file)
                    unread.append(file)
                folders = [Path(each) for each in spec.submodule_search_locations or ()]
    return found


def _imports_in(file: Path, roots: list[Path]) -> Iterator[tuple[list[Path], list[str]]]:
    """Yield each dotted name that a file may import, with the folders in which it starts."""
    for node in ast.walk(_parsed(file)):
        if isinstance(node, ast.Import):
            yield from ((roots, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            start = list(file.parents[node.level - 1 : node.level]) if node.level else roots
            yield from ((start, [*module, alias.name]) for alias in node.names)
            if node.level:
                # A relative import also runs the package in which it starts.
                yield start, ["__init__"]


def _relative_depth(file: Path) -> int:
    """Return the most dots in a top-level relative import. One in a `try` may have a fallback."""
    levels = (node.level for node in _parsed(file).body if isinstance(node, ast.ImportFrom))
    return max(levels, default=0)


def _parsed(file: Path) -> ast.Module:
    # If a file does not parse, the run that imports it reports the error.
    with suppress(OSError, SyntaxError, ValueError):
        return ast.parse(file.read_bytes())
    return ast.Module([], [])
