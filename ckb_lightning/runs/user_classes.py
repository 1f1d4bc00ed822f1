"""Importing the classes that a user's settings name by a *class path*, such as ``mine.MyTerm``.

Only a flag or a config leads here, and never a checkpoint. Nothing here imports Lightning.
"""

import ast
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.data.cache import digest
from ckb_lightning.runs.config_files import load_config

#: The names of the folders that hold installed packages.
_INSTALLATION_FOLDERS = {"site-packages", "dist-packages"}


@contextmanager
def searching_working_folder() -> Iterator[None]:
    """Let imports within the block find a module in the working folder, after the installed ones.

    Outside it, a library that tries an optional import must not run a user's file of that name.
    """
    folder = os.getcwd()
    is_searched_already = folder in sys.path
    if not is_searched_already:
        sys.path.append(folder)
    try:
        yield
    finally:
        if not is_searched_already:
            sys.path.remove(folder)


def import_class(class_path: str) -> type:
    """Import a class by its module and its name.

    Raises:
        InputError: If the module is missing or fails, or has no such class.
    """
    module_name, _, class_name = class_path.rpartition(".")
    try:
        with searching_working_folder():
            found = resolve_name(f"{module_name}:{class_name}")
    except ModuleNotFoundError as error:
        raise InputError(
            f"{class_path} cannot be imported ({first_line(error)}). Run the command in the folder "
            f"that holds {error.name}.py, add that folder to PYTHONPATH, or install the package."
        ) from error
    except AttributeError as error:
        module_file = getattr(sys.modules.get(module_name), "__file__", module_name)
        raise InputError(
            f"{class_path} cannot be imported from {module_file} ({first_line(error)}). Check the "
            "class's name, and that this is your file."
        ) from error
    except Exception as error:  # The user's module may raise anything as it runs.
        raise InputError(
            f"{class_path} cannot be imported ({type(error).__name__}: {first_line(error)}). Write "
            "it as module.Class, and check that the module runs."
        ) from error

    if not isinstance(found, type):
        raise InputError(f"{class_path} is not a class. Write it as module.Class.")
    return found


def class_paths_in(settings: object) -> Iterator[str]:
    """Yield each ``class_path`` that names a module, at any depth of some nested settings."""
    if isinstance(settings, list):
        for item in settings:
            yield from class_paths_in(item)
    if not isinstance(settings, Mapping):
        return

    for key, value in settings.items():
        is_class_path = key in ("class_path", "model_class") and isinstance(value, str)
        if is_class_path and "." in value:  # The parser also takes a known class's bare name.
            yield value
        yield from class_paths_in(value)


def own_files_of(class_path: str) -> list[Path]:
    """Return the user's own Python files that define a class and its bases, or that those import.

    The files of this package, of Python and of installed packages are left out.
    """
    module_names = [cls.__module__ for cls in import_class(class_path).__mro__]
    paths = []
    for module_name in module_names:  # The list grows by each file's imports as it is read.
        path = _own_file(module_name)
        if path is not None and path not in paths:
            paths.append(path)
            module_names += _imported_modules(path, module_name)
    return paths


def _own_file(module_name: str) -> Path | None:
    """Return the file of a module, if it is the user's own Python code. Nothing is imported."""
    parts = module_name.split(".")
    if parts[0] == "ckb_lightning" or parts[0] in sys.stdlib_module_names:
        return None

    # An editable installation may lie outside the search path, so a loaded module's file leads.
    candidates = [Path(getattr(sys.modules.get(module_name), "__file__", None) or "")]
    for folder in [*sys.path, os.getcwd()]:
        candidates += [Path(folder, *parts, "__init__.py"), Path(folder, "/".join(parts) + ".py")]
    for path in candidates:
        if path.suffix == ".py" and path.is_file():
            is_installed = not _INSTALLATION_FOLDERS.isdisjoint(path.parts)
            return None if is_installed else path.absolute()
    return None


def _imported_modules(path: Path, module_name: str) -> Iterator[str]:
    """Yield the full name of whatever a module's file imports. Some of those are no modules."""
    package = module_name.split(".")
    if path.name != "__init__.py":
        package.pop()

    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = []
            if node.level:  # One dot stands for the module's own package, and two for its parent.
                parts = package[: len(package) + 1 - node.level]
            if node.module:
                parts = [*parts, node.module]
            yield ".".join(parts)
            yield from (".".join([*parts, alias.name]) for alias in node.names)


def content_digest(path: Path) -> str:
    """Return a digest of a Python file or a config, which its comments and layout do not change.

    It is "" for a file that cannot be parsed.
    """
    try:
        if path.suffix == ".py":
            content = ast.unparse(ast.parse(path.read_bytes()))
        else:
            content = repr(load_config(path))
    except (SyntaxError, InputError):
        return ""
    return digest(content.encode()).decode()
