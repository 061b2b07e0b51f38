"""GDMax for the linear games: per batch, one encoder step, then many decoder steps."""

import math
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ctrlfast._arrays import Array, float_type, library_of, namespace, to_host
from ctrlfast._data.parameters import make_generator
from ctrlfast._data.rows import gather_rows, row_blocks, take_rows
from ctrlfast._games import decoder as reference
from ctrlfast._games.linear import LinearEstimator
from ctrlfast._games.loop import ArrayGame, History, Schedule, play
from ctrlfast._rates import execute, native
from ctrlfast._rates.api import coding_rate, rate_distance, rate_reduction
from ctrlfast._stats.statistics import ClassStatistics
from ctrlfast._util.memory import check_memory
from ctrlfast.projections import project_class_norms, project_stiefel

# Python sees Ctrl-C only between native calls, so a phase of more than about a second is split.
_OPERATIONS_PER_CALL = 5e10
_OVERHEAD_PER_STEP = 5e5
# The paper names none. Without it, its 20 steps leave singular values 15% short of an isometry's.
_SGD_MOMENTUM = 0.9


class LinearPlayers(ArrayGame, ABC):
    """A linear encoder F (d, D) and decoder G (D, d). The encoder ascends Q - C, the decoder C."""

    stiefel: ClassVar[bool]
    state = "F", "G", "encoder_moments", "decoder_moments", "steps_taken"

    def __init__(
        self, X: Array, labels: np.ndarray, F: Array, G: Array, settings: LinearEstimator
    ) -> None:
        self.X, self.labels, self.settings = X, labels, settings
        self.n_classes = int(labels.max()) + 1
        if self.stiefel:
            F, G = project_stiefel(F), project_stiefel(G)
        self.xp = xp = namespace(F)
        self.options: dict[str, Any] = {"eps_sq": settings.eps_sq, "backend": settings.backend}
        self.distance: Any = partial(rate_distance, n_classes=self.n_classes, **self.options)
        self.F, self.G = xp.ascontiguousarray(F), xp.ascontiguousarray(G)
        # Adam's two moments. SGD keeps its velocity in the first.
        self.encoder_moments = xp.zeros((2, *F.shape), F.dtype)
        self.decoder_moments = xp.zeros((2, *G.shape), G.dtype)
        self.steps_taken = np.zeros(2, np.int64)  # by the encoder, by the decoder

    @abstractmethod
    def quality(self, codes: Array, labels: Array) -> tuple[Array, Array]:
        """Q, and its gradient in the codes."""

    @abstractmethod
    def moved_encoder(self, gradient: Array, rows: Array, labels: Array) -> Array:
        """F after one feasible step up `gradient`."""

    def encoder_objective(self, rows: Array, labels: Array) -> tuple[Array, Array]:
        """Q - C, and its gradient through both uses of F."""
        codes = rows @ self.F.T
        decoded = codes @ self.G.T
        quality, of_codes = self.quality(codes, labels)
        recoded = decoded @ self.F.T
        distance, (of_real, of_decoded) = self.distance(codes, recoded, labels, return_grad=True)
        of_codes = of_codes + of_real + of_decoded @ self.F @ self.G
        return quality + distance, of_codes.T @ rows + of_decoded.T @ decoded

    def encoder_step(self, batch: np.ndarray) -> None:
        rows, labels = self._gather(batch)
        self.steps_taken[0] += 1
        _, gradient = self.encoder_objective(rows, labels)
        if self.xp.isfinite(gradient).all():
            self.F = self.xp.ascontiguousarray(self.moved_encoder(gradient, rows, labels))
        else:
            self.F[...] = math.nan

    def decoder_phase(self, batch: np.ndarray, steps: int) -> dict[str, float]:
        rows, labels = self._gather(batch)
        codes = rows @ self.F.T
        if not self.xp.isfinite(codes).all():
            return {"Q": math.nan, "C": math.nan}
        self._move_decoder(codes, self.labels[batch], steps)
        recoded = codes @ (self.F @ self.G).T
        distance = self.distance(codes, recoded, labels)
        return {"Q": float(self.quality(codes, labels)[0]), "C": -float(distance)}

    def final_decoder_phase(self, factors: list[np.ndarray]) -> None:
        """One more phase, on codes that stand for all rows. If it diverges, G stays as it was.

        Many decoders match a batch's moments, and most of them do not match the whole data's.
        `factors` are rows L with LᵀL the second moment of a class's codes.
        """
        before, labels = self.G.copy(), np.repeat(np.arange(len(factors)), list(map(len, factors)))
        codes = self.xp.asarray(np.concatenate([L * len(L) ** 0.5 for L in factors]), before.dtype)
        self._move_decoder(codes, labels, self.settings.decoder_steps)
        if not self.xp.isfinite(self.G).all():
            self.G = before

    def _move_decoder(self, codes: Array, labels: np.ndarray, steps: int) -> None:
        """`codes` are sorted by class. `labels` are on the host, in any order."""
        backend = execute.choose(library_of(codes), codes, self.settings.backend)
        phase = native if backend is native else reference
        ascending = self.xp.asarray(np.sort(labels), dtype=np.int64)
        largest_class = int(np.bincount(labels).max())
        n, (d, D) = len(codes), self.F.shape
        cost = _OVERHEAD_PER_STEP + (12 if self.stiefel else 4) * d * d * D + 10 * n * d * d
        stride = math.ceil(_OPERATIONS_PER_CALL / cost)
        for done in range(0, steps, stride):
            phase.decoder_phase(
                self.xp.ascontiguousarray(codes),
                ascending,
                self.n_classes,
                largest_class,
                self.F,
                self.G,
                *self.decoder_moments,
                eps_sq=float(self.settings.eps_sq),
                rate=float(self.settings.decoder_lr),
                steps_taken=int(self.steps_taken[1]) + done,
                steps=min(stride, steps - done),
                stiefel=self.stiefel,
            )
        self.steps_taken[1] += steps

    def _gather(self, batch: np.ndarray) -> tuple[Array, Array]:
        """The batch's rows and labels, sorted by class as the decoder phase needs them."""
        batch = batch[np.argsort(self.labels[batch], kind="stable")]
        rows = self.xp.ascontiguousarray(take_rows(self.X, batch), dtype=self.F.dtype)
        return rows, self.xp.asarray(self.labels[batch], dtype=np.int64)


