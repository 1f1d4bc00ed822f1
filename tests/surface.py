"""What the manual promises, as plain data."""

import contextlib
import io
import re

from ckb_lightning.cli import main
from tests.helpers import ROOT

COMMANDS = ("fit", "validate", "test", "predict", "suggest", "export", "compare", "benchmark")
COMMANDS += ("monitor",)


def printed(*args):
    """Return what a ``ckb`` command prints."""
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main(args)
    return text.getvalue()


def flags(command, *extra):
    """Return the flags in a command's help."""
    lines = re.findall(r"^  (-.*?)(?:  |$)", printed(command, *extra, "--help"), re.MULTILINE)
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w.]*", " ".join(lines))))


def configs():
    """Return the names of the configs in ``ckb --help``."""
    return printed("--help").split("earlier ones:")[1].split("Run '")[0].replace(",", " ").split()


def as_printed(call):
    """Return a signature of the reference as Python prints it: on one line, in single quotes."""
    unwrapped = call.replace("(\n    ", "(").replace(",\n)", ")").replace("\n    ", " ")
    return unwrapped.replace('"', "'")


def reference():
    """Return the signature of each name in the API reference, or None if it has none."""
    signatures = {}
    for section in (ROOT / "docs/api.md").read_text("utf-8").split("\n## ")[1:]:
        module = section.split()[0]
        for title, call in re.findall(r"^###+ (.*)\n\n(?:```py\n([^`]*)\n```)?", section, re.M):
            name = title.replace("\\", "")
            signatures[f"{module}:{name}"] = as_printed(call).removeprefix(name) or None
    return signatures


def surface():
    """Return the flags, configs and signatures that a release stores in ``surface.json``."""
    commands = {command: flags(command) for command in COMMANDS}
    return {"flags": commands, "configs": configs(), "reference": reference()}
