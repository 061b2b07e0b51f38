"""Masks, normalisation and a learnt ε² in plain operations, where the kernels do not serve.

`xp` is the namespace of NumPy, CuPy, PyTorch or JAX. Nothing here waits for a device.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ctrlfast._arrays import Array, Library
from ctrlfast._rates.terms import MATRICES, ROWS, Request

# `kLeastNorm` in csrc/common/problem.h: a shorter row is divided by this, and not by its norm.
LEAST_NORM = 1e-12


def kept(xp: Any, x: Array, mask: Array | None) -> Any:
    """`x` (..., n, d) with zeros in place of whatever its masked rows hold. It may be None."""
    return x if mask is None or x is None else xp.where((mask != 0)[..., None], x, 0)


def count_kept(Z: Array, mask: Array | None) -> Any:
    """The number of rows that count, as a divisor: an entry with none gives 1."""
    return Z.shape[-2] if mask is None else (mask != 0).sum(-1).clip(1)


class UnitRows(NamedTuple):
    """Normalised rows, and what leads back to the raw ones."""

    rows: Array
    norms: Array  # (..., n, 1), at least LEAST_NORM
    radial: Array  # `rows`, but zero for a row that was too short to reach unit length

    def along(self, x: Array) -> Array:
        return (self.radial * x).sum(-1)[..., None]

    def project(self, x: Array) -> Array:
        """The Jacobian of the normalisation times `x`. It is symmetric, so serves both modes."""
        return (x - self.along(x) * self.radial) / self.norms


def normalized(xp: Any, Z: Array, constant: Callable = lambda x: x) -> UnitRows:
    """Z with rows of unit length. Its derivatives of every order are finite, even at a zero row.

    `constant` stops derivatives.
    """
    # Dividing by the largest entry first keeps the squares from overflowing or vanishing.
    scale = xp.amax(abs(constant(Z)), -1)[..., None].clip(LEAST_NORM)
    scaled = Z / scale
    squares = (scaled * scaled).sum(-1)[..., None]
    is_long = (scale > LEAST_NORM) | (squares >= 1)
    length = xp.where(is_long, squares, 1) ** 0.5
    rows = scaled / length
    return UnitRows(rows, scale * length, xp.where(is_long, rows, 0))


def prepared(
    xp: Any, request: Request, constant: Callable = lambda x: x
) -> tuple[Request, list[UnitRows]]:
    """An equal request that needs no normalising, and whose masked rows and weights are zero.

    If it has normalised the rows, it also gives them for each source, for `projected`.
    """
    rows = [kept(xp, x.rows, x.mask) for x in request.sources()]
    units = [normalized(xp, Z, constant) for Z in rows] if request.normalize else []
    fields: dict[str, Any] = dict(zip(ROWS, [x.rows for x in units] or rows, strict=False))
    soft = kept(xp, request.membership, request.mask1)
    return request._replace(**fields, membership=soft, normalize=False), units


def projected(units: Sequence[UnitRows], gradients: Sequence[Any]) -> list[Any]:
    """The gradients of a `prepared` request, as those of the one that it was made from."""
    found = [x if x is None else unit.project(x) for unit, x in zip(units, gradients, strict=False)]
    return [*found, *gradients[len(units) :]]


def with_constant_eps_sq(
    library: Library, request: Request, eps_sq: Array, constant: Callable
) -> tuple[Request, Callable[[Sequence[Any]], list[Any]]]:
    """An equal request whose ε² is `eps_sq`, a constant copy of its own, which is being learnt.

    A rate depends on Z/ε alone, or on S/ε². So ε² acts through a factor of the rows that is 1, and
    carries its derivatives. Also returns the map from the new request's gradients to the old one's.
    """
    xp, dtype = library.xp, library.result_dtype(request.rows1)
    factor = library.cast(eps_sq / request.eps_sq, dtype)
    units: list[UnitRows] = []
    request = request.changed(ROWS, lambda Z: library.cast(Z, dtype))._replace(eps_sq=eps_sq)
    if request.terms == MATRICES:
        # The caller may have filled only the lower triangle, and the symmetric gradient meets both.
        S = constant(request.rows1)
        mirrored = xp.tril(S) + xp.tril(S, -1).mT
        request = request._replace(rows1=mirrored + xp.nan_to_num(request.rows1 - S))
    else:
        # Normalising would undo the factor, and NaN in a masked row would reach its gradient.
        (request, units), factor = prepared(xp, request, constant), factor**0.5

    def restore(gradients: Sequence[Any]) -> list[Any]:
        by_rows = [x if x is None else x * factor for x in gradients[:2]]
        return projected(units, [*by_rows, gradients[2]])

    return request.changed(ROWS, lambda Z: Z * factor), restore
