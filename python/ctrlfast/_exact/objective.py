"""Q and its gradients, where the codes of class j have the moment C_jᵀC_j + floor_j·diag(g)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ctrlfast._arrays import Array, namespace, on_device
from ctrlfast._data.rows import spans
from ctrlfast._rates.api import rate_from_moment

# The range of d/ε² in which float64 resolves the rates and their differences.
_SCALES = (1e-8, 1e11)
# Moments with fewer entries than this are quicker to form than to avoid.
_FEW_ENTRIES = 2**15
_CACHED_ENTRIES = 2**16


class Slopes(NamedTuple):
    value: float
    in_codes: Array  # (k, r, m)
    in_isotropic: Array  # (m, m) in the matrix diag(g), its other entries included
    in_floors: Array  # (k,)


@dataclass(frozen=True)
class Objective:
    """The rate reduction of codes with `d` coordinates, of which all but the first m are zero."""

    d: int
    eps_sq: float
    backend: str

    def __post_init__(self) -> None:
        if not _SCALES[0] <= self.alpha <= _SCALES[1]:
            raise ValueError(
                f"with {self.d} components eps_sq must be from {self.d / _SCALES[1]:g} to "
                f"{self.d / _SCALES[0]:g}, not {self.eps_sq:g}: outside that, rounding hides Q"
            )

    @property
    def alpha(self) -> float:
        return self.d / self.eps_sq

    def value(self, codes: Array, shares: Array) -> float:
        """Q with no floors, for the factors `codes` (k, r, m)."""
        own = self._rates(codes @ codes.transpose(0, 2, 1))
        return float(self._rates(_weighted_gram(codes, shares)) - shares @ own)

    def slopes(self, codes: Array, gains: Array, floors: Array, shares: Array) -> Slopes:
        """Q and its gradients, for the factors `codes` (k, r, m) and the vector g of `gains`."""
        k, rank, m = codes.shape
        thin = 2 * rank <= m and k * m * m > _FEW_ENTRIES
        return (self._by_factors if thin else self._by_moments)(codes, gains, floors, shares)

    def _by_moments(self, codes: Array, gains: Array, floors: Array, shares: Array) -> Slopes:
        xp, (k, _, m) = namespace(codes), codes.shape
        moments = xp.empty((k + 1, m, m))
        xp.matmul(codes.transpose(0, 2, 1), codes, out=moments[1:])
        moments.reshape(k + 1, -1)[1:, :: m + 1] += floors[:, None] * gains
        moments[0] = (shares @ moments[1:].reshape(k, -1)).reshape(m, m)
        rates, slopes = self._rates(moments, return_grad=True)
        slopes = shares[:, None, None] * (slopes[0] - slopes[1:])
        flat = slopes.reshape(k, -1)
        value, in_isotropic = float(rates[0] - shares @ rates[1:]), (floors @ flat).reshape(m, m)
        return Slopes(value, 2 * codes @ slopes, in_isotropic, flat[:, :: m + 1] @ gains)

    def _by_factors(self, codes: Array, gains: Array, floors: Array, shares: Array) -> Slopes:
        """No (k, m, m) array is made. With the diagonal matrix D_j = I + α·floor_j·diag(g),

        logdet(D_j + αC_jᵀC_j) = logdet D_j + logdet(I + α C_j D_j⁻¹ C_jᵀ).
        """
        xp, alpha, m, masses = namespace(codes), self.alpha, codes.shape[2], shares * floors
        pooled = _weighted_gram(codes, shares) + xp.diag(masses.sum() * gains)
        rate, slope = self._rates(pooled, return_grad=True)

        raised = alpha * floors[:, None] * gains
        inverses, rates = 1 / (1 + raised), xp.log1p(raised).sum(axis=1) / 2
        # The slopes of the classes' rates in diag(g): their sum, and each one's diagonal.
        summed, diagonals = xp.diag(masses @ inverses / 2), inverses / 2
        in_codes = (codes.reshape(-1, m) @ slope).reshape(codes.shape)
        for span in _class_blocks(codes):
            damped = codes[span] * inverses[span, None]
            rest, slopes = self._rates(damped @ codes[span].transpose(0, 2, 1), return_grad=True)
            pulls = slopes @ damped
            rates[span] += rest
            diagonals[span] -= xp.einsum("jri,jri->ji", pulls, damped)
            damped *= masses[span, None, None]
            summed -= damped.reshape(-1, m).T @ pulls.reshape(-1, m)
            in_codes[span] -= pulls
        in_codes *= 2 * shares[:, None, None]
        in_isotropic = masses.sum() * slope - alpha * summed
        in_floors = shares * ((slope.diagonal() - alpha * diagonals) @ gains)
        return Slopes(float(rate - shares @ rates), in_codes, in_isotropic, in_floors)

    def _rates(self, moments: Array, **options: Any) -> Any:
        """½ logdet(I + α·moments), whatever their order."""
        eps_sq = moments.shape[-1] / self.alpha
        return rate_from_moment(moments, eps_sq=eps_sq, backend=self.backend, **options)


def _class_blocks(codes: Array) -> list[slice]:
    """Spans of classes whose codes stay in a core's cache."""
    k, rank, m = codes.shape
    return spans(k, k if on_device(codes) else max(1, _CACHED_ENTRIES // (rank * m or 1)))


def _weighted_gram(codes: Array, shares: Array) -> Array:
    roots = namespace(codes).sqrt(shares)[:, None, None]
    blocks = ((codes[s] * roots[s]).reshape(-1, codes.shape[2]) for s in _class_blocks(codes))
    return sum(block.T @ block for block in blocks)
