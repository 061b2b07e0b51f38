"""Whether the classes are subspaces plus noise, as the theory has them, and of which ranks."""

import numpy as np

from ctrlfast._classifier.points import Points
from ctrlfast._exact.moments import Moments
from ctrlfast._exact.spectra import ClassSpectrum, class_spectrum
from ctrlfast._stats.ranks import noise_edge

# A subspace must leave less than this of a class's variance, if the class lies off the origin.
_UNEXPLAINED = 0.1
# An eigenvalue is signal if it is this many times the largest that noise would give.
_CLEAR_OF_NOISE = 3


def find_subspaces(moments: Moments, dtype: np.dtype) -> list[ClassSpectrum] | None:
    """Each class's spectrum, cut at its rank, or None if the classes show no ranks.

    A class too small to show one is cut at the noise of the others, if those hold most rows.
    """
    counts, found = moments.counts, {}
    clear: list[ClassSpectrum] = []
    small, largest_rank = [], 0
    for j in np.argsort(-counts, kind="stable").tolist():
        found[j] = spectrum = class_spectrum(moments, j, "gap", dtype)
        if spectrum.has_gap and (counts[j] >= 2 * spectrum.rank + 2 or not clear):
            clear.append(spectrum)
            largest_rank = max(largest_rank, spectrum.rank)
        elif clear and counts[j] <= 2 * largest_rank + 2:
            small.append(j)
        elif not spectrum.has_gap:
            return None
    if 2 * counts[small].sum() > counts.sum():
        return None
    floor = float(np.median([spectrum.floor for spectrum in clear]))
    for j in small:
        whole = class_spectrum(moments, j, None, dtype)
        edge = floor * noise_edge(moments.n_features / counts[j])
        rank = int((whole.values > _CLEAR_OF_NOISE * edge).sum())
        found[j] = whole.cut(max(rank, 1))
    spectra = [found[j] for j in range(len(counts))]
    return spectra if at_origin(moments) or describes(moments, spectra) else None


def run_out_of_rows(moments: Moments, spectra: list[ClassSpectrum], points: Points) -> bool:
    """Whether the spectra end only because there are no more distinct rows."""
    distinct, every = np.minimum(points.weights, 1).sum(), points.weights @ points.copies
    return bool(sum(s.rank for s in spectra) * every > 0.9 * distinct * moments.counts.sum())


def describes(moments: Moments, spectra: list[ClassSpectrum]) -> bool:
    """Whether the spectra hold the shapes of the classes, and not just their means."""
    variances = moments.energies / moments.counts - moments.mean_squares
    tails = np.array([spectrum.tail for spectrum in spectra])
    return bool(moments.counts @ tails <= _UNEXPLAINED * (moments.counts @ variances))


def at_origin(moments: Moments) -> bool:
    """Whether the class means are no further from zero than chance would put them."""
    counts, live = moments.counts, moments.energies > 0
    # With no mean each of these is about 1, with a variance of at most 2. None can pass its count.
    ratios = (counts**2 * moments.mean_squares)[live] / moments.energies[live]
    return bool(
        ratios.mean() <= 1 + 4 * np.sqrt(2 / len(ratios)) and (ratios < 0.8 * counts[live]).any()
    )


def overlap_by_accident(moments: Moments, spectra: list[ClassSpectrum]) -> bool:
    """Whether classes that overlap are rather ordinary rows, centred or with dead columns."""
    if 2 * np.mean([s.rank for s in spectra]) > moments.n_features:
        return True
    # In most classes the weakest direction may be no more than an offset of all rows.
    weakest = np.array([spectrum.values.min(initial=np.inf) for spectrum in spectra])
    return bool(np.mean(weakest <= moments.mean_squares) >= 0.5)
