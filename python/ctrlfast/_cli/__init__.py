"""The `ctrlfast` command: its arguments, and how it reports errors."""

import argparse
import contextlib
import io
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, TextIO

import ctrlfast
from ctrlfast._io.saving import ESTIMATORS

_DATA_HELP = (
    "samples in a text table, a Parquet file or folder, or a .npy, .npz, .mat, HDF5, safetensors, "
    ".pt or IDX file; FILE:NAME picks one of several arrays"
)
_LABELS_HELP = (
    "one label per sample, in any such file or a text file (default: the array y in DATA)"
)
_OUT_HELP = ".npy, .npz, .mat, .csv, .tsv or .parquet"
_EXPECTED_ERRORS = (ValueError, TypeError, OSError, ImportError, MemoryError, RuntimeError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say("error", f"{message} (see {self.prog} --help)")
        self.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # labels need not fit the locale
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            try:
                args = _build_parser().parse_args(argv)
                # Imported late, so that --help need not wait for scikit-learn.
                return pkgutil.resolve_name(f"ctrlfast.{args.run}")(args) or 0
            finally:
                _write(sys.stdout, "")
        except KeyboardInterrupt:
            _say("error", "interrupted")
            return 130
        except BrokenPipeError:  # the reader has had enough, as `head` does
            return 1
        except _EXPECTED_ERRORS as error:
            if isinstance(error, OSError) and error.filename:
                _say("error", f"{error.filename}: {error.strerror}")
            else:
                _say("error", str(error) or type(error).__name__)
            return 1


def _say(level: str, message: Any) -> None:
    line = " ".join(part.strip() for part in str(message).splitlines())
    with contextlib.suppress(OSError):
        _write(sys.stderr, f"ctrlfast: {level}: {line}\n")


def _write(stream: TextIO | None, text: str) -> None:
    """Write and flush. What cannot be written is dropped, or Python would fail on it at exit."""
    if stream is None:
        return
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ctrlfast", description=ctrlfast.__doc__)
    parser.add_argument("--version", action="version", version=f"ctrlfast {ctrlfast.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, run: str = "") -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.set_defaults(run=run or f"_cli.commands:{name}")
        return own

    fit = command("fit", "fit a model and save it")
    _add_data(fit, _LABELS_HELP)
    fit.add_argument("-o", "--out", type=Path, required=True, metavar="FILE", help="the model")
    fit.add_argument(
        "-m", "--model", choices=ESTIMATORS, default="CTRLMSP", metavar="CLASS",
        help=f"{', '.join(ESTIMATORS)} (default: CTRLMSP)",
    )  # fmt: skip
    fit.add_argument("-d", "--n-components", type=int, metavar="N", help="the size of a code")
    _add_settings(fit, "eps_sq=0.5")

    transform = command("transform", "encode, decode, classify or score")
    transform.add_argument("model", type=Path, metavar="MODEL")
    _add_data(transform, None)
    _add_output(transform)
    # A method of the model, the name of its result in a file, and that result in words.
    transform.set_defaults(result=("transform", "Z", "codes"))
    add = transform.add_mutually_exclusive_group().add_argument
    for flag, *result in [
        ("--inverse", "inverse_transform", "X", "rows decoded from the codes in DATA"),
        ("--predict", "predict", "y", "each row's class or cluster"),
        ("--proba", "predict_proba", "P", "each row's probability of every class"),
        ("--log-odds", "decision_function", "odds", "each row's log-odds of every class"),
        ("--score", "score_samples", "score", "each row's score, which is low for outliers"),
    ]:
        add(flag, action="store_const", const=result, dest="result", help=f"write {result[2]}")

    evaluate = command("evaluate", "measure a model and draw plots")
    evaluate.add_argument("model", type=Path, metavar="MODEL")
    _add_data(evaluate, _LABELS_HELP)
    _add_folder(evaluate, "report")

    cluster = command("cluster", "find subspaces without labels")
    _add_data(cluster, "true labels, which only measure the result")
    _add_output(cluster)
    cluster.add_argument(
        "-k", "--n-clusters", type=_count, metavar="K", help="their number (default: found)"
    )
    _add_settings(cluster, "n_neighbors=10")
    cluster.add_argument("--save", type=Path, metavar="MODEL", help="also save the model")
    cluster.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the clusters: .png, .svg or .pdf"
    )

    demo = command("demo", "run the paper's Figure 1, and fit digits", "_cli.demo:run")
    _add_folder(demo, "demo")
    _add_gpu(demo)

    info = command("info", "describe this installation, or a model")
    info.add_argument("model", type=Path, nargs="?", metavar="MODEL")

    check = command("check", "test every backend against float64", "_diagnostics:run")
    check.add_argument(
        "--only", default="", metavar="WORDS",
        help="only the rows that have these words, such as 'jax cuda'",
    )  # fmt: skip
    check.add_argument(
        "--timeout", type=float, default=90, metavar="SECONDS",
        help="when a route counts as hung (default: 90)",
    )  # fmt: skip

    bench = command("bench", "time a shape beside PyTorch and JAX", "_diagnostics:run")
    bench.add_argument(
        "--shape", type=shape, metavar="BATCH,N,D", help="default: the standard shapes"
    )
    bench.add_argument("--classes", type=int, metavar="K", help="time the rate reduction")
    bench.add_argument(
        "--normalize", action="store_true", help="time the whole step, from rows of any length"
    )
    bench.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    bench.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    bench.add_argument("--eps-sq", type=float, default=0.5, metavar="X", help="default: 0.5")
    bench.add_argument("--threads", type=int, default=1, metavar="N", help="CPU cores (default: 1)")
    bench.add_argument(
        "--input", dest="library", choices=["numpy", "cupy", "torch", "jax"],
        help="time only this library's arrays",
    )  # fmt: skip
    bench.add_argument(
        "--quick", action="store_true", help="leave out the reference and the usual losses"
    )
    bench.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS",
        help="when to give up on a measurement (default: 120)",
    )  # fmt: skip
    bench.add_argument("--json", action="store_true", help="print JSON in place of the table")

    command("tune", "find and keep the best settings for this GPU", "_diagnostics:run")

    reproduce = command("reproduce", "make the paper's figures", "_cli.reproduce:run")
    add = reproduce.add_argument
    add("figures", nargs="+", type=int, choices=range(1, 11), metavar="FIGURE", help="1 to 10")
    add(
        "--solver", choices=("gdmax", "exact"), default="gdmax",
        help="the paper's schedule (default), or the exact equilibrium of the linear games",
    )  # fmt: skip
    _add_folder(reproduce, "figures")
    add(
        "--mnist", type=Path, metavar="FOLDER",
        help="MNIST's IDX files, for Figures 3 to 5 (default: a download, cached)",
    )  # fmt: skip
    add("--seed", type=_count, default=0, help="of the data and the models (default: 0)")
    add("--epochs", type=int, help="in place of the paper's number")
    add("--decoder-steps", type=int, help="in place of the paper's number")
    return parser


