"""The `ctrlfast` command: its arguments, and how it reports errors."""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import ctrlfast
from ctrlfast import _diagnostics, _reproduce
from ctrlfast._saving import ESTIMATORS

_DATA_HELP = "rows in a .npy, .npz, .mat or IDX file; FILE:NAME picks one of several arrays"
_LABELS_HELP = "one label per row (default: the array y in DATA's file)"
_EXPECTED_ERRORS = (ValueError, TypeError, OSError, ImportError, MemoryError, RuntimeError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say("error", f"{message} (see {self.prog} --help)")
        self.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = _build_parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            # Imported late, so that --help need not wait for scikit-learn.
            module, function = args.run
            status = getattr(importlib.import_module(f"ctrlfast.{module}"), function)(args)
        except KeyboardInterrupt:
            _say("error", "interrupted")
            return 130
        except _EXPECTED_ERRORS as error:
            if isinstance(error, OSError) and error.filename:
                _say("error", f"{error.filename}: {error.strerror}")
            else:
                _say("error", str(error) or type(error).__name__)
            return 1
    return status or 0


def _say(level: str, message: Any) -> None:
    print(f"ctrlfast: {level}:", *str(message).split(), file=sys.stderr)


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ctrlfast", description=ctrlfast.__doc__)
    parser.add_argument("--version", action="version", version=f"ctrlfast {ctrlfast.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, *run: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.set_defaults(run=run)
        return own

    fit = command("fit", "fit a model and save it", "_cli.commands", "fit")
    _add_data(fit, labels=True)
    fit.add_argument("-o", "--out", type=Path, required=True, metavar="FILE", help="the model")
    fit.add_argument(
        "-m", "--model", choices=ESTIMATORS, default="CTRLMSP", metavar="CLASS",
        help=f"{', '.join(ESTIMATORS)} (default: CTRLMSP)",
    )  # fmt: skip
    fit.add_argument("-d", "--n-components", type=int, metavar="N", help="the size of a code")
    fit.add_argument(
        "-s", "--set", action="append", default=[], metavar="NAME=VALUE",
        help="a parameter of the class, such as eps_sq=0.5; repeat it for more",
    )  # fmt: skip

    transform = command("transform", "encode, decode or classify", "_cli.commands", "transform")
    transform.add_argument("model", type=Path, metavar="MODEL")
    _add_data(transform, labels=False)
    transform.add_argument(
        "-o", "--out", type=Path, required=True, metavar="FILE", help=".npy, .npz or .mat"
    )
    method = transform.add_mutually_exclusive_group()
    method.add_argument("--inverse", action="store_true", help="DATA holds codes: decode them")
    method.add_argument("--predict", action="store_true", help="write each row's class")

    evaluate = command("evaluate", "measure a model and draw plots", "_cli.commands", "evaluate")
    evaluate.add_argument("model", type=Path, metavar="MODEL")
    _add_data(evaluate, labels=True)
    _add_folder(evaluate, "report")

    demo = command("demo", "run the paper's Figure 1, and fit digits", "_cli.demo", "run")
    _add_folder(demo, "demo")
    _add_gpu(demo)

    info = command("info", "describe this installation, or a model", "_cli.commands", "info")
    info.add_argument("model", type=Path, nargs="?", metavar="MODEL")

    _diagnostics.add_commands(command)
    _reproduce.add_arguments(command("reproduce", "make the paper's figures", "_reproduce", "run"))
    return parser


def _add_data(parser: argparse.ArgumentParser, labels: bool) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    if labels:
        parser.add_argument("labels", nargs="?", metavar="LABELS", help=_LABELS_HELP)
    parser.add_argument(
        "--transpose", action="store_true", help="samples lie along DATA's last axis, as columns"
    )
    _add_gpu(parser)


def _add_gpu(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", action="store_true", help="work on the GPU, through CuPy")


def _add_folder(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "-o", "--out", type=Path, default=Path(default), metavar="FOLDER",
        help=f"where the plots go (default: {default})",
    )  # fmt: skip
