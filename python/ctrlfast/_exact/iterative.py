"""Maximise Q on the class moments, under the norm budgets, where no closed form applies.

The method is an augmented Lagrangian, with L-BFGS inside, in coordinates that whiten the pooled
moment. Class j's moment is kept as C_jᵀC_j + floor_j·I, with C_j of few rows.
"""

import numpy as np

from ctrlfast._arrays import Array, namespace, to_host
from ctrlfast._exact.certificate import class_bounds
from ctrlfast._exact.lbfgs import Minimizer
from ctrlfast._exact.objective import Objective, Slopes
from ctrlfast._stats.eigen import leading_eigenpairs
from ctrlfast._util.memory import check_memory

_ROUNDS = 150
_STEPS_PER_ROUND = 20
_PENALTY = 10.0
# Variance below this share of the ridge is drowned by it, and is dropped to shrink the problem.
_DROWNED = 0.05
_ZERO = 1e-12
# Q has local maxima. Problems with fewer operations per evaluation than this get several starts.
_CHEAP = 3e5
_SPREADS = (0.05, 0.5, 1.0, 2.0)
# The rounds of a short search, and the steps in each.
_SHORT_LIMITS, _CROWDED_LIMITS = (3, 6), (4, 20)


class WhitenedProblem:
    """Q and the budgets as functions of an encoder of the whitened coordinates.

    Class j has the eigenvalues `values[j]` along the rows `axes[j]`, and `floors[j]` elsewhere.
    """

    def __init__(
        self,
        values: list[np.ndarray],
        axes: list[Array],
        floors: np.ndarray,
        shares: np.ndarray,
        ridge: float,
        objective: Objective,
    ) -> None:
        self.xp = xp = namespace(axes[0])
        self.shares, self.objective, self.d = shares, objective, objective.d
        signals = [own - floor for own, floor in zip(values, floors, strict=True)]
        signals = [
            signal[signal > _DROWNED * min(ridge, signal.max(initial=0))] for signal in signals
        ]
        self.ranks = [len(signal) for signal in signals]
        k, rank, m = len(values), max(*self.ranks, 1), axes[0].shape[1]
        size = min(self.d, m)
        check_memory(
            8 * (3 * k * rank * m + 6 * k * size * min(size, 2 * rank) + 30 * size * m),
            f"the iterative solver for {k} classes in {m} dimensions",
            "pass a smaller n_components or rank",
            axes[0],
        )
        factors = xp.zeros((k, rank, m))
        for factor, rows, signal in zip(factors, axes, signals, strict=True):
            factor[: len(signal)] = xp.asarray(np.sqrt(signal[:, None])) * rows[: len(signal)]
        floors = floors + ridge

        scaled = (factors * xp.asarray(np.sqrt(shares))[:, None, None]).reshape(-1, m)
        variances, rotation = leading_eigenpairs(scaled.T @ scaled)
        least = max(_ZERO * float(variances[0]), _DROWNED * ridge * shares.min())
        m = max(int((variances > least).sum()), 1)
        self.variances = variances[:m] + float(shares @ floors) + _ZERO * variances[0]
        self.whiten = rotation[:m] / xp.sqrt(self.variances[:, None])
        self.factors = (factors.reshape(k * rank, -1) @ self.whiten.T).reshape(k, rank, m)
        self.floors = xp.asarray(floors)

    @property
    def crowded(self) -> bool:
        return len(self.shares) > max(self.d, 64)

    def encode(self, F: Array) -> tuple[Array, Array, Array, Array]:
        """The encoded factors, the gains, each class's spending, and the rotation of the codes.

        Q is the same for any rotation of the codes. After this one the identity is encoded as a
        diagonal matrix, whose entries are the gains.
        """
        k, rank, m = self.factors.shape
        gains, rotation = leading_eigenpairs((F / self.variances) @ F.T)
        gains = self.xp.maximum(gains, 0)
        codes = (self.factors.reshape(-1, m) @ (rotation @ F).T).reshape(k, rank, -1)
        spent = self.xp.einsum("jri,jri->j", codes, codes) + self.floors * gains.sum()
        return codes, gains, spent, rotation

    def quality(self, codes: Array, gains: Array) -> Slopes:
        return self.objective.slopes(codes, gains, self.floors, self.xp.asarray(self.shares))

    def pull_back(self, F: Array, rotation: Array, in_codes: Array, in_isotropic: Array) -> Array:
        """The gradient in F, from those in the codes and in the encoded identity."""
        through_factors = in_codes.reshape(-1, len(F)).T @ self.factors.reshape(-1, F.shape[1])
        return rotation.T @ (through_factors + 2 * in_isotropic @ rotation @ (F / self.variances))

    def start(self, spread: float = _SPREADS[0], seed: int = 0) -> Array:
        """Each class's purest directions, as many as pay, plus noise of relative size `spread`.

        From a random start a class can lose a direction for good, since the gradient vanishes
        with it.
        """
        xp = self.xp
        k, rank, m = self.factors.shape
        directions, gains, owners = [], [], []
        for j, share in enumerate(self.shares):
            factor = self.factors[j, : max(self.ranks[j], 1)]
            purities, axes = leading_eigenpairs(factor @ factor.T)
            bounds = class_bounds(share, np.arange(self.ranks[j] + 1), self.objective.alpha)
            count = min(int(bounds.argmax()), int((purities > _ZERO * purities[0]).sum()))
            directions.append(axes[:count] @ factor / purities[:count, None])
            gains.append(np.diff(bounds)[:count] * to_host(purities[:count] / purities[0]))
            owners.append(np.full(count, j))
        size = min(self.d, m)
        chosen = np.sort(np.argsort(-np.concatenate(gains), kind="stable")[:size])
        owner = np.concatenate(owners)[chosen]
        F = xp.zeros((size, m))
        F[: len(chosen)] = xp.concatenate(directions)[xp.asarray(chosen)]
        F[: len(chosen)] /= xp.asarray(np.sqrt(np.bincount(owner)[owner, None]))

        # Mixtures of the factors do not depend on the signs that `eigh` gave the coordinates.
        mixtures = np.random.default_rng(seed).standard_normal((size, k * rank))
        nudge = xp.asarray(mixtures) @ self.factors.reshape(-1, m)
        F *= xp.where((F * nudge).sum(axis=1, keepdims=True) < 0, -1.0, 1.0)
        if not float(xp.linalg.norm(nudge)):
            return xp.ones_like(F)
        return F + nudge * (spread * (float(xp.linalg.norm(F)) or 1) / xp.linalg.norm(nudge))


