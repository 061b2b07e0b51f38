import numpy as np
import pytest

from ctrlfast._games.loop import Checkpoint, Schedule, play


class Tally:
    """A game whose state depends on every batch so far, and that can fail in a chosen round."""

    def __init__(self, fail_at=None, failure=None):
        self.state, self.batches = np.zeros(2), []
        self.fail_at, self.failure = fail_at, failure

    def encoder_step(self, batch):
        self.batches.append(batch)
        self.state += [1, np.sin(self.state[1] + batch @ np.arange(len(batch)))]

    def decoder_phase(self, batch, steps):
        if self.state[0] == self.fail_at:
            if self.failure:
                raise self.failure
            self.state[1] = np.nan
        return {"Q": self.state[0], "C": self.state[1] * steps}

    def snapshot(self):
        return {"state": self.state.copy()}

    def restore(self, state):
        self.state = state["state"].copy()


def schedule(**changes):
    settings = {"n_rows": 10, "batch_size": 4, "epochs": 3, "decoder_steps": 2, "seed": 5}
    return Schedule(**settings | changes)


@pytest.mark.parametrize(("batch_size", "shape"), [(4, (3, 4)), (5, (2, 5)), (99, (1, 10))])
def test_every_epoch_visits_every_row_in_batches_of_one_size(batch_size, shape):
    game = Tally()
    history = play(game, schedule(batch_size=batch_size))
    epochs = np.reshape(game.batches, (3, *shape))
    assert all(set(epoch.flat) == set(range(10)) for epoch in epochs)
    assert all(len(set(batch)) == len(batch) for batch in game.batches)
    assert not np.array_equal(epochs[0], epochs[1])
    assert history["Q"].tolist() == list(range(1, len(game.batches) + 1))


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("fail_at", [1, 4, 5, 9])
def test_resuming_repeats_the_unbroken_fit(tmp_path, failure, fail_at):
    whole, resumed = Tally(), Tally()
    expected = play(whole, schedule())
    checkpoint = Checkpoint(tmp_path / "fit", "tally")
    with pytest.raises(failure):
        play(Tally(fail_at, failure), schedule(), checkpoint=checkpoint)
    history = play(resumed, schedule(seed=6), checkpoint=checkpoint)
    assert len(resumed.batches) == 10 - fail_at
    assert resumed.state.tolist() == whole.state.tolist()
    assert history["C"].tolist() == expected["C"].tolist()


def test_checkpoints_are_written_during_the_fit(tmp_path):
    path, copies = tmp_path / "fit", []
    checkpoint = Checkpoint(path, "tally", every=0)
    play(
        Tally(), schedule(), checkpoint=checkpoint, until=lambda _: copies.append(path.read_bytes())
    )
    path.write_bytes(copies[3])
    resumed = Tally()
    play(resumed, schedule(), checkpoint=checkpoint)
    assert len(resumed.batches) == 5


@pytest.mark.parametrize(
    ("identity", "changes", "message"),
    [
        ("other", {}, "other data or settings"),
        ("tally", {"batch_size": 5}, "other data or settings"),
        ("tally", {"epochs": 1}, "past the 3 steps"),
    ],
)
def test_another_fits_checkpoint_is_refused_and_kept(tmp_path, identity, changes, message):
    path = tmp_path / "fit"
    play(Tally(), schedule(), checkpoint=Checkpoint(path, "tally"))
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        play(Tally(), schedule(**changes), checkpoint=Checkpoint(path, identity))
    assert path.read_bytes() == before


def test_an_unwritable_checkpoint_fails_before_any_work(tmp_path):
    game = Tally()
    with pytest.raises(FileNotFoundError):
        play(game, schedule(), checkpoint=Checkpoint(tmp_path / "absent" / "fit", "tally"))
    assert not game.batches


@pytest.mark.parametrize("fail_at", [1, 5])
def test_a_non_finite_loss_keeps_the_last_good_model(fail_at):
    game = Tally(fail_at)
    with pytest.warns(RuntimeWarning, match=f"not finite at step {fail_at} of 9"):
        history = play(game, schedule())
    assert len(history["C"]) == game.state[0] == fail_at - 1
    assert np.isfinite(game.state).all()


def test_an_interrupt_leaves_no_half_played_round():
    game = Tally(5, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        play(game, schedule())
    assert game.state[0] == 4


def test_until_ends_the_loop():
    assert len(play(Tally(), schedule(), until=lambda record: record["Q"] == 4)["Q"]) == 4


def test_only_verbose_prints_to_a_pipe(capsys):
    play(Tally(), schedule())
    assert capsys.readouterr() == ("", "")
    play(Tally(), schedule(), verbose=True)
    assert "9/9" in capsys.readouterr().err
