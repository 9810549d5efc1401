"""Implements the command line. It imports torch only for `demo`."""

import argparse
import importlib.util
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from . import __version__
from ._data import debug
from ._data.formats import for_the_console
from ._history import Run
from ._render import whole_text
from ._report import Report, load
from ._run import NoScript, RunOptions, run_script
from ._store import read_fixes
from ._story import story_of

_WITH_A_VALUE = ("--output", "--from-step", "--step", "--fix", "--tensorboard")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"nantrace: {message}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="nantrace", description="Find where a training step's inf or NaN was born.")
    parser.add_argument("--version", action="version", version=f"nantrace {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = _script_parser(
        commands,
        "run",
        "[OPTIONS]",
        "run a script, and stop it before an inf or NaN corrupts the model",
    )
    run.add_argument("--from-step", metavar="N", type=_step, help="trace every step from N on as it runs")
    stopping = run.add_mutually_exclusive_group()
    stopping.add_argument("--strict", action="store_true", help="stop at the first inf or NaN that gets a report")
    stopping.add_argument("--keep-going", action="store_true", help="report failures, but do not stop the script")
    run.add_argument("--rescue", action="store_true", help="drop a bad step and continue; fix an overflow that repeats")
    run.add_argument(
        "--fix", metavar="PATH", type=_path, help="apply the verified precision fixes from a report or folder"
    )
    run.add_argument(
        "--pdb", action="store_true", help="open the debugger at the line where the first failure was born"
    )
    run.add_argument(
        "--snapshot",
        action=argparse.BooleanOptionalAction,
        help=(
            "save the weights with the first report, at any size; by default they are saved only when the script is "
            "stopped, up to 2 GiB"
        ),
    )
    run.add_argument(
        "--tensorboard", metavar="DIR", type=_path, help="also write the run's history to DIR, for TensorBoard"
    )
    compare = _script_parser(commands, "compare", "[--step N]", "compare one step of a script with fp32")
    compare.add_argument(
        "--step",
        metavar="N",
        type=_step,
        default=3,
        help="compare the first applied update from step N on; default: %(default)s",
    )
    show = commands.add_parser("show", help="print or redraw a saved report, or summarize a run")
    show.add_argument("path", metavar="PATH", type=_path, help="a .json report, or a run's folder of them")
    show.add_argument("-o", "--output", metavar="FILE", help="also write it as .svg, .html or .json")
    demo = commands.add_parser("demo", help="trace a small fp16 model that overflows")
    demo.add_argument("-o", "--output", metavar="FILE", default="nantrace-demo.svg", help="default: %(default)s")
    return parser


def _script_parser(commands: Any, name: str, options: str, purpose: str) -> argparse.ArgumentParser:
    usage = f"nantrace {name} [-o DIR] {options} (SCRIPT | -m MODULE | COMMAND) [ARGS]"
    parser: argparse.ArgumentParser = commands.add_parser(name, usage=usage, prog=f"nantrace {name}", help=purpose)
    parser.add_argument("-o", "--output", metavar="DIR", type=_path, default="nan-reports", help="default: %(default)s")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run SCRIPT as a module, like python -m")
    parser.add_argument(
        "script", metavar="SCRIPT", help="a script, or a command on the PATH; all later arguments are passed to it"
    )
    return parser


def _options(given: argparse.Namespace) -> RunOptions:
    folder = str(given.output.absolute())
    if given.command == "compare":
        return RunOptions(folder, compare_from=given.step)
    if given.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise ValueError("--tensorboard needs the tensorboard package. Install it with `pip install tensorboard`.")
    return RunOptions(
        folder,
        given.from_step,
        given.keep_going,
        given.rescue,
        given.strict,
        given.snapshot,
        tensorboard=given.tensorboard and str(given.tensorboard.absolute()),
        fixes=read_fixes(given.fix) if given.fix else {},
        pdb=given.pdb,
    )


def _step(text: str) -> int:
    if not (digits := text.replace(",", "").replace("_", "")).isdecimal():
        raise argparse.ArgumentTypeError(f"it must be a whole number of steps, 0 or more, not {text!r}")
    return int(digits)


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Ours, and the script's, which argparse would take `--` out of."""
    if arguments[:1] not in (["run"], ["compare"]):
        return arguments, []
    for at, word in enumerate(arguments):
        before = arguments[at - 1]
        is_a_value = before == "-o" or (len(before) > 2 and any(option.startswith(before) for option in _WITH_A_VALUE))
        if at and not word.startswith("-") and not is_a_value:
            return arguments[: at + 1], arguments[at + 1 :]
    return arguments, []


def main(arguments: Sequence[str] | None = None) -> int:
    ours, theirs = _split(list(sys.argv[1:] if arguments is None else arguments))
    parser = _parser()
    given = parser.parse_args(ours)
    if given.command == "run" and given.strict and given.rescue:
        parser.error("--strict stops at the first failure, so --rescue would never act. Give one of them")
    if given.command in ("run", "compare"):
        try:
            debug.read_environment()
            options = _options(given)
        except (OSError, ValueError) as error:
            parser.exit(2, f"nantrace: {error}\n")
        try:
            return run_script(given.script, given.is_module, theirs, options)
        except NoScript as error:
            print(f"nantrace: {error}", file=sys.stderr)
            return 2
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a module's name may not fit the terminal's encoding
    try:
        if given.command == "demo":
            warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # torch's; the demo needs no NumPy
            from ._demo import run

            shown: Report | Run = run()
        elif given.path.is_dir():
            lines, shown = story_of(given.path)
            _say("\n".join(lines))
        else:
            shown = load(given.path)
        _say(for_the_console(whole_text(shown._diagnosis)) if isinstance(shown, Report) else shown)
        if given.output:
            shown.save(given.output)
            _say(f"Wrote {given.output}")
    except (OSError, ValueError) as error:
        print(f"nantrace: {error}", file=sys.stderr)
        return 2
    return 0


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _say(text: object) -> None:
    """Prints the text. A closed pipe, as with `head`, is not an error, and must not prevent the output file."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