def short_search(problem: WhitenedProblem) -> tuple[Array, list[float], bool]:
    """`maximise` in a fixed number of steps, where many encoders are nearly as good as the best.

    That is so under a validated ridge, and with more classes than components.
    """
    F, history, _ = maximise(problem, problem.start(), 1e-6, short=True)
    return F, history, True


def search(problem: WhitenedProblem, tolerance: float) -> tuple[Array, list[float], bool]:
    """`maximise` from each start that the problem can afford. The first of equal results wins."""
    k, rank, m = problem.factors.shape
    size = min(problem.d, m)
    cheap = k * size * (rank * m + size**2) < _CHEAP
    best = maximise(problem, problem.start(), tolerance)
    for seed, spread in enumerate(_SPREADS[1:] if cheap else (), start=1):
        other = maximise(problem, problem.start(spread, seed), tolerance)
        if other[1][-1] > best[1][-1] * (1 + 100 * tolerance):
            best = other
    return best


def maximise(
    problem: WhitenedProblem, F: Array, tolerance: float, short: bool = False
) -> tuple[Array, list[float], bool]:
    """The best feasible encoder from the start F, its Q after each round, and whether Q settled.

    Q has settled when a round changes it by less than the fraction `tolerance`. `short` is for
    `short_search`.
    """
    xp = problem.xp

    def on_boundary(F: Array) -> tuple[Array, float, Array, Array]:
        codes, gains, spent, _ = problem.encode(F)
        codes /= xp.sqrt(spent.max())
        slopes = problem.quality(codes, gains / spent.max())
        prices = (slopes.in_codes * codes).sum(axis=(1, 2)) / 2 + problem.floors * slopes.in_floors
        return F / xp.sqrt(spent.max()), slopes.value, spent, prices

    best, value, spent, prices = on_boundary(F)
    F, history = best, [value]
    # A budget's multiplier is what Q gains from a little more of it.
    multipliers = xp.maximum(prices, 0)
    scale = max(value, _ZERO)
    # One overspending class lowers the feasible Q of all. A short search has no time to mend that,
    # so there a class's penalty must not shrink with its share.
    stiffness = max(1.0, len(problem.shares) / 64) if short else 1.0
    penalty = stiffness * _PENALTY * scale * xp.asarray(problem.shares)
    identity = xp.eye(len(F))

    def loss(F: Array) -> tuple[float, Array]:
        codes, gains, spent, rotation = problem.encode(F)
        slopes = problem.quality(codes, gains)
        active = xp.maximum(multipliers + penalty * (spent - 1), 0)
        charge = float(((active**2 - multipliers**2) / penalty).sum()) / 2
        codes *= 2 * active[:, None, None]
        codes -= slopes.in_codes
        in_isotropic = (active @ problem.floors) * identity - slopes.in_isotropic
        return charge - slopes.value, problem.pull_back(F, rotation, codes, in_isotropic)

    limits = _CROWDED_LIMITS if problem.crowded else _SHORT_LIMITS
    minimizer, (rounds, steps) = Minimizer(), limits if short else (_ROUNDS, _STEPS_PER_ROUND)
    for _ in range(rounds):
        F = minimizer.run(loss, F, steps, gain=tolerance**2 * scale)
        feasible, new_value, spent, _ = on_boundary(F)
        multipliers = xp.maximum(multipliers + penalty * (spent - 1), 0)
        if new_value > history[-1]:
            best = feasible
        history.append(max(history[-1], new_value))
        if abs(new_value - value) <= tolerance * scale:
            return best, history, True
        value, scale = new_value, max(scale, new_value)
    return best, history, False
