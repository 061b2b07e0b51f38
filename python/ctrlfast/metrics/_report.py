"""Every measure of one fitted model on one data set."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrlfast._arrays import Array, to_host
from ctrlfast._data.kinds import columns_for
from ctrlfast._data.rows import local, row_blocks, split_classes
from ctrlfast._data.validation import check_matrix, comparable_labels, encode_labels, host_labels
from ctrlfast._rates.api import coding_rate, rate_distance, rate_reduction
from ctrlfast._stats.eigen import squares
from ctrlfast._stats.ranks import energy_rank
from ctrlfast._util.table import format_table
from ctrlfast.metrics import _assumptions, _geometry
from ctrlfast.metrics._assumptions import Assumption
from ctrlfast.metrics._geometry import CosineMap

_CLASSES_PRINTED = 30
_TAIL_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What ``evaluate`` measured. A figure that does not apply is None. It prints as a table.

    Z is the encoded data, X̂ is Z decoded, and Ẑ is X̂ encoded again.

    Parameters
    ----------
    class_sizes : dict
        The rows of each class, by label.
    eps_sq : float
        The ε² of the rates.
    coding_rate : float
        R(Z), which is the Q of ``CTRLSSP``.
    rate_reduction : float or None
        ΔR of Z, which is the Q of the games with classes.
    norm_budget : float
        The largest mean squared norm of the codes of a class. ``CTRLMSP`` keeps it at 1 on
        its training data.
    feasible_rate_reduction : float or None
        ΔR of Z, once that is scaled to a ``norm_budget`` of 1.
    consistency : float
        C, which is minus the sum over classes of ``rate_distance`` between Z and Ẑ.
    optimality_gap : float or None
        The model's own ``optimality_gap_``, from its training data.
    accuracy : float or None
        The share of the rows that ``predict`` gets right.
    cross_class_cosine, data_cross_class_cosine : float or None
        The mean absolute cosine between classes, in Z and in X.
    reconstruction_error : float
        ‖X - X̂‖ / ‖X‖, which the closed loop does not aim to lower.
    isometry : tuple of two floats, or None
        Without classes: the least and the greatest ratio of a singular value of Z to that
        of X, up to the rank.
    ranks : dict
        By label, the model's rank for a class that has a low one. Otherwise the rank that
        holds 95% of the energy of its codes.
    spectra, data_spectra : dict
        By label, the singular values of Z, and the leading ones of X.
    residuals : array of shape (n,)
        As from ``residuals``.
    cosine_map, data_cosine_map : CosineMap
        As from ``cosine_map``, for Z and for X.
    assumptions : list of Assumption
        The paper's conditions that apply to this model.
    """

    class_sizes: dict[Any, int]
    eps_sq: float
    coding_rate: float
    rate_reduction: float | None
    norm_budget: float
    feasible_rate_reduction: float | None
    consistency: float
    optimality_gap: float | None
    accuracy: float | None
    cross_class_cosine: float | None
    data_cross_class_cosine: float | None
    reconstruction_error: float
    isometry: tuple[float, float] | None
    ranks: dict[Any, int]
    spectra: dict[Any, np.ndarray]
    data_spectra: dict[Any, np.ndarray]
    residuals: np.ndarray
    cosine_map: CosineMap
    data_cosine_map: CosineMap
    assumptions: list[Assumption]

    def __repr__(self) -> str:
        least, greatest = self.isometry or (None, None)
        figures = [
            ("rows", sum(self.class_sizes.values())),
            ("eps_sq", self.eps_sq),
            ("coding rate", self.coding_rate),
            ("rate reduction", self.rate_reduction),
            ("feasible rate reduction", self.feasible_rate_reduction),
            ("norm budget spent", None if self.rate_reduction is None else self.norm_budget),
            ("consistency", self.consistency),
            ("optimality gap", self.optimality_gap),
            ("accuracy", self.accuracy),
            ("cross-class cosine", self.cross_class_cosine),
            ("cross-class cosine of the data", self.data_cross_class_cosine),
            ("least singular value ratio", least),
            ("greatest singular value ratio", greatest),
            ("median residual", np.median(self.residuals)),
            ("largest residual", self.residuals.max()),
            ("reconstruction error", self.reconstruction_error),
        ]
        classes = [
            (str(label), self.class_sizes[label], rank, *self._edge(label))
            for label, rank in list(self.ranks.items())[:_CLASSES_PRINTED]
        ]
        header = ("class", "rows", "rank", "sigma 1", "sigma at rank", "next sigma")
        parts = [
            format_table(("measure", "value"), [row for row in figures if row[1] is not None], 7),
            format_table(header, classes),
        ]
        if len(self.ranks) > len(classes):
            parts[-1] += f"\n... and {len(self.ranks) - len(classes)} more classes"
        if self.assumptions:
            parts.append(format_table(("assumption", "holds", "evidence"), self.assumptions))
        return "\n\n".join(parts)

    def _edge(self, label: Any) -> tuple[float | None, ...]:
        values, rank = self.spectra[label], self.ranks[label]
        return tuple(values[p] if 0 <= p < len(values) else None for p in (0, rank - 1, rank))


