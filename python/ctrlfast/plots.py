"""Pictures of the metrics (extra `plot`).

Each function returns a matplotlib `Figure`: call its `savefig`. None of them touches pyplot. Those
that take `ax` draw into it, and return the figure that holds it.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ctrlfast._arrays import Array, to_host
from ctrlfast._clustering.estimator import SubspaceClustering
from ctrlfast._data.parameters import check_integer
from ctrlfast._data.rows import take_rows
from ctrlfast._data.validation import check_matrix
from ctrlfast._util.extras import require
from ctrlfast.metrics import CosineMap, Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["clusters", "decoded", "heatmap", "history", "report", "residuals", "spectra"]

_PANEL_INCHES = (3.4, 2.9)
_MOST_CLASSES_NAMED = 12
_LONGEST_NAME = 16
_AFFINITY_CELLS = 200


def heatmap(cosines: CosineMap, *, ax: "Axes | None" = None, title: str = "Cosines") -> "Figure":
    """Draw the cosines between rows. Orthogonal classes show as blocks on the diagonal.

    Parameters
    ----------
    cosines : CosineMap
        A result of ``metrics.cosine_map``.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default in a new figure.
    title : str, default="Cosines"
        The title.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    ax = _axes(ax, title)
    image = ax.imshow(cosines.cosines, vmin=0, vmax=1, cmap="Blues")
    ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label="|cos|")
    _name_blocks(ax, cosines.classes, cosines.counts)
    return _root(ax)


