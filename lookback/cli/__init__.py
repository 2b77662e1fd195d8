"""The `lookback` command. `main` parses it, and each subcommand has a module."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import lookback
from lookback.cli import convert, export, record, show, verify
from lookback.cli.stop_signals import Stopped, on_stop, stop
from lookback.text import printable


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line of printable text, with a hint."""

    def error(self, message: str) -> NoReturn:
        is_dashed = message == "argument --index: expected one argument"
        hint = "write a negative slice as --index=-4:" if is_dashed else f"see {self.prog} --help"
        self.exit(2, f"{self.prog}: error: {printable(message)} ({hint})\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    parser = _Parser(prog="lookback", description="Record, check and look at reinforcement learning data.")
    parser.add_argument("--version", action="version", version=f"lookback {lookback.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{record,show,verify,convert,export}")
    record.add_arguments(commands.add_parser("record", help="play a random policy, and list its episodes"))
    show.add_arguments(commands.add_parser("show", help="look at a saved file, a dataset or another tool's data"))
    verify.add_arguments(commands.add_parser("verify", help="check that a saved file or a dataset is whole"))
    convert.add_arguments(commands.add_parser("convert", help="make a dataset from a file or a folder"))
    export.add_arguments(commands.add_parser("export", help="write episodes as Parquet, or for Minari or LeRobot"))
    options = parser.parse_args(argv)
    try:
        with on_stop(stop):
            status: int = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `lookback show ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt as interrupt:
        return interrupt.status if isinstance(interrupt, Stopped) else 130
    except (OSError, ImportError, LookupError, MemoryError, TypeError, ValueError) as error:
        message = str(error.args[0]) if isinstance(error, KeyError) else str(error)
        print(f"lookback {options.command}: error: {printable(' '.join(message.split()))}", file=sys.stderr)
        return 1
    return status
