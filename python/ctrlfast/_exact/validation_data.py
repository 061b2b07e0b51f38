"""From `Moments` to what validation needs, on the host: class statistics and validation rows."""

import numpy as np

from ctrlfast._arrays import to_host
from ctrlfast._classifier.points import Points
from ctrlfast._classifier.sample import stacked
from ctrlfast._data.rows import take_rows
from ctrlfast._exact.moments import Moments
from ctrlfast._stats.eigen import leading_eigenpairs, pivoted_cholesky
from ctrlfast._stats.ranks import ROUNDING
from ctrlfast._stats.statistics import ClassStatistics
from ctrlfast._util.memory import check_memory


def validation_points(moments: Moments) -> Points:
    """One sample of the rows that are kept and of those that were summed."""
    sample = moments.sample
    assert sample is not None
    if kept := [j for j, rows in enumerate(moments.rows) if rows is not None]:
        rows = stacked([moments.rows[j] for j in kept])
        sample = sample.offered(rows, np.repeat(kept, moments.counts[kept]))
    return Points.of(sample, moments.counts)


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
            means[j] = kept.mean(axis=0)
            scatters.append(kept - means[j])
            continue
        means[j] = mean = to_host(moments.totals[j]) / n
        if omega is None:
            scatters.append(pivoted_cholesky(kept - n * np.outer(mean, mean), kept.diagonal())[0])
            continue
        members = np.flatnonzero(sample.labels == j)
        own = (take_rows(sample.rows, members) - mean) * np.sqrt(sample.counts[members, None])
        removed, core = np.vstack([own, np.sqrt(n) * mean]), to_host(moments.cores[j])
        seen = omega @ removed.T
        scales, axes = leading_eigenpairs(core - seen @ seen.T)
        strong = scales > max(moments.precision, ROUNDING) * core.trace()
        whiten = axes[strong] / np.sqrt(scales[strong, None])
        scatters.append(np.vstack([whiten @ (kept - seen @ removed), own]))
    return ClassStatistics(moments.counts, means, scatters)