def clusters(model: Any) -> "Figure":
    """Draw a clustering's affinity matrix, sorted by cluster, and each cluster's spectrum.

    Well separated clusters show as blocks on the diagonal, and a subspace as a spectrum that drops.
    If the model chose the number of clusters, a third panel shows the score of each number.

    Parameters
    ----------
    model : SubspaceClustering
        A fitted model.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    if not isinstance(model, SubspaceClustering):
        raise TypeError(f"clusters takes a SubspaceClustering, not {type(model).__name__}")
    check_is_fitted(model)
    labels, edges = model.labels_[model.sample_indices_], model.affinity_matrix_.tocoo()
    n, side = len(labels), min(len(labels), _AFFINITY_CELLS)
    cells = np.argsort(np.argsort(labels, kind="stable")) * side // n
    sums = np.zeros((side, side))
    np.add.at(sums, (cells[edges.row], cells[edges.col]), edges.data)
    scores = getattr(model, "count_scores_", {}) if model.n_clusters == "auto" else {}
    [axes] = _panels(1, 2 + bool(scores))
    if scores:
        ax = _axes(axes[2], f"Number of clusters: {model.n_clusters_} chosen")
        ax.plot(list(scores), list(scores.values()), ".-", linewidth=1)
        ax.axvline(model.n_clusters_, color="grey", linestyle=":")
        ax.set(xlabel="k", ylabel=model.criterion_)
    ax = _axes(axes[0], "Affinity, sorted by cluster")
    top = np.quantile(sums[sums > 0], 0.9) if sums.any() else 1
    ax.imshow(sums, vmin=0, vmax=top, cmap="Blues", extent=(-0.5, n - 0.5, n - 0.5, -0.5))
    _name_blocks(ax, np.arange(model.n_clusters_), np.bincount(labels, minlength=model.n_clusters_))
    count = int(model.ranks_.max()) + 10
    spectra(dict(enumerate(model.spectra_)), count=count, ax=axes[1], title="Spectra of clusters")
    axes[1].set_ylabel("standard deviation")
    return _root(ax)


def spectra(
    values: Mapping[Any, np.ndarray],
    *,
    count: int | None = None,
    ax: "Axes | None" = None,
    title: str = "Spectra",
) -> "Figure":
    """Draw the singular values of each class.

    Parameters
    ----------
    values : dict
        A result of ``metrics.class_spectra``.
    count : int, optional
        How many to draw for each class. By default all.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default in a new figure.
    title : str, default="Spectra"
        The title.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    check_integer("count", count, also=(None,))
    ax = _axes(ax, title)
    lines = []
    for spectrum in values.values():
        shown = spectrum[:count]
        lines += ax.plot(np.arange(1, len(shown) + 1), shown, ".-", linewidth=1, markersize=5)
    if 1 < len(values) <= _MOST_CLASSES_NAMED:
        names = [_name(label) for label in values]
        legend = ax.legend(lines, names, fontsize="small", ncols=1 + len(names) // 6)
        for text in legend.get_texts():
            text.set_parse_math(False)
    ax.set(xlabel="index", ylabel="singular value")
    ax.set_ylim(bottom=-0.03 * ax.get_ylim()[1])
    ax.locator_params(axis="x", integer=True)
    return _root(ax)


def residuals(values: Array, *, ax: "Axes | None" = None, title: str = "Residuals") -> "Figure":
    """Draw a histogram of residuals.

    Parameters
    ----------
    values : array of shape (n,)
        A result of ``metrics.residuals``.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default in a new figure.
    title : str, default="Residuals"
        The title.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    ax = _axes(ax, title)
    values = to_host(values)
    ax.hist(values, bins=40, range=(0, values.max() or 1))
    ax.set(xlabel="distance", ylabel="rows")
    ax.ticklabel_format(axis="x", scilimits=(-2, 4))
    ax.locator_params(axis="x", nbins=5)
    return _root(ax)


def history(values: Mapping[str, np.ndarray]) -> "Figure":
    """Draw the objectives of a fit, one to a panel.

    Parameters
    ----------
    values : dict
        A fitted model's ``history_``.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    if not isinstance(values, Mapping) or not values:
        raise ValueError("history takes a fitted model's history_, which maps names to arrays")
    [axes] = _panels(1, len(values))
    for ax, (name, series) in zip(axes, values.items(), strict=True):
        steps = np.arange(1, len(series) + 1)
        _axes(ax, name).plot(steps, series, ".-" if len(series) < 30 else "-", linewidth=1)
        ax.set_xlabel("encoder step")
        ax.locator_params(axis="x", integer=True, nbins=5)
    return _root(axes[0])


def decoded(
    X: Array, X_hat: Array, *, shape: tuple[int, int] | None = None, count: int = 12
) -> "Figure":
    """Draw rows as grey images, above their decodings.

    Each image has its own grey scale, since a closed loop does not fix the scale of what it
    decodes.

    Parameters
    ----------
    X, X_hat : array-like of shape (n, D)
        The rows, and the same rows decoded.
    shape : tuple of two ints, optional
        An image's height and width. By default it is square.
    count : int, default=12
        How many of the first rows to draw.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    check_integer("count", count)
    X, X_hat = check_matrix(X, large=True), check_matrix(X_hat, name="X_hat", large=True)
    shape = shape or (math.isqrt(X.shape[1]),) * 2
    if X.shape != X_hat.shape or len(shape) != 2 or math.prod(shape) != X.shape[1]:
        raise ValueError(
            f"X {X.shape} and X_hat {X_hat.shape} must both hold one image of shape {shape} per "
            "row: pass shape=(height, width)"
        )
    count = min(count, X.shape[0])
    grid = _panels(2, count, inches=(0.8, 0.9))
    for axes, rows, name in zip(grid, (X, X_hat), ("original", "decoded"), strict=True):
        for ax, row in zip(axes, to_host(take_rows(rows, slice(count))), strict=True):
            ax.imshow(row.reshape(shape), cmap="gray_r")
            ax.set(xticks=[], yticks=[])
        axes[0].set_ylabel(name)
    return _root(grid[0][0])


def report(measured: Report) -> "Figure":
    """Draw a report as the paper's Figure 1 does, or without classes as its Figure 6 does.

    Parameters
    ----------
    measured : Report
        A result of ``metrics.evaluate``.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.
    """
    labelled = len(measured.ranks) > 1
    [axes] = _panels(1, 4 if labelled else 3)
    _draw_report(measured, axes)
    return _root(axes[0])


def _draw_report(measured: Report, axes: Any, note: str = "") -> None:
    count = max(measured.ranks.values()) + 10
    if len(measured.ranks) > 1:
        heatmap(measured.data_cosine_map, ax=axes[0], title=f"Data{note}")
        heatmap(measured.cosine_map, ax=axes[1], title=f"Codes{note}")
    else:
        spectra(measured.data_spectra, count=count, ax=axes[0], title=f"Spectrum of data{note}")
    spectra(measured.spectra, count=count, ax=axes[-2], title=f"Spectra of codes{note}")
    residuals(measured.residuals, ax=axes[-1], title=f"Residuals{note}")
    if len(measured.ranks) == 1:
        top = max(ax.get_ylim()[1] for ax in axes[:2])
        for ax in axes[:2]:
            ax.set_ylim(-0.03 * top, top)


def _name_blocks(ax: "Axes", labels: np.ndarray, counts: np.ndarray) -> None:
    named = 1 < len(labels) <= _MOST_CLASSES_NAMED
    middles = np.cumsum(counts) - (counts + 1) / 2 if named else []
    names = [_name(label) for label in labels] if named else []
    upright = all(len(name) <= 2 for name in names)
    ax.set_xticks(middles, names, parse_math=False, rotation=0 if upright else 90)
    ax.set_yticks(middles, names, parse_math=False)


def _panels(rows: int, columns: int, inches: tuple[float, float] = _PANEL_INCHES) -> Any:
    module = require("matplotlib.figure", "plot", "Plotting")
    figure = module.Figure((inches[0] * columns, inches[1] * rows), layout="constrained")
    return figure.subplots(rows, columns, squeeze=False)


def _axes(ax: "Axes | None", title: str) -> "Axes":
    axes = _panels(1, 1)[0, 0] if ax is None else ax
    axes.set_title(title, parse_math=False, fontsize="medium")
    return axes


def _root(ax: Any) -> "Figure":
    # An axes may sit in a subfigure, whose own `figure` is the root.
    return ax.figure.figure


def _name(label: object) -> str:
    name = str(label)
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
