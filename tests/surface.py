"""The public surface as plain data. ``python -m tests.surface`` prints it, to pin a release."""

import contextlib
import inspect
import io
import json
import pkgutil
import re
from importlib import import_module
from operator import attrgetter

import ckb_lightning
from ckb_lightning.cli import main

COMMANDS = ("fit", "validate", "test", "predict", "suggest", "export", "compare", "benchmark")


def ours(value):
    return getattr(value, "__module__", "").startswith("ckb_lightning")


def arguments(function):
    """Each argument's name, whether it may be positional, and its default if it has one."""
    return [
        [
            p.name,
            p.kind is p.POSITIONAL_OR_KEYWORD,
            None if p.default is p.empty else repr(p.default),
        ]
        for p in inspect.signature(function).parameters.values()
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and p.name != "self"
    ]


def python_api():
    """What ``__all__`` lists in any module, with the members that we define."""
    modules = pkgutil.walk_packages(ckb_lightning.__path__, "ckb_lightning.")
    found = {}
    for module in ["ckb_lightning", *(m.name for m in modules if "._" not in m.name)]:
        for name in getattr(import_module(module), "__all__", ()):
            value = getattr(import_module(module), name)
            known = ours(value) and callable(value) and not name.endswith("Error")
            found[f"{module}:{name}"] = arguments(value) if known else []
            if known and value.__module__ != module and "._" not in value.__module__:
                found[f"{value.__module__}:{name}"] = []
            for base in filter(ours, getattr(value, "__mro__", ())):
                for member in (member for member in vars(base) if not member.startswith("_")):
                    method = getattr(value, member)
                    found[f"{module}:{name}.{member}"] = (
                        arguments(method) if inspect.isroutine(method) and callable(method) else []
                    )
    return found


def resolve(name):
    module, path = name.split(":")
    return attrgetter(path)(import_module(module))


def printed(*args):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main(args)
    return text.getvalue()


def flags(command, *extra):
    lines = re.findall(r"^  (-.*?)(?:  |$)", printed(command, *extra, "--help"), re.MULTILINE)
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w.]*", " ".join(lines))))


def surface():
    from ckb_lightning.cli.configs import shipped_names

    commands = {command: flags(command) for command in COMMANDS}
    commands["fit --config regression"] = flags("fit", "--config", "regression")
    return {"python": python_api(), "flags": commands, "configs": shipped_names()}


if __name__ == "__main__":
    sections = (
        f'"{section}": {json.dumps(content)}'.replace(', "ckb_', ',\n"ckb_')
        for section, content in surface().items()
    )
    print("{" + ",\n".join(sections) + "}")