def _add_data(parser: argparse.ArgumentParser, labels: str | None) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    parser.set_defaults(labels=None, keep=[])
    if labels:
        parser.add_argument("labels", nargs="?", metavar="LABELS", help=labels)
    axis = parser.add_mutually_exclusive_group()
    axis.add_argument(
        "--transpose", action="store_const", const=-1, dest="sample_axis",
        help="samples lie along DATA's last axis, as columns",
    )  # fmt: skip
    axis.add_argument(
        "--sample-axis", type=int, metavar="N", help="samples lie along this axis (default: 0)"
    )
    _add_gpu(parser)
    add = parser.add_argument_group("tables").add_argument
    add("--label", metavar="COLUMN", help="the column of the labels, which is no feature")
    add(
        "--drop", action="append", default=[], metavar="COLUMN",
        help="leave out a column, by name, position or pattern (meta_*); repeat it for more",
    )  # fmt: skip
    add("--sep", type=_character, metavar="CHAR", help="the separator, or tab (default: found)")
    add("--decimal", choices=".,", default=".", metavar="CHAR", help="the decimal mark: . or ,")
    add("--skip-rows", type=_count, default=0, metavar="N", help="lines above the header")
    add(
        "--header", action=argparse.BooleanOptionalAction,
        help="whether the first row names the columns (default: unless it holds numbers)",
    )  # fmt: skip
    add("--no-quotes", action="store_false", dest="quotes", help="double quotes are plain text")
    add("--encoding", metavar="NAME", help="such as cp1252 (default: UTF-8, or marked UTF-16)")


def _add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="FILE", help=_OUT_HELP)
    parser.add_argument(
        "--keep", action="append", default=[], metavar="COLUMN",
        help="copy a column, such as ids or text, into the table written; repeat it for more",
    )  # fmt: skip


def _add_settings(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument(
        "-s", "--set", action="append", default=[], metavar="NAME=VALUE",
        help=f"a parameter of the class, such as {example}; repeat it for more",
    )  # fmt: skip


def shape(text: str) -> tuple[int, ...]:
    """Sizes with commas between them. argparse names this function when it refuses a value."""
    return tuple(map(int, text.split(",")))


def _character(text: str) -> str:
    text = "\t" if text in ("tab", "\\t") else text
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"{text!r} is not one character, such as ; or tab")
    return text


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _add_gpu(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", action="store_true", help="work on the GPU, through CuPy")


def _add_folder(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "-o", "--out", type=Path, default=Path(default), metavar="FOLDER",
        help=f"where the plots go (default: {default})",
    )  # fmt: skip
