"""The loop that plays every game: batches, history, progress, interruption and checkpoints."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from ctrlfast._arrays import Array, to_host
from ctrlfast._io.archive import read_tree, write_tree
from ctrlfast._util.progress import progress

History = dict[str, np.ndarray]


class Game(Protocol):
    """Two players. A batch is a host array of row indices, of the same length in every round."""

    def encoder_step(self, batch: np.ndarray) -> None:
        """Move the encoder once."""

    def decoder_phase(self, batch: np.ndarray, steps: int) -> Mapping[str, float]:
        """Move the decoder `steps` times, and return the objectives of the pair as it now is."""

    def snapshot(self) -> dict[str, Array]:
        """Copies of everything that later rounds depend on: weights, moments, counters."""

    def restore(self, state: Mapping[str, Array]) -> None:
        """Go back to a snapshot. One that comes from a file holds NumPy arrays."""


class ArrayGame:
    """The snapshots of a game whose state is the NumPy or CuPy attributes that `state` names."""

    state: tuple[str, ...]

    def snapshot(self) -> dict[str, Array]:
        return {name: getattr(self, name).copy() for name in self.state}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.__dict__.update({name: state[name].copy() for name in self.state})


@dataclass(frozen=True)
class Schedule:
    n_rows: int
    batch_size: int
    epochs: int
    decoder_steps: int
    seed: int

    @property
    def rounds_per_epoch(self) -> int:
        return -(-self.n_rows // self.batch_size)

    @property
    def rounds(self) -> int:
        return self.epochs * self.rounds_per_epoch

    def batches(self, start: int, seed: int) -> Iterator[np.ndarray]:
        """The batches from round `start` on. Each epoch's order depends on its number alone.

        An epoch's last batch is filled up from its first: a few stray rows would give a poor
        gradient, and a captured graph needs one shape.
        """
        size = min(self.batch_size, self.n_rows)
        first, skip = divmod(start, self.rounds_per_epoch)
        for epoch in range(first, self.epochs):
            order = np.random.default_rng([seed, epoch]).permutation(self.n_rows)
            batches = np.resize(order, (self.rounds_per_epoch, size))
            yield from batches[skip if epoch == first else 0 :]


@dataclass(frozen=True)
class Checkpoint:
    """Where a fit is kept, at most `every` seconds behind.

    `identity` stands for the data and the settings. A file with another identity is refused. So is
    one in which `mismatch` finds something else that differs, which it names. It is given the
    file's state, its objectives per round, and the batch of its last round.
    """

    path: str | os.PathLike[str]
    identity: str
    every: float = 30.0
    mismatch: Callable[[Mapping[str, Array], History, np.ndarray], str | None] | None = None


@dataclass(frozen=True)
class _Position:
    """A game after `done` whole rounds. `records` is shared, and may run one round ahead."""

    done: int
    seed: int
    state: Mapping[str, Array]
    records: list[dict[str, float]] = field(default_factory=list)


def play(
    game: Game,
    schedule: Schedule,
    *,
    verbose: bool = False,
    checkpoint: Checkpoint | None = None,
    until: Callable[[Mapping[str, float]], bool] | None = None,
) -> History:
    """Play every round, and return each objective's value per round.

    However the loop ends, the game and the checkpoint are left at the last whole, finite round.
    A checkpoint that exists is resumed, with its own seed. `until` ends the loop early, after
    the first round whose objectives it accepts.
    """
    if checkpoint is not None and os.path.exists(checkpoint.path):
        good = _read(checkpoint, schedule)
        game.restore(good.state)
    else:
        good = _Position(0, schedule.seed, game.snapshot())
        if checkpoint is not None:
            # An unwritable path should fail now, not after the first stretch of work.
            _write(checkpoint, schedule, good)
    written = time.monotonic()

    bar = progress(verbose=verbose, total=schedule.rounds, initial=good.done)
    try:
        for batch in schedule.batches(good.done, good.seed):
            if until is not None and good.records and until(good.records[-1]):
                break
            game.encoder_step(batch)
            objectives = game.decoder_phase(batch, schedule.decoder_steps)
            record = {name: float(value) for name, value in objectives.items()}
            if not all(map(math.isfinite, record.values())):
                game.restore(good.state)
                _warn_not_finite(record, good.done, schedule.rounds)
                break
            good.records.append(record)
            good = _Position(good.done + 1, good.seed, game.snapshot(), good.records)
            bar.set_postfix(record, refresh=False)
            bar.update()
            if checkpoint is not None and time.monotonic() - written >= checkpoint.every:
                _write(checkpoint, schedule, good)
                written = time.monotonic()
    except KeyboardInterrupt:
        game.restore(good.state)
        raise
    finally:
        bar.close()
        if checkpoint is not None:
            _write(checkpoint, schedule, good)
    return _history(good.records)


def _history(records: list[dict[str, float]]) -> History:
    names = records[0] if records else ("Q", "C")
    return {name: np.array([record[name] for record in records]) for name in names}


def _warn_not_finite(record: Mapping[str, float], done: int, rounds: int) -> None:
    values = ", ".join(f"{name} = {value:g}" for name, value in record.items())
    warnings.warn(
        f"the loss is not finite at step {done + 1} of {rounds} ({values}): the fit stopped and "
        "kept the model from before that step. Lower the learning rates, or rescale the data",
        RuntimeWarning,
        stacklevel=4,
    )


def _describe(checkpoint: Checkpoint, schedule: Schedule) -> list[object]:
    sizes = (schedule.n_rows, schedule.batch_size, schedule.decoder_steps)
    return [checkpoint.identity, *map(int, sizes)]


def _write(checkpoint: Checkpoint, schedule: Schedule, position: _Position) -> None:
    tree = {
        "fit": _describe(checkpoint, schedule),
        "seed": int(position.seed),
        "records": position.records[: position.done],
        "state": {name: to_host(value) for name, value in position.state.items()},
    }
    write_tree(checkpoint.path, tree, kind="checkpoint")


def _read(checkpoint: Checkpoint, schedule: Schedule) -> _Position:
    tree = read_tree(checkpoint.path, kind="checkpoint")
    records = tree["records"]
    remedy = "Delete it, or name another file, to start afresh"
    if tree["fit"] != _describe(checkpoint, schedule):
        raise ValueError(
            f"{checkpoint.path} is the checkpoint of a fit with other data or settings. {remedy}"
        )
    if len(records) > schedule.rounds:
        raise ValueError(
            f"{checkpoint.path} is at step {len(records)}, past the {schedule.rounds} steps of "
            f"epochs={schedule.epochs}. {remedy}"
        )
    if checkpoint.mismatch is not None:
        batch = next(schedule.batches(max(len(records) - 1, 0), tree["seed"]))
        if other := checkpoint.mismatch(tree["state"], _history(records), batch):
            raise ValueError(f"{checkpoint.path} is the checkpoint of a fit with {other}. {remedy}")
    return _Position(len(records), tree["seed"], tree["state"], records)