class MultipleSubspaces(LinearPlayers):
    """CTRL-MSP: Q is the rate reduction, and F takes Adam steps within the classes' budgets."""

    stiefel = False

    def quality(self, codes: Array, labels: Array) -> tuple[Array, Array]:
        return rate_reduction(
            codes, labels, n_classes=self.n_classes, return_grad=True, **self.options
        )

    def moved_encoder(self, gradient: Array, rows: Array, labels: Array) -> Array:
        first, second = self.encoder_moments
        move = reference.adam_move(first, second, gradient, gradient**2, int(self.steps_taken[0]))
        return project_class_norms(self.F + float(self.settings.encoder_lr) * move, rows, labels)


class SingleSubspace(LinearPlayers):
    """CTRL-SSP: Q is the coding rate, and F takes Riemannian SGD steps with momentum."""

    stiefel = True

    def quality(self, codes: Array, labels: Array) -> tuple[Array, Array]:
        return coding_rate(codes, return_grad=True, **self.options)

    def moved_encoder(self, gradient: Array, rows: Array, labels: Array) -> Array:
        velocity = self.encoder_moments[0]
        velocity[...] = reference.tangent(self.F, _SGD_MOMENTUM * velocity + gradient)
        return reference.retract(self.F, float(self.settings.encoder_lr) * velocity)


def solve(
    players: type[LinearPlayers], X: Array, labels: np.ndarray, settings: LinearEstimator
) -> tuple[Array, Array, History]:
    """F, G and the history. The F of CTRL-MSP is scaled to put the tightest class at its budget."""
    F, G, schedule = _start(X, settings._code_size(), settings)
    game = players(X, labels, F, G, settings)
    history = play(game, schedule, verbose=settings.verbose)
    statistics = _code_statistics(game.F.astype(np.float64), X, labels)
    # Steps were projected on their batch alone. This scale keeps FG, so the loop stays closed.
    scale = 1.0 if game.stiefel else math.sqrt(statistics.energies().max()) or 1.0
    if len(history["C"]) == schedule.rounds:
        game.final_decoder_phase([L / scale for L in statistics.moment_factors()])
    return game.F / scale, game.G * scale, history


def _start(X: Array, n_components: int, settings: LinearEstimator) -> tuple[Array, Array, Schedule]:
    """Gaussian F and G of variance 1/fan-in, drawn on the host so that a seed serves any device.

    Projection shrinks F only along the data. A larger start would keep magnifying the noise.
    """
    remedy = "lower n_components, or use solver='exact'"
    check_memory(16 * 8 * n_components * X.shape[1], "both maps and Adam's moments", remedy, X)
    rng = make_generator(settings.random_state)
    seed = int(rng.integers(2**63))
    xp = namespace(take_rows(X, slice(1)))
    F, G = xp.asarray(rng.standard_normal((2, n_components, X.shape[1])).astype(float_type(X)))
    schedule = Schedule(
        X.shape[0], settings.batch_size, settings.epochs, settings.decoder_steps, seed
    )
    return F / math.sqrt(X.shape[1]), G.T / math.sqrt(n_components), schedule


def _code_statistics(F: Array, X: Array, labels: np.ndarray) -> ClassStatistics:
    spans = row_blocks(len(labels), max(F.shape))
    blocks = ((to_host(gather_rows(X, rows) @ F.T), labels[rows]) for rows in spans)
    return ClassStatistics.of_blocks(blocks, labels.max() + 1, len(F))
