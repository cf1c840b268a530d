"""The `certgap` command. It imports nothing heavy until it knows what is asked."""

import argparse
import gc
import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from certgap import __version__
from certgap.errors import InputError, one_line

LIGHTNING_COMMANDS = {
    "fit": "train a model",
    "validate": "run the cheap validation of a checkpoint",
    "test": "certify a model, attack it, and measure the gap",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake ends in one line and status 2."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # help and tables have Greek letters, which a console may not
    try:
        _dispatch(arguments)
    except (InputError, OSError) as error:
        # A loader's worker re-raises with its traceback inside the message.
        message = str(error).rpartition(f"{InputError.__module__}.InputError: ")[2]
        print(f"certgap: error: {one_line(ValueError(message), 1000)}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _dispatch(arguments: list[str]) -> None:
    if arguments and arguments[0] in LIGHTNING_COMMANDS:
        with _importing():
            from certgap.cli.lightning import run
        run(arguments)
        return
    options = _parser().parse_args(arguments)
    if options.command == "demo":
        with _importing():
            from certgap.cli.demo import demo
        demo(options.output_dir)
    else:
        from certgap.reporting import export, load_run, write_report
        from certgap.reporting.export import WARNINGS

        if lone := [group[0] for group in options.name if len(group) < 2]:
            raise InputError(f"--name {lone[0]} must be followed by its runs")
        runs = [load_run(path) for path in options.runs]
        runs += [load_run(path, name) for name, *paths in options.name for path in paths]
        print(f"Report: {write_report(runs, options.output)}")
        if options.export:
            print(f"Tables, figures and logs: {(folder := export(runs, options.export))}")
            print((folder / WARNINGS).read_text("utf-8"), end="", file=sys.stderr)


@contextmanager
def _importing() -> Iterator[None]:
    """Hide PyTorch's million lasting objects from the garbage collector, which would spend seconds on them."""
    if "torch" in sys.modules:  # another program has called `main`, and the objects are its own
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="certgap", description="Train certifiably robust image classifiers, certify them and attack them."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="train, certify and attack a small MNIST model")
    demo.add_argument("--output_dir", type=Path, default=Path("runs/demo"), help="default: %(default)s")
    for name, summary in LIGHTNING_COMMANDS.items():
        commands.add_parser(name, help=summary)
    report = commands.add_parser("report", help="write one HTML page about a run, or a study of runs and logs")
    report.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="a run folder, or a certification log")
    report.add_argument(
        "--name",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "RUN"),
        help="further runs, under a name of your own; give it once for each name",
    )
    report.add_argument("--output", type=Path, default=Path("report.html"), metavar="FILE", help="default: %(default)s")
    report.add_argument("--export", type=Path, metavar="DIR", help="also write tables, figures, records and logs here")
    return parser
