"""The games between networks on full MNIST: `python -m bench.networks --mnist FOLDER`.

Times are CPU seconds on one thread. A missed requirement ends the run with status 1.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

import ctrlfast as cf
from bench import report

PAPER, DEFAULTS = "CTRL-SG, the paper's schedule", "CTRL-SG, defaults"
PAPER_SCHEDULE: dict[str, Any] = {
    "batch_size": 200,
    "epochs": 1,
    "warmup_epochs": 0,
    "decoder_steps": 200,
    "encoder_lr": 1e-2,
    "decoder_lr": 1e-3,
}
HEADER = ["Fit", "CPU seconds", "Accuracy", "Cross-class cosine", "Q", "C", "Pixel error"]
SHOWN = 16


class Result(NamedTuple):
    seconds: float
    accuracy: float
    cosine: float
    Q: float
    C: float
    pixel_error: float
    decoded: np.ndarray

    def cells(self) -> list[str]:
        formats = (".0f", ".1%", ".3f", ".1f", ".2f", ".3f")
        return [format(value, spec) for value, spec in zip(self[:-1], formats, strict=True)]


def run(model: Any, train: tuple[np.ndarray, np.ndarray], X: np.ndarray, y: np.ndarray) -> Result:
    """Fit a model, and measure it on the held-out rows X."""
    start = time.process_time()
    model.fit(*train)
    seconds = time.process_time() - start
    Z = model.transform(X)
    decoded = model.inverse_transform(Z)
    return Result(
        seconds,
        model.score(X, y),
        cf.metrics.cross_class_cosine(Z, y, max_rows=None),
        cf.rate_reduction(Z, y, eps_sq=model.eps_sq),
        -cf.rate_distance(Z, model.transform(decoded), y, eps_sq=model.eps_sq),
        float(np.sqrt(np.mean((decoded - X) ** 2))),
        decoded[:SHOWN],
    )


def missed(paper: Result, defaults: Result) -> list[str]:
    requirements = {
        "the paper's schedule is 90% accurate": paper.accuracy >= 0.90,
        "the defaults are 96% accurate": defaults.accuracy >= 0.96,
        "their cosine is at most 0.02": defaults.cosine <= 0.02,
        "they take no more time than the paper's schedule": defaults.seconds <= paper.seconds,
        "their |C| is no larger": abs(defaults.C) <= abs(paper.C),
    }
    return [name for name, met in requirements.items() if not met]


def draw(strips: dict[str, np.ndarray]) -> Figure:
    """One strip of images per model, each on the grey scale of the originals."""
    figure = Figure(figsize=(10, 0.95 * len(strips)), layout="constrained")
    for ax, (name, images) in zip(figure.subplots(len(strips)), strips.items(), strict=True):
        ax.imshow(np.hstack(images.reshape(-1, 28, 28)), cmap="gray_r", vmin=0, vmax=1)
        ax.set(xticks=[], yticks=[])
        ax.set_title(name, loc="left", fontsize="medium")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mnist", type=Path, required=True, help="the folder of its IDX files")
    parser.add_argument("--out", type=Path, default=Path(), help="a folder for the picture")
    parser.add_argument("--save", action="store_true", help="also save the models there")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--publish", action="store_true", help="write table and picture in docs/")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    train, test = (cf.datasets.load_mnist(arguments.mnist, split) for split in ("train", "test"))
    torch.set_num_threads(1)
    cf.set_num_threads(1)
    models = {
        PAPER: ("sg-paper", cf.CTRLSG(**PAPER_SCHEDULE)),
        DEFAULTS: ("sg-default", cf.CTRLSG()),
        "CTRL, defaults": ("ctrl-default", cf.CTRL()),
    }
    results = {}
    for name, (stem, model) in models.items():
        with threadpool_limits(1):
            results[name] = run(model.set_params(random_state=arguments.seed), train, *test)
        print(name, *results[name].cells(), sep="  ", file=sys.stderr, flush=True)
        if arguments.save:
            cf.save(model, arguments.out / f"{stem}.ctrl")

    table = report.table(HEADER, ([name, *result.cells()] for name, result in results.items()))
    print(table)
    strips = {"Test images": test[0][:SHOWN]} | {name: r.decoded for name, r in results.items()}
    folder = report.DOCS / "images" if arguments.publish else arguments.out
    draw(strips).savefig(folder / "mnist-decoded.png", dpi=75)
    if arguments.publish:
        note = f"One thread: {report.processor()}, PyTorch {torch.__version__}."
        report.publish("networks-mnist", f"{table}\n\n{note}", "networks.md")
    if failures := missed(results[PAPER], results[DEFAULTS]):
        sys.exit(f"Missed: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
