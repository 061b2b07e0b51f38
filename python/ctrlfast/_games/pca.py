"""PCA as a cooperative game between a semi-orthogonal encoder and decoder."""

import warnings
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ctrlfast._arrays import Array, asarray_like, float_type, namespace
from ctrlfast._data import parameters
from ctrlfast._data.estimator import RowTransformer
from ctrlfast._data.rows import dense_blocks, local, map_rows
from ctrlfast._data.validation import check_finite, check_matrix
from ctrlfast._games.loop import ArrayGame, Schedule, play
from ctrlfast._stats.eigen import leading_eigenpairs, with_fixed_signs
from ctrlfast._util.memory import check_memory
from ctrlfast.projections import project_stiefel

# The share of the total variance below which a product with the covariance is rounding.
_ROUNDING = 1e-14


class Covariance:
    """S, the covariance of X in units of `scale`², held as a matrix unless the rows are smaller."""

    def __init__(self, X: Array, mean: Array, scale: float) -> None:
        self.n, D = X.shape
        blocks = ((block - mean) / scale for block in dense_blocks(X))
        self.wide = self.n < D
        if self.wide:
            self.held = namespace(X).concatenate(list(blocks))
            self.trace = float((self.held**2).sum()) / self.n
        else:
            self.held = sum(block.T @ block for block in blocks) / self.n
            self.trace = float(self.held.trace())

    def __matmul__(self, basis: Array) -> Array:
        return self.held.T @ (self.held @ basis) / self.n if self.wide else self.held @ basis


def _mean_and_scale(X: Array) -> tuple[Array, float]:
    """The mean row, and the largest distance of an entry from its column's mean."""
    xp = namespace(X)
    total: Array = 0.0
    lowest, highest = np.float64(np.inf), np.float64(-np.inf)
    with np.errstate(over="ignore", invalid="ignore"):
        for block in dense_blocks(X):
            total = total + block.sum(axis=0, dtype=np.float64)
            lowest = xp.minimum(block.min(axis=0), lowest)
            highest = xp.maximum(block.max(axis=0), highest)
        mean = total / X.shape[0]
        spread = xp.maximum(highest - mean, mean - lowest)
        check_finite(spread**2, X)
    return mean, float(spread.max()) or 1.0


class BestResponses(ArrayGame):
    """Both players want a small ‖X - X FᵀGᵀ‖², and each has a best response in closed form.

    Against G the encoder's is Gᵀ. Against F the decoder's is the polar factor of S Fᵀ. Together
    they are subspace iteration, which is slow where eigenvalues lie close. So the encoder answers
    the decoder that it expects next, by Nesterov's extrapolation.
    """

    state = "F", "G", "previous", "streak"

    def __init__(self, covariance: Covariance, G: Array) -> None:
        self.S, self.xp = covariance, namespace(G)
        self.F, self.G, self.previous, self.streak = G.T, G, G, np.int64(0)

    def encoder_step(self, batch: np.ndarray) -> None:
        lead = float(self.streak / (self.streak + 3))
        self.F = project_stiefel(self.G + lead * (self.G - self.previous)).T

    def decoder_phase(self, batch: np.ndarray, steps: int) -> dict[str, float]:
        xp, basis = self.xp, self.F.T
        product = self.S @ basis
        # The shift holds the directions of no variance still.
        floor = _ROUNDING * self.S.trace or 1.0
        self.previous, self.G = self.G, project_stiefel(product + floor * basis)
        overshot = float(((basis - self.G) * (self.G - self.previous)).sum()) > 0
        self.streak = np.int64(0 if overshot else self.streak + 1)

        error = self.S.trace + float((product * (basis - 2 * self.G)).sum())
        # How far S moves each principal axis within F out of F's span, for its own variance.
        variances, axes = xp.linalg.eigh(self.F @ product)
        leak = xp.linalg.norm((product - basis @ (self.F @ product)) @ axes, axis=0)
        residual = (xp.maximum(leak - floor, 0) / xp.maximum(variances, floor)).max()
        return {"C": -max(error, 0) / (self.S.trace or 1.0), "residual": float(residual)}


