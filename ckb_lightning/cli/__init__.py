"""The ``ckb`` command. Heavy imports wait for a subcommand, so that help comes at once."""

import atexit
import errno
import gc
import io
import shlex
import sys
from collections.abc import Sequence
from importlib import import_module

from ckb_lightning import __version__
from ckb_lightning.cli.console import plain_messages
from ckb_lightning.core.errors import InputError, Stopped, suggestion
from ckb_lightning.core.spelling import settings_as_flags
from ckb_lightning.storage.shipped_configs import shipped_names

_COMMANDS = {
    "fit": "train on a labelled source and an unlabelled target",
    "validate": "score a checkpoint on held-out source data, and without labels",
    "test": "score a checkpoint on labelled target rows, with an interval",
    "predict": "write a checkpoint's predictions to a CSV file",
    "suggest": "list the target rows that are most worth labelling",
    "monitor": "check new data for drift, and estimate how well a checkpoint does on it",
    "export": "write a checkpoint as ONNX and as a torch.export program",
    "compare": "measure how far apart two data sets are",
    "benchmark": "run tasks x methods x seeds, and tabulate them",
}
#: The file of each command that is not in ``serving.py``.
_HOMES = {
    "fit": "training_commands",
    "validate": "training_commands",
    "benchmark": "training_commands",
    "compare": "compare_command",
}
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def program() -> None:
    """Run ``main`` as a process of its own, which may tune the garbage collector."""
    # torch's imports make a million objects that live to the end. Searching them for garbage, as
    # they load and again at exit, takes a fifth of a short command's time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    main()


def main(args: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if args is None else args)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected output may have a narrow encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not args or args[0] in ("-h", "--help", "--version"):
        print(__version__ if args == ["--version"] else _help())
        return
    try:
        if args[0] not in _COMMANDS:
            raise InputError(
                f"There is no command '{args[0]}'{suggestion(args[0], _COMMANDS)}. "
                f"Start with one of: {', '.join(_COMMANDS)}."
            )
        with plain_messages(), settings_as_flags():
            home = import_module(f"ckb_lightning.cli.{_HOMES.get(args[0], 'serving_commands')}")
            home.run_command(args[0], args[1:])
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except Stopped as stop:
        resume = "No checkpoint had been saved yet."
        if stop.checkpoint.is_file():
            resume = f"To go on: ckb fit --ckpt_path {shlex.quote(str(stop.checkpoint))}"
        print(f"\nStopped by {stop.cause.name}. {resume}", file=sys.stderr)
        raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        print(
            f"error: There is no room to write ({error.strerror}). Free some space. Files that "
            "were already saved are whole, and a fit goes on from its last.ckpt with --ckpt_path.",
            file=sys.stderr,
        )
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _help() -> str:
    import textwrap

    commands = "\n".join(f"  {name:<11}{purpose}" for name, purpose in _COMMANDS.items())
    configs = textwrap.fill(", ".join(shipped_names()), 88, initial_indent="  ")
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
{configs.replace(chr(10), chr(10) + "  ")}

Run 'ckb COMMAND --help' for a command's options."""
