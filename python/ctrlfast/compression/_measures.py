"""How long a model's codes are, and how much they lose."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ctrlfast._arrays import Array, namespace
from ctrlfast._data.validation import check_choice, check_matrix
from ctrlfast._util.extras import require


def reconstruction_loss(model: Any, X: Array, *, loss: str = "squared") -> float:
    """The mean over the rows of X of ‖x - x̂‖² ("squared") or of ‖x - x̂‖₁/D ("absolute").

    `model` is anything fitted with `transform` and `inverse_transform`, such as scikit-learn's
    PCA. A model whose `side_bits_` is 1 decodes up to sign, and is given the sign of each row.
    """
    check_choice("loss", loss, ("squared", "absolute"))
    rows = check_matrix(X).astype(np.float64, copy=False)
    decoded = check_matrix(model.inverse_transform(model.transform(X)), name="the decoded X")
    xp = namespace(rows)
    if getattr(model, "side_bits_", 0):
        decoded = xp.where((rows * decoded).sum(axis=1, keepdims=True) < 0, -decoded, decoded)
    error = rows - decoded
    return float((error**2).sum() / len(rows) if loss == "squared" else abs(error).mean())


def code_length(model: Any) -> int:
    """The numbers in one row's code: `code_length_`, or `n_components_` for PCA and its kin."""
    check_is_fitted(model)
    for name in ("code_length_", "n_components_"):
        if hasattr(model, name):
            return int(getattr(model, name))
    if hasattr(model, "get_feature_names_out"):
        return len(model.get_feature_names_out())
    raise TypeError(f"{type(model).__name__} does not give its code length: set code_length_")


def empirical_bias(model: Any, reference: Any, X: Array, *, loss: str = "squared") -> float:
    """The model's reconstruction loss on held-out rows X, less the reference's. Below 0 it wins."""
    return reconstruction_loss(model, X, loss=loss) - reconstruction_loss(reference, X, loss=loss)


def rate_distortion_curve(
    models: Iterable[Any], X: Array, *, loss: str = "squared"
) -> tuple[np.ndarray, np.ndarray]:
    """The code lengths of fitted models, in rising order, and their losses on X."""
    points = sorted((code_length(m), reconstruction_loss(m, X, loss=loss)) for m in models)
    if not points:
        raise ValueError("models must hold at least one fitted model")
    lengths, losses = zip(*points, strict=True)
    return np.array(lengths), np.array(losses)


def plot_rate_distortion(curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Any:
    """A matplotlib figure of named results of `rate_distortion_curve`."""
    if not curves:
        raise ValueError("curves must map at least one name to a rate_distortion_curve")
    figures = require("matplotlib.figure", "plot", "plot_rate_distortion")
    figure = figures.Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    lines = [axes.plot(lengths, losses, marker="o")[0] for lengths, losses in curves.values()]
    if all(0 < min(losses) < math.inf for _, losses in curves.values()):
        axes.set_yscale("log")
    axes.set(xlabel="code length (numbers per row)", ylabel="reconstruction loss")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)
    legend = axes.legend(lines, ["name"] * len(lines))
    for text, name in zip(legend.get_texts(), curves, strict=True):
        text.set(text=str(name), parse_math=False)
    return figure
