"""Class moments summed chunk by chunk, for data sets that do not fit in memory."""

import math
from operator import attrgetter
from typing import Any, Self

from ctrlfast._arrays import Array, Library, library_of
from ctrlfast._rates import checks, execute
from ctrlfast._rates.api import rate_from_moment
from ctrlfast._rates.rows import count_kept, kept, normalized
from ctrlfast._rates.terms import Source

MAX_ENTRIES = 2**29
# Centring copies rows to float64, this many numbers at a time.
_BLOCK_ENTRIES = 2**22


def _move_origin(grams: Array, step: Array) -> Array:
    """From the Grams of rows [z, 1], those of rows [z - step, 1]. The last entry of `step` is 0."""
    sums, counts = grams[:, -1], grams[:, -1, -1]
    outer = (sums - counts[:, None] * step / 2)[:, :, None] * step
    return grams - (outer + outer.swapaxes(-1, -2))


class ClassMoments:
    """The second moment of each class, and the rates that follow from them.

    Sums are in float64, beside the chunks: in their array library and on their device. JAX chunks
    are summed in NumPy. Nothing here is differentiated.

    Parameters
    ----------
    n_classes : int, default=1
        k. Labels are 0…k-1, and a chunk need not hold every class.
    center : bool, default=False
        Subtract the mean of all rows seen, as if it had been known from the start.
    normalize : bool, default=False
        Scale each row to unit length, as in ``coding_rate``. This comes before any centring.
    backend : {"auto", "native", "reference"}, default="auto"
        As in ``coding_rate``.

    Attributes
    ----------
    counts : array of shape (k,)
        The number of rows in each class.
    moments : array of shape (k, d, d)
        Each class's second moment ZⱼᵀZⱼ/nⱼ. That of an absent class is 0.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> moments = cf.ClassMoments(n_classes=2, normalize=True)
    >>> moments = moments.update([[3.0, 0.0], [1.0, 0.0]], [0, 0])
    >>> moments = moments.update([[0.0, 2.0], [9.0, 9.0]], [1, -100], mask=[True, False])
    >>> moments.counts
    array([2., 1.])
    >>> print(f"{moments.rate_reduction(eps_sq=0.5):.4f}")
    0.2686
    """

    # For accumulators that were pickled before there was such a setting.
    _normalize = False

    def __init__(
        self,
        n_classes: int = 1,
        *,
        center: bool = False,
        normalize: bool = False,
        backend: str = "auto",
    ) -> None:
        checks.check_options("auto", backend, normalize)
        self._n_classes = checks.check_class_count(n_classes)
        self._center = bool(center)
        self._normalize = bool(normalize)
        self._backend = backend
        self._counts: Array = None
        # With centring, the Grams are of rows [z - origin, 1], and so hold the sums of rows too.
        # An origin near the mean keeps a large mean from cancelling the digits of the spread.
        self._grams: Array = None
        self._origin: Array = None

    def update(self, Z: Array, y: Array | None = None, *, mask: Array | None = None) -> Self:
        """Add a chunk of rows. A chunk that is refused changes nothing.

        Parameters
        ----------
        Z : array of shape (n, d)
            The rows.
        y : array of shape (n,), optional
            Labels 0…k-1. They may be left out if there is one class.
        mask : array of shape (n,), optional
            True for the rows that count, as in ``coding_rate``.

        Returns
        -------
        ClassMoments
            This accumulator.
        """
        Z = library_of(Z).for_sums(Z)
        library, k = library_of(Z), self._n_classes
        Z = library.floats(Z, "Z")
        checks.check_rows_shape(library, Z.shape, "Z", may_be_empty=True)
        if Z.ndim != 2:
            raise ValueError(f"Z must have shape (n, d), not {tuple(Z.shape)}; reshape it")
        n, d = Z.shape
        checks.check_order(d, "Z")
        if k * d * d > MAX_ENTRIES:
            raise ValueError(
                f"{k:,} moments of width {d:,} are past the limit of {MAX_ENTRIES:,} numbers; "
                "keep one ClassMoments for each few classes"
            )
        self._check_like(Z, d + self._center, "Z")
        if y is None and k > 1:
            raise ValueError(f"y must hold one label per row, since n_classes is {k}")
        mask = checks.check_mask(library, mask, "mask", Z)
        if y is not None:
            y = library.labels(checks.without_masked(y, mask, "y"), "y", Z)
        for name, x in (("y", y), ("mask", mask)):
            if x is not None:
                checks.check_one_per_row(library, x.shape, name, Z.shape)
        if n == 0:
            return self
        if self._center:
            return self.merge(self._sum_from_origin(library, Z, y, mask))
        backend = execute.choose(library, Z, self._backend)
        grams, counts = backend.grams(library, Source(Z, y, None, mask, self._normalize), k)
        return self._add(grams, counts, None)

    def merge(self, other: "ClassMoments") -> Self:
        """Add the rows that another accumulator has seen, such as one from another process.

        Parameters
        ----------
        other : ClassMoments
            One with the same ``n_classes``, ``center`` and ``normalize``. It is not changed.

        Returns
        -------
        ClassMoments
            This accumulator.
        """
        if not isinstance(other, ClassMoments):
            raise TypeError(f"other must be a ClassMoments, not a {type(other).__name__}")
        settings = attrgetter("_n_classes", "_center", "_normalize")
        if settings(other) != settings(self):
            raise ValueError("other must have the same n_classes, center and normalize")
        if other._grams is None:
            return self
        self._check_like(other._grams, other._grams.shape[-1], "other")
        return self._add(other._grams, other._counts, other._origin)

    @property
    def counts(self) -> Any:
        """The number of rows in each class, with shape (k,)."""
        self._require_rows()
        return self._counts + 0

    @property
    def moments(self) -> Any:
        """Sⱼ = ZⱼᵀZⱼ/nⱼ, with shape (k, d, d). That of an absent class is 0."""
        grams = self._final_grams()
        divisors = library_of(grams).xp.where(self._counts > 0, self._counts, math.inf)
        return grams / divisors[:, None, None]

    def coding_rate(self, *, eps_sq: float | Array) -> Any:
        """``ctrlfast.coding_rate`` of all rows seen.

        Parameters
        ----------
        eps_sq : float or array
            The squared distortion ε².

        Returns
        -------
        scalar
            R(Z), in float64.
        """
        pooled = self._final_grams().sum(0) / self._counts.sum().clip(1)
        return rate_from_moment(pooled, eps_sq=eps_sq, backend=self._backend)

    def class_rates(self, *, eps_sq: float | Array) -> Any:
        """``ctrlfast.class_rates`` of all rows seen.

        Parameters
        ----------
        eps_sq : float or array
            The squared distortion ε².

        Returns
        -------
        array of shape (k,)
            Each R(Zⱼ), in float64. An absent class gives 0.
        """
        return rate_from_moment(self.moments, eps_sq=eps_sq, backend=self._backend)

    def rate_reduction(self, *, eps_sq: float | Array) -> Any:
        """``ctrlfast.rate_reduction`` of all rows seen.

        Parameters
        ----------
        eps_sq : float or array
            The squared distortion ε².

        Returns
        -------
        scalar
            ΔR, in float64.
        """
        within = (self.class_rates(eps_sq=eps_sq) * self._counts).sum() / self._counts.sum().clip(1)
        return self.coding_rate(eps_sq=eps_sq) - within

    def _require_rows(self) -> None:
        if self._grams is None:
            raise ValueError("no rows have been added yet; call update(Z, y) first")

    def _check_like(self, x: Array, width: int, name: str) -> None:
        if self._grams is None:
            return
        if library_of(x) is not library_of(self._grams):
            raise TypeError(f"{name} must be of the same array library as the earlier chunks")
        library_of(x).floats(x, name, self._grams)
        if width != self._grams.shape[-1]:
            raise ValueError(
                f"{name} has width {width - self._center}, but the earlier chunks had "
                f"{self._grams.shape[-1] - self._center}"
            )

    def _sum_from_origin(self, library: Library, Z: Array, y: Array, mask: Array) -> "ClassMoments":
        """A new accumulator that holds this chunk, in which each block starts from its own mean."""
        xp, d, k = library.xp, Z.shape[-1], self._n_classes
        size, backend = max(_BLOCK_ENTRIES // d, 1), execute.choose(library, Z, self._backend)
        chunk = ClassMoments(k, center=True, normalize=self._normalize)
        for start in range(0, len(Z), size):
            rows = Z[start : start + size]
            labels, keep = (x if x is None else x[start : start + size] for x in (y, mask))
            block = library.empty((len(rows), d + 1), Z, xp.float64)
            block[:, :d], block[:, d] = rows, 0
            block = kept(xp, block, keep)
            block = normalized(xp, block).rows if self._normalize else block
            origin = block.sum(0) / count_kept(block, keep)
            block -= origin
            block[:, d] = 1
            grams, counts = backend.grams(library, Source(block, labels, mask=keep), k)
            chunk._add(grams, counts, origin)
        return chunk

    def _add(self, grams: Array, counts: Array, origin: Array) -> Self:
        """Nothing is written in place, so accumulators may share arrays after a merge."""
        if self._grams is None:
            self._grams, self._counts, self._origin = grams, counts, origin
            return self
        if self._center:
            # While every row has been masked, the origin is no mean, and the sums are zero.
            self._origin = library_of(grams).xp.where(self._counts.any(), self._origin, origin)
            grams = _move_origin(grams, self._origin - origin)
        self._grams, self._counts = self._grams + grams, self._counts + counts
        return self

    def _final_grams(self) -> Array:
        self._require_rows()
        if not self._center:
            return self._grams
        mean = self._grams[:, -1].sum(0) / self._counts.sum().clip(1)
        # Assigned to one element, a number would be copied from the host, which waits for a GPU.
        mean[-1:] = 0
        return _move_origin(self._grams, mean)[:, :-1, :-1]
