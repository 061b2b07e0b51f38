"""From `Moments` to what validation needs, on the host: class statistics and validation rows."""

from dataclasses import replace

import numpy as np
from scipy.linalg import lapack

from ctrlfast._arrays import to_host
from ctrlfast._classifier.sample import capacity, row_keys, stacked
from ctrlfast._classifier.validation import Points
from ctrlfast._data.rows import take_rows
from ctrlfast._exact.moments import Moments
from ctrlfast._stats.ranks import ROUNDING
from ctrlfast._stats.statistics import ClassStatistics
from ctrlfast._util.memory import check_memory


def validation_points(moments: Moments, most: int | None = None) -> Points:
    """The rows with the least hashes, of those that are kept and those that were summed."""
    sample = moments.sample
    assert sample is not None
    keys = {j: row_keys(rows) for j, rows in enumerate(moments.rows) if rows is not None}
    every = np.sort(np.concatenate([sample.keys, *keys.values()]))
    last = every[: most or capacity(moments.n_features)].max(initial=0)
    if chosen := {j: own for j in keys if len(own := np.flatnonzero(keys[j] <= last))}:
        rows = stacked([moments.kept(j)[own] for j, own in chosen.items()])
        labels = np.repeat(list(chosen), list(map(len, chosen.values())))
        sample = sample.offered(rows, labels, np.concatenate([keys[j][chosen[j]] for j in chosen]))
    points = Points.of(sample, moments.counts, most)
    return replace(points, rows=take_rows(points.rows, slice(None)))


def class_statistics(moments: Moments) -> ClassStatistics:
    """Each class's mean and scatter. That of a sketch is its Nyström approximation.

    The validation rows count in full, or leaving one out would not remove all of it.
    """
    k, D = len(moments.counts), moments.n_features
    sample = moments.sample
    assert sample is not None
    rows = sum(moments.kept(j).shape[0] + 1 for j in range(k)) + len(sample.keys) * moments.sketched
    size = 8 * (5 * rows * D + 4 * min(rows, D) ** 2)
    check_memory(
        size, f"validating {k} classes", "pass a sketch_size, or classifier='subspace' and a ridge"
    )
    omega = None
    if moments.sketched:
        omega = moments.omega(moments.width or 0, D).matrix.astype(np.float64)
    means, scatters = np.empty((k, D)), []
    for j, n in enumerate(moments.counts.tolist()):
        kept = to_host(take_rows(moments.kept(j), slice(None))).astype(np.float64, copy=False)
        if moments.rows[j] is not None:
            # In this order the result is the same to the last bit, however the rows came.
            kept = kept[np.argsort(row_keys(kept, whole=True))]
            means[j] = kept.mean(axis=0)
            scatters.append(kept - means[j])
            continue
        means[j] = mean = to_host(moments.totals[j]) / n
        if omega is None:
            scatters.append(_root(kept - n * np.outer(mean, mean), kept.diagonal()))
            continue
        own = take_rows(sample.rows, np.flatnonzero(sample.labels == j)) - mean
        removed, core = np.vstack([own, np.sqrt(n) * mean]), to_host(moments.cores[j])
        seen = omega @ removed.T
        scales, axes = np.linalg.eigh(core - seen @ seen.T)
        strong = scales > max(moments.precision, ROUNDING) * core.trace()
        whiten = axes.T[strong] / np.sqrt(scales[strong, None])
        scatters.append(np.vstack([whiten @ (kept - seen @ removed), own]))
    return ClassStatistics(moments.counts, means, scatters)


def _root(scatter: np.ndarray, raw: np.ndarray) -> np.ndarray:
    """Rows L with LᵀL = `scatter`, whose rounding is that of sums with the diagonal `raw`."""
    scales = np.sqrt(np.where(raw > 0, raw, 1))
    scaled = scatter / scales / scales[:, None]
    if scaled.diagonal().max() <= ROUNDING:
        return scaled[:0]
    triangle, order, rank, _ = lapack.dpstrf(scaled, tol=ROUNDING)
    return np.triu(triangle[:rank])[:, np.argsort(order)] * scales
