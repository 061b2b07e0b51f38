"""A model's measures as text and pictures, and writing them to a folder."""

import contextlib
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import is_clusterer
from sklearn.decomposition import PCA

from ctrlfast import compression, metrics, plots
from ctrlfast._arrays import Array, to_host
from ctrlfast._data.rows import take_rows
from ctrlfast._util.atomic import atomic_write
from ctrlfast._util.extras import require
from ctrlfast._util.table import format_table

# Functions that draw, by the name of the file that each goes to.
Pictures = dict[str, Callable[[], Any]]

_IMAGES_SHOWN = 12
_PCA_ROWS = 4000


def measure(model: Any, X: Array, y: Any, sample_shape: tuple[int, ...]) -> tuple[str, Pictures]:
    """The report on any of ctrlfast's models. Samples that are images are also shown decoded."""
    if is_clusterer(model):
        return _measure_clusters(model, X, y)
    if hasattr(model, "code_length_"):
        text, pictures = _measure_compression(model, X)
    else:
        report = metrics.evaluate(model, X, y)
        text, pictures = str(report), {"report": lambda: plots.report(report)}
        if any(len(series) > 1 for series in model.history_.values()):
            pictures["history"] = lambda: plots.history(model.history_)
    if len(sample_shape) == 2:
        # Spread over the file, which is often sorted by class.
        shown = take_rows(X, slice(None, None, math.ceil(X.shape[0] / _IMAGES_SHOWN)))
        decoded = model.inverse_transform(model.transform(shown))
        pictures["decoded"] = lambda: plots.decoded(shown, decoded, shape=sample_shape)
    return text, pictures


def _measure_clusters(model: Any, X: Array, y: Any) -> tuple[str, Pictures]:
    figures = [("rows", X.shape[0]), ("mean score", float(model.score_samples(X).mean()))]
    if y is not None:
        figures.append(("accuracy", metrics.clustering_accuracy(y, model.predict(X))))
    text = f"{model.summary()}\n\n{format_table(('measure', 'value'), figures)}"
    return text, {"clusters": lambda: plots.clusters(model)}


def _measure_compression(model: Any, X: Array) -> tuple[str, Pictures]:
    squared = compression.reconstruction_loss(model, X, loss="squared")
    figures = [
        ("rows", len(X)),
        ("code length", model.code_length_),
        ("side bits", model.side_bits_),
        ("model size", model.model_size_),
        ("squared loss", squared),
        ("absolute loss", compression.reconstruction_loss(model, X, loss="absolute")),
    ]

    def beside_pca() -> Any:
        rows = to_host(X[:: math.ceil(len(X) / _PCA_ROWS)])
        lengths = np.linspace(0.25, 2, 8) * model.code_length_
        lengths = np.unique(lengths.round().clip(1, min(rows.shape)).astype(int))
        rivals = (PCA(length, random_state=0).fit(rows) for length in lengths)
        curves = {
            "PCA, fitted on these rows": compression.rate_distortion_curve(rivals, rows),
            type(model).__name__: (np.array([model.code_length_]), np.array([squared])),
        }
        return compression.plot_rate_distortion(curves)

    return format_table(("measure", "value"), figures), {"rate-distortion": beside_pca}


def write_report(folder: Path, text: str, pictures: Pictures, name: str = "report") -> str:
    """Write the text and the pictures, and say so. No file is replaced until all are complete."""
    try:
        require("matplotlib.figure", "plot", "Drawing the plots")
    except ModuleNotFoundError as error:
        warnings.warn(str(error))
        pictures = {}
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"{name}.md", *(f"{picture}.png" for picture in pictures)]
    with contextlib.ExitStack() as drafts:
        page, *images = (drafts.enter_context(atomic_write(folder / name)) for name in names)
        page.write(f"{text}\n".encode())
        page.flush()
        for image, draw in zip(images, pictures.values(), strict=True):
            draw().savefig(image, format="png")
            image.flush()
    return f"Wrote {', '.join(names)} to {folder}"
