"""How near each solver comes to the equilibrium over five seeds, and the noise at which it fails.

These are figures of quality. They do not depend on the machine's speed or load.
"""

import argparse
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from bench import report
from ctrlfast._cli.experiments import Experiments
from ctrlfast._util.table import format_table

SEEDS = range(5)
SOLVERS = ("gdmax", "exact")
NOISE_LEVELS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
LEAST_EDGE, GREATEST_COSINE = 2.0, 0.15


def over_seeds(
    game: str, solver: str, noise: float = 0.0, **schedule: int
) -> dict[str, np.ndarray]:
    """Each number of the game's table in `ctrlfast reproduce`, as an array over the seeds."""
    fits = (getattr(Experiments(solver, seed, schedule=schedule), game) for seed in SEEDS)
    rows = [fit(noise=noise)[1] for fit in fits]
    return {name: np.array([row[name] for row in rows], float) for name in rows[0]}


def spread(values: np.ndarray, form: str) -> str:
    least, median, greatest = (format(value, form) for value in np.quantile(values, [0, 0.5, 1]))
    return median if least == greatest else f"{median} ({least} to {greatest})"


def figure_1() -> str:
    rows = []
    for solver in SOLVERS:
        found = over_seeds("msp", solver)
        sizes = spread(abs(found["C"]), ".1e")
        rows.append([solver, spread(found["Q"], ".3f"), spread(found["cosine"], ".2g"), sizes])
    return format_table(["solver", "Q", "cosine", "size of C"], rows)


def figure_6() -> str:
    rows = []
    for solver, epochs in [("gdmax", 2), ("gdmax", 10), ("exact", None)]:
        found = over_seeds("ssp", solver, epochs=epochs or 1)
        form = ".3f" if epochs else ".9f"
        ratios = [spread(found[f"{end} ratio"], form) for end in ("least", "greatest")]
        rows.append([solver, epochs, *ratios, spread(abs(found["C"]), ".1e")])
    return format_table(["solver", "epochs", "least ratio", "greatest ratio", "size of C"], rows)


def noise_sweep() -> str:
    def cells(noise: float) -> Iterator[Any]:
        for game in ("msp", "ssp"):
            for solver in SOLVERS:
                found = over_seeds(game, solver, noise)
                edge, cosine = np.median(found["edge"]), np.median(found.get("held-out cosine", 0))
                text = f"{edge:.3g}, {cosine:.2f}" if game == "msp" else f"{edge:.3g}"
                yield text if edge >= LEAST_EDGE and cosine <= GREATEST_COSINE else f"**{text}**"

    header = ["noise", *(f"{game} {solver}" for game in ("MSP", "SSP") for solver in SOLVERS)]
    return format_table(header, [[noise, *cells(noise)] for noise in NOISE_LEVELS])


TABLES = {"seeds-1": figure_1, "seeds-6": figure_6, "noise": noise_sweep}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TABLES, help="make one table")
    parser.add_argument("--publish", action="store_true", help="write into docs/paper.md")
    args = parser.parse_args()
    # The sweep goes past the noise at which the exact solver warns that it has lost the subspaces.
    warnings.simplefilter("ignore", UserWarning)
    for name in [args.only] if args.only else TABLES:
        text = TABLES[name]()
        print(text, end="\n\n", flush=True)
        if args.publish and name == "noise":
            report.publish(f"paper-{name}", text, "paper.md")


if __name__ == "__main__":
    main()
