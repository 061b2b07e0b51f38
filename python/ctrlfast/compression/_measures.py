"""How long a model's codes are, and how much they lose."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ctrlfast._arrays import Array, namespace
from ctrlfast._data.kinds import columns_for
from ctrlfast._data.parameters import check_choice
from ctrlfast._data.validation import check_matrix
from ctrlfast._util.extras import require


def reconstruction_loss(model: Any, X: Array, *, loss: str = "squared") -> float:
    """How far rows lie from their decoded codes, on average.

    A model whose ``side_bits_`` is 1 decodes up to sign, and is given the sign of each row.

    Parameters
    ----------
    model : estimator
        Anything fitted that has ``transform`` and ``inverse_transform``, such as scikit-learn's
        PCA.
    X : array-like of shape (n, D)
        The rows.
    loss : {"squared", "absolute"}, default="squared"
        The loss of a row: ‖x - x̂‖², or ‖x - x̂‖₁/D.

    Returns
    -------
    float
        The mean over the rows.
    """
    check_choice("loss", loss, ("squared", "absolute"))
    rows = check_matrix(columns_for(model, X)).astype(np.float64, copy=False)
    decoded = check_matrix(model.inverse_transform(model.transform(X)), name="the decoded X")
    xp = namespace(rows)
    if getattr(model, "side_bits_", 0):
        decoded = xp.where((rows * decoded).sum(axis=1, keepdims=True) < 0, -decoded, decoded)
    error = rows - decoded
    return float((error**2).sum() / len(rows) if loss == "squared" else abs(error).mean())


def code_length(model: Any) -> int:
    """The numbers in one row's code.

    Parameters
    ----------
    model : estimator
        A fitted transformer.

    Returns
    -------
    int
        Its ``code_length_``, or ``n_components_`` for PCA and the like.
    """
    check_is_fitted(model)
    for name in ("code_length_", "n_components_"):
        if hasattr(model, name):
            return int(getattr(model, name))
    if hasattr(model, "get_feature_names_out"):
        return len(model.get_feature_names_out())
    raise TypeError(f"{type(model).__name__} does not give its code length: set code_length_")


def empirical_bias(model: Any, reference: Any, X: Array, *, loss: str = "squared") -> float:
    """A model's reconstruction loss less that of a reference.

    Parameters
    ----------
    model, reference : estimator
        Fitted models, as in ``reconstruction_loss``.
    X : array-like of shape (n, D)
        Held-out rows.
    loss : {"squared", "absolute"}, default="squared"
        As in ``reconstruction_loss``.

    Returns
    -------
    float
        Below 0 if the model does better.
    """
    return reconstruction_loss(model, X, loss=loss) - reconstruction_loss(reference, X, loss=loss)


def rate_distortion_curve(
    models: Iterable[Any], X: Array, *, loss: str = "squared"
) -> tuple[np.ndarray, np.ndarray]:
    """The reconstruction loss of several models, by code length.

    Parameters
    ----------
    models : iterable of estimators
        Fitted models, as in ``reconstruction_loss``.
    X : array-like of shape (n, D)
        The rows.
    loss : {"squared", "absolute"}, default="squared"
        As in ``reconstruction_loss``.

    Returns
    -------
    lengths : array
        The code lengths, in rising order.
    losses : array
        The loss at each.
    """
    points = sorted((code_length(m), reconstruction_loss(m, X, loss=loss)) for m in models)
    if not points:
        raise ValueError("models must hold at least one fitted model")
    lengths, losses = zip(*points, strict=True)
    return np.array(lengths), np.array(losses)


def plot_rate_distortion(curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Any:
    """Draw reconstruction loss against code length.

    Parameters
    ----------
    curves : dict
        From a name to a result of ``rate_distortion_curve``.

    Returns
    -------
    matplotlib.figure.Figure
        One line for each name.
    """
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