@parameters.declared
class PCAGame(RowTransformer):
    """Principal components as the equilibrium of a game: Pai et al., definition 8.

    A semi-orthogonal encoder F and decoder G both minimise the squared error of the centred rows,
    by best responses in turn. The result is then rotated to the principal axes, which changes
    neither utility. NumPy and CuPy arrays are both worked on where they lie, in float64.
    ``fit`` reads X twice, a block at a time, so X may be larger than memory.

    Parameters
    ----------
    n_components : int, optional
        The code size d, at most D. By default min(n, D).
    max_iter : int, default=2000
        The most rounds to play. Reaching it gives a ``ConvergenceWarning``.
    tol : float, default=1e-9
        Stop once the covariance moves no axis out of the subspace by more than this share
        of the axis's variance.
    random_state : int, Generator or RandomState, optional
        Seeds the decoder's start.
    verbose : bool, default=False
        Always show a progress bar. Otherwise it shows on a terminal, once a fit proves
        long.

    Attributes
    ----------
    encoder_ : array of shape (d, D)
        F, with the order and signs of scikit-learn's ``PCA.components_``.
    decoder_ : array of shape (D, d)
        G, the transpose of F.
    mean_ : array of shape (D,)
        The mean row.
    explained_variance_ : array of shape (d,)
        The variance along each axis, with the divisor n - 1.
    history_ : dict of arrays
        For each round, "C" is minus the share of the variance that is lost, and "residual"
        is what ``tol`` bounds.
    n_iter_ : int
        The rounds that were played.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> game = cf.PCAGame(1, random_state=0).fit([[0, 0], [3, 4], [6, 8]])
    >>> game.encoder_.round(3)
    array([[0.6, 0.8]])
    """

    __module__ = "ctrlfast"

    n_components: int | None = parameters.integer(None)
    _: KW_ONLY
    max_iter: int = parameters.integer(2000)
    tol: float = parameters.positive(1e-9, zero=True)
    random_state: Any = None
    verbose: bool = False

    def fit(self, X: Any, y: Any = None) -> Self:
        """Play the game until it settles.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._fitting():
            X = local(self._rows(X, reset=True))
            (n, D), xp = X.shape, namespace(X)
            d = int(self.n_components or min(n, D))
            if d > D:
                raise ValueError(f"n_components={d} exceeds n_features={D} of X")
            check_memory(8 * D * (2 * min(n, D) + 10 * d), "the game", "lower n_components", X)

            mean, scale = _mean_and_scale(X)
            S = Covariance(X, mean, scale)
            start = parameters.make_generator(self.random_state).standard_normal((D, d))
            game = BestResponses(S, project_stiefel(xp.asarray(start)))
            # Every round sees all rows through S, so an epoch is one round of one "row".
            self.history_ = play(
                game,
                Schedule(n_rows=1, batch_size=1, epochs=self.max_iter, decoder_steps=1, seed=0),
                verbose=self.verbose,
                until=lambda record: record["residual"] <= self.tol,
            )
            self.n_iter_ = len(self.history_["residual"])
            if (residual := self.history_["residual"][-1]) > self.tol:
                warnings.warn(
                    f"the residual is {residual:.1e} after max_iter={self.max_iter} rounds, above "
                    f"tol={self.tol:g}: raise either. Close eigenvalues converge slowly",
                    ConvergenceWarning,
                    stacklevel=2,
                )

            variances, axes = leading_eigenpairs(game.G.T @ (S @ game.G))
            self.encoder_ = with_fixed_signs(axes @ game.G.T).astype(float_type(X), order="C")
            self.decoder_ = self.encoder_.T.copy()
            self.mean_ = mean
            self.explained_variance_ = variances.clip(0) * (scale**2 * n / max(n - 1, 1))
        return self

    def _centred(self, block: Array) -> Array:
        block = check_matrix(block)
        return block - asarray_like(self.mean_, block, block.dtype)

    def transform(self, X: Any) -> Array:
        """Encode rows: Z = (X - mean) Fᵀ.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.

        Returns
        -------
        array of shape (n, d)
            The codes.
        """
        X = local(self._rows(X))
        F = asarray_like(self.encoder_, X, float_type(X))
        return map_rows(lambda block: self._centred(block) @ F.T, X, dense=True)

    def inverse_transform(self, Z: Any) -> Array:
        """Decode features: X̂ = Z Gᵀ + mean.

        Parameters
        ----------
        Z : array-like of shape (n, d)
            The codes.

        Returns
        -------
        array of shape (n, D)
            The decoded rows.
        """
        Z = self._codes(Z)
        return Z @ asarray_like(self.decoder_, Z, Z.dtype).T + asarray_like(self.mean_, Z, Z.dtype)

    def score(self, X: Any, y: Any = None) -> float:
        """The players' utility per row: minus the mean squared distance from X̂ to X.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.
        y : None
            Ignored.

        Returns
        -------
        float
            At most 0. Higher is better.
        """
        X = local(self._rows(X))
        F, G = (asarray_like(weights, X, np.float64) for weights in (self.encoder_, self.decoder_))
        errors = (block - block @ F.T @ G.T for block in map(self._centred, dense_blocks(X)))
        return -sum(float((error**2).sum()) for error in errors) / X.shape[0]

    @property
    def _n_features_out(self) -> int:
        return len(self.encoder_)