def evaluate(m: Any, X: Array, y: Any = None) -> Report:
    """Measure a fitted game on some rows.

    X is read in blocks. Cosines are estimated on a fixed sample of up to 4,000 rows.

    Parameters
    ----------
    m : estimator
        It needs ``transform`` and ``inverse_transform``. Its ``eps_sq`` (else 1), ``predict``,
        ``classes_``, ``ranks_``, ``history_`` and ``optimality_gap_`` are used where it has them.
    X : array-like of shape (n, D)
        The rows.
    y : array-like of shape (n,), optional
        The labels. Without them, the rows are one class.

    Returns
    -------
    Report
        The figures, which print as a table.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> X, y = cf.datasets.make_subspaces(30, 10, [2, 3], random_state=0)
    >>> report = cf.metrics.evaluate(cf.CTRLMSP(8).fit(X, y), X, y)
    >>> report.ranks, report.accuracy, round(report.cross_class_cosine, 6)
    ({0: 2, 1: 3}, 1.0, 0.0)
    """
    X = columns_for(m, X)
    images = len(getattr(X, "shape", ())) > 2
    rows = local(check_matrix(X.reshape(len(X), -1) if images else X, large=True))
    n, n_features = rows.shape
    classes, members = split_classes(y, n)
    labels = encode_labels(np.zeros(n, np.int64) if y is None else y, n)[1]
    keys, sizes = classes.tolist(), np.bincount(labels)
    labelled = len(keys) > 1
    eps_sq = float(getattr(m, "eps_sq", 1.0))

    Z, Z_hat, reconstruction_error = _close_the_loop(m, X, rows)
    d = Z.shape[1]
    spectra = _geometry.class_spectra(Z, y)
    known = _model_ranks(m, keys, y is not None)
    ranks = [energy_rank(values) for values in spectra.values()]
    if known is not None:
        # Classes that each fill most of the space, as images do, would have no residuals.
        most = n_features - 1 if known.sum() <= n_features else n_features // 2
        ranks = np.where(known <= min(d, most), known, ranks).tolist()
    shown = np.maximum(ranks, 0 if known is None else known) + _TAIL_SHOWN
    data = [_geometry.leading_directions(rows, *pair) for pair in zip(members, shown, strict=True)]
    budget = float(np.max(np.bincount(labels, squares(Z)) / sizes))
    can_predict = y is not None and hasattr(m, "predict")

    def reduction(scale: float) -> float | None:
        return float(rate_reduction(Z / (scale or 1), labels, eps_sq=eps_sq)) if labelled else None

    return Report(
        class_sizes=dict(zip(keys, sizes.tolist(), strict=True)),
        eps_sq=eps_sq,
        coding_rate=float(coding_rate(Z, eps_sq=eps_sq)),
        rate_reduction=reduction(1),
        norm_budget=budget,
        feasible_rate_reduction=reduction(math.sqrt(budget)),
        consistency=0.0 - float(rate_distance(Z, Z_hat, labels, eps_sq=eps_sq)),
        optimality_gap=getattr(m, "optimality_gap_", None),
        accuracy=_accuracy(m, X, y) if can_predict else None,
        cross_class_cosine=_geometry.cross_class_cosine(Z, labels) if labelled else None,
        data_cross_class_cosine=_geometry.cross_class_cosine(rows, labels) if labelled else None,
        reconstruction_error=reconstruction_error,
        isometry=None if labelled else _isometry(spectra[keys[0]], data[0].values[: ranks[0]]),
        ranks=dict(zip(keys, ranks, strict=True)),
        spectra=spectra,
        data_spectra={key: own.values for key, own in zip(keys, data, strict=True)},
        residuals=_geometry.residuals(Z, Z_hat, labels, ranks=ranks),
        cosine_map=_geometry.cosine_map(Z, y),
        data_cosine_map=_geometry.cosine_map(rows, y),
        assumptions=_assumptions.check(m, data, known, sizes, d),
    )


def _accuracy(m: Any, X: Any, y: Any) -> float:
    predicted, labels = comparable_labels(host_labels(m.predict(X)), host_labels(y))
    return float(np.mean(predicted == labels))


def _close_the_loop(m: Any, X: Any, rows: Array) -> tuple[np.ndarray, np.ndarray, float]:
    """Z, Ẑ and the relative error of X̂, which is never held whole."""
    codes = check_matrix(m.transform(X), name="the encoded data")
    Z = to_host(codes).astype(np.float64)
    Z_hat, error, energy = np.empty_like(Z), 0.0, 0.0
    for block in row_blocks(*rows.shape):
        decoded = m.inverse_transform(codes[block])
        with warnings.catch_warnings():
            # Decoded rows cannot carry the column names that the model was fitted with.
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            Z_hat[block] = to_host(m.transform(decoded))
        original = _geometry.host_rows(rows, block, "X")
        error += np.sum((original - to_host(decoded).reshape(original.shape)) ** 2)
        energy += np.vdot(original, original)
    return Z, Z_hat, math.sqrt(error / (energy or 1))


def _model_ranks(m: Any, keys: list[Any], labelled: bool) -> np.ndarray | None:
    """The ranks that the model found for these classes, if it has met them all."""
    if getattr(m, "ranks_", None) is None:
        return None
    ranks = np.atleast_1d(to_host(m.ranks_))
    if not hasattr(m, "classes_"):
        return ranks if len(keys) == len(ranks) == 1 else None
    by_label = dict(zip(to_host(m.classes_).tolist(), ranks, strict=True))
    if not labelled or any(key not in by_label for key in keys):
        return None
    return np.array([by_label[key] for key in keys])


def _isometry(encoded: np.ndarray, original: np.ndarray) -> tuple[float, float] | None:
    original = original[original > 1e-7 * original[0]] if len(original) else original
    ratios = encoded[: len(original)] / original[: len(encoded)]
    return (float(ratios.min()), float(ratios.max())) if len(ratios) else None
