"""The ``ckb`` command, which turns flags into one call of ``runs`` and prints the result.

This file picks the subcommand, and turns expected errors into a message and an exit status. A
subcommand's module is imported only when it runs, so that ``ckb --help`` does not wait for torch.
"""

import atexit
import errno
import gc
import io
import shlex
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from ckb_lightning import __version__
from ckb_lightning.cli.console import concise_warnings
from ckb_lightning.core.errors import InputError, Stopped
from ckb_lightning.core.phrases import did_you_mean
from ckb_lightning.core.spelling import settings_as_flags
from ckb_lightning.storage.shipped_configs import shipped_names


class _Command(NamedTuple):
    """A subcommand of ``ckb``.

    Attributes:
        module: The module of this package whose function ``run_command`` runs it.
        help: Its line in ``ckb --help``.
    """

    module: str
    help: str


_COMMANDS = {
    "fit": _Command("training_commands", "train on a labelled source and an unlabelled target"),
    "validate": _Command(
        "training_commands", "score a checkpoint on held-out source data, and without labels"
    ),
    "test": _Command(
        "serving_commands", "score a checkpoint on labelled target rows, with an interval"
    ),
    "predict": _Command("serving_commands", "write a checkpoint's predictions to a CSV file"),
    "suggest": _Command("serving_commands", "list the target rows that are most worth labelling"),
    "monitor": _Command(
        "serving_commands",
        "check new data for drift, and estimate how well a checkpoint does on it",
    ),
    "export": _Command(
        "serving_commands", "write a checkpoint as ONNX and as a torch.export program"
    ),
    "compare": _Command("compare_command", "measure how far apart two data sets are"),
    "benchmark": _Command("training_commands", "run tasks x methods x seeds, and tabulate them"),
}

#: The garbage collector runs after this many new objects, which is far more than by default.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
#: The exit status after a mistake in the input, or a full disk.
_ERROR_STATUS = 2
#: The exit status after Ctrl-C. It is the shell's: 128 plus the number of SIGINT.
_INTERRUPTED_STATUS = 130
#: The error numbers for a full disk, a full quota, and a file that is too large.
_NO_ROOM_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
#: The help's list of configs is wrapped at this many characters.
_HELP_WIDTH = 88


def program() -> None:
    """Run ``main`` as the installed command, which owns its process and may tune the collector."""
    # torch's imports make a million objects that live to the end. Searching them for garbage, as
    # they load and again at exit, takes a fifth of a short command's time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # The collection at exit then skips every existing object.
    main()


def main(args: Sequence[str] | None = None) -> None:
    """Run the ``ckb`` command.

    Args:
        args: The words after ``ckb``. By default they are the process's own arguments.

    Raises:
        SystemExit: With status 2 after a mistake in the input or a full disk, and with the shell's
            status for the signal after Ctrl-C or SIGTERM.
    """
    if args is None:
        args = sys.argv[1:]
    args = list(args)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected output may have a narrow encoding.
        sys.stdout.reconfigure(errors="backslashreplace")

    if args == ["--version"]:
        print(__version__)
        return
    # --version comes this far only if more words follow it, and then gets the help.
    if not args or args[0] in ("-h", "--help", "--version"):
        print(_help_text())
        return

    try:
        _run_subcommand(args[0], args[1:])
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(_ERROR_STATUS) from None
    except Stopped as stop:  # A signal has ended a fit. This is a SystemExit with its own status.
        # ``cause`` is the signal, and ``checkpoint`` is where the fit saves, if it got that far.
        print(f"\nStopped by {stop.cause.name}. {_resume_advice(stop)}", file=sys.stderr)
        raise
    except OSError as error:
        if error.errno not in _NO_ROOM_ERRNOS:
            raise
        print(
            f"error: There is no room to write ({error.strerror}). Free some space. Files that "
            "were already saved are whole, and a fit goes on from its last.ckpt with --ckpt_path.",
            file=sys.stderr,
        )
        raise SystemExit(_ERROR_STATUS) from None
    except KeyboardInterrupt:
        raise SystemExit(_INTERRUPTED_STATUS) from None


def _run_subcommand(name: str, args: list[str]) -> None:
    """Import a subcommand's module and run it, with messages in the command line's style."""
    if name not in _COMMANDS:
        raise InputError(
            f"There is no command '{name}'{did_you_mean(name, _COMMANDS)}. "
            f"Start with one of: {', '.join(_COMMANDS)}."
        )
    # Each warning is then one line, and messages spell a setting as its flag.
    with concise_warnings(), settings_as_flags():
        module = import_module(f"ckb_lightning.cli.{_COMMANDS[name].module}")
        module.run_command(name, args)


def _resume_advice(stop: Stopped) -> str:
    """Return the sentence that says how to continue a fit that a signal has ended."""
    if not stop.checkpoint.is_file():
        return "No checkpoint had been saved yet."
    return f"To go on: ckb fit --ckpt_path {shlex.quote(str(stop.checkpoint))}"


def _help_text() -> str:
    """Return what ``ckb --help`` prints, with the names of the configs that the package ships."""
    import textwrap

    commands = "\n".join(f"  {name:<11}{command.help}" for name, command in _COMMANDS.items())
    config_lines = textwrap.wrap(", ".join(shipped_names()), _HELP_WIDTH, initial_indent="  ")
    configs = "\n  ".join(config_lines)
    return f"""usage: ckb COMMAND [options]

Unsupervised domain adaptation with the Conditional Kernel Bures distance.

commands:
{commands}

examples:
  ckb fit --config quickstart
  ckb fit --data.source LABELLED --data.target UNLABELLED
  ckb fit --init_from last.ckpt --data.target NEW
  ckb predict --ckpt_path last.ckpt --data.target NEW --output predictions.csv
  ckb monitor --ckpt_path last.ckpt --data.target NEW --by date --output monitor

--config takes a file or one of these names. Later ones override earlier ones:
{configs}

Run 'ckb COMMAND --help' for a command's options."""
