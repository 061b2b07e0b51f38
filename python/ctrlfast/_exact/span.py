"""The sum of the class subspaces. Both solvers work in its coordinates, whatever D is."""

from dataclasses import dataclass

import numpy as np

from ctrlfast._arrays import Array, namespace
from ctrlfast._exact.spectra import ClassSpectrum
from ctrlfast._stats.eigen import principal_rows
from ctrlfast._util.memory import check_memory

# Squared angles below this are lost to rounding, and those above that are never put down to noise.
_SMALLEST_ANGLE_SQ = 1e-10
_CLEAR_ANGLE_SQ = 0.1


@dataclass(frozen=True)
class Span:
    vectors: Array  # (R, D) every class's kept eigenvectors, in class order
    classes: list[slice]  # each class's rows
    coordinates: Array  # (R, m) the vectors in an orthonormal basis of the span
    dual: Array  # (R, m) the pseudo-inverse of `coordinates`, transposed

    @property
    def dimension(self) -> int:
        return self.coordinates.shape[1]

    @property
    def independent(self) -> bool:
        return self.dimension == len(self.vectors)


def span_of(spectra: list[ClassSpectrum], counts: np.ndarray, precision: float) -> Span:
    """The span, less the directions in which classes differ only by the error of their estimates.

    Noise tilts each class's estimate of a shared direction its own way. In high dimension that
    makes the estimates independent, and an encoder that told them apart would fail on new rows.
    """
    xp = namespace(spectra[0].vectors)
    ends = np.cumsum([spectrum.rank for spectrum in spectra]).tolist()
    R, D = ends[-1], spectra[0].vectors.shape[1]
    size = 4 * 8 * R * min(R, D)
    check_memory(size, f"the span of {R} directions", "pass a smaller rank", spectra[0].vectors)
    vectors = xp.concatenate([spectrum.vectors for spectrum in spectra])
    coordinates = principal_rows(vectors.T).T
    squares = (coordinates**2).sum(axis=0)
    tilts_sq = [s.has_gap * s.tail / (n * s.values) for s, n in zip(spectra, counts, strict=True)]
    rounding = max(_SMALLEST_ANGLE_SQ, 10 * precision)
    noise = xp.asarray(np.concatenate(tilts_sq)) @ coordinates**2 / xp.maximum(squares, rounding)
    real = squares > xp.clip(4 * noise, rounding, _CLEAR_ANGLE_SQ)
    coordinates = coordinates[:, real]
    classes = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
    return Span(vectors, classes, coordinates, coordinates / squares[real])
