"""The `fairprune` command: its list of subcommands, and its exit codes."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import fairprune_hub as fairprune
from fairprune_hub.cli import editing, measuring
from fairprune_hub.cli.help import CommandWithExamples
from fairprune_hub.environment import QUIET_LIBRARIES
from fairprune_hub.errors import FairpruneError, NothingHelps
from fairprune_hub.publish.wording import printable

COMMANDS: dict[str, Callable[..., None]] = {
    "audit": measuring.audit,
    "run": editing.run,
    "compare": measuring.compare,
    "evaluate": measuring.evaluate,
    "verify": editing.verify,
    "push": editing.push,
    "apply": editing.apply,
    "score": measuring.score,
    "map": measuring.map_bias,
    "sweep": measuring.sweep,
    "space": editing.space,
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _name, _command in COMMANDS.items():
    app.command(_name, cls=CommandWithExamples, short_help=(_command.__doc__ or "").partition("\n")[0])(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fairprune-hub {fairprune.__version__}")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Find a language model's bias, lower it without training, and show the evidence.

    Start with `audit`, then `run`. Each command's --help has an example.
    """


def main() -> None:
    atexit.register(gc.freeze)  # Or Python spends a second on collecting what the system is about to free.
    for name, value in QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows is cp1252, which lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if os.environ.get("RANK", "0") != "0":  # Under `accelerate launch`, one process reports.
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    try:
        app()
    except FairpruneError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(3 if isinstance(error, NothingHelps) else 1)
