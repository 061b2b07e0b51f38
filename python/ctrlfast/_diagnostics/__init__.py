"""`ctrlfast check`, `bench` and `tune`. This file holds their arguments, and is light to import."""

import argparse
from collections.abc import Callable


def shape(text: str) -> tuple[int, ...]:
    """Sizes with commas between them. argparse names this function when it refuses a value."""
    return tuple(map(int, text.split(",")))


def add_commands(command: Callable[[str, str, str, str], argparse.ArgumentParser]) -> None:
    """Add the three commands. `command(name, summary, module, function)` makes a parser."""
    check = command("check", "test every backend against float64", "_diagnostics.check", "run")
    check.add_argument(
        "--only", default="", metavar="WORDS",
        help="only the rows that have these words, such as 'jax cuda'",
    )  # fmt: skip
    check.add_argument(
        "--timeout", type=float, default=90, metavar="SECONDS",
        help="when a route counts as hung (default: 90)",
    )  # fmt: skip

    bench = command("bench", "time a shape beside PyTorch and JAX", "_diagnostics.bench", "run")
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

    command("tune", "find and keep the best settings for this GPU", "_diagnostics.tune", "run")
