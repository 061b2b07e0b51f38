"""A checkpoint is resumed only by the code and the frozen weights that wrote it."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ctrlfast as cf

torch = pytest.importorskip("torch")
nn = torch.nn

X, y = cf.datasets.make_subspaces(12, 6, (2, 2), random_state=0)
QUICK = {"hidden_size": 8, "batch_size": 16, "epochs": 1, "warmup_epochs": 1, "random_state": 0}
RELEASED = Path(__file__).parents[1] / "saved_models" / "first-release-checkpoint"


def fit(path, game="CTRLSG", **settings):
    return getattr(cf, game)(**QUICK | settings, checkpoint=path).fit(X, y)


def rate(batch, eps_sq=1.0):
    return cf.coding_rate(batch.Z, eps_sq=eps_sq)


def closing_over(weight):
    return lambda batch: -weight * (batch.Z_hat - batch.Z).square().mean()


class Encoder(nn.Module):
    """Its `extra_repr` shows none of what may differ."""

    def __init__(self, frozen=0, buffer=0, gain=1.0, start=0):
        super().__init__()

        def draw(seed):
            return torch.randn(6, 6, generator=torch.Generator().manual_seed(seed))

        self.frozen = nn.Parameter(draw(frozen), requires_grad=False)
        self.weight = nn.Parameter(draw(10 + start))
        self.register_buffer("projection", draw(20 + buffer))
        self.register_buffer("calls", draw(30 + start))
        self.gain = gain

    def forward(self, rows):
        self.calls += self.training
        return self.gain * nn.functional.normalize(
            rows @ self.frozen @ self.projection @ self.weight
        )


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"quality": lambda b: rate(b)}, {"quality": lambda b: b.Z[:, 0].mean()}, "Q was"),
        ({"quality": partial(rate)}, {"quality": partial(rate, eps_sq=0.99)}, "Q was"),
        ({"consistency": closing_over(1)}, {"consistency": closing_over(1.01)}, "C was"),
        ({"encoder": Encoder()}, {"encoder": Encoder(gain=1.1)}, "objectives or networks"),
        ({"encoder": Encoder()}, {"encoder": Encoder(frozen=1)}, "weights .encoder.frozen"),
        ({"encoder": Encoder()}, {"encoder": Encoder(buffer=1)}, "weights .encoder.projection"),
        (
            {"decoder": Encoder(), "game": "CTRL"},
            {"decoder": Encoder(frozen=1), "game": "CTRL"},
            "weights .decoder.frozen",
        ),
    ],
)
def test_other_code_or_frozen_weights_are_refused_and_the_file_kept(first, second, cause, tmp_path):
    path = tmp_path / "fit"
    expected = fit(path, **first).transform(X)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"checkpoint of a fit with other.*{cause}.*Delete it"):
        fit(path, **second)
    assert path.read_bytes() == before
    assert np.array_equal(fit(path, **first).transform(X), expected)


def test_what_training_changes_may_start_elsewhere_at_every_resumption(tmp_path):
    for epochs in (1, 2, 3):
        resumed = fit(tmp_path / "fit", encoder=Encoder(start=epochs - 1), epochs=epochs)
    assert np.array_equal(resumed.transform(X), fit(None, encoder=Encoder(), epochs=3).transform(X))
    with pytest.raises(ValueError, match="frozen weights"):
        fit(tmp_path / "fit", encoder=Encoder(buffer=1), epochs=3)


def test_an_objective_that_draws_random_numbers_is_still_told_apart(tmp_path):
    def noisy(shift):
        return lambda batch: rate(batch) * (shift + 0.01 * torch.randn(()))

    fit(tmp_path / "fit", quality=noisy(1))
    with pytest.raises(ValueError, match="Q was"):
        fit(tmp_path / "fit", quality=noisy(2), epochs=2)
    resumed = fit(tmp_path / "fit", quality=noisy(1), epochs=2)
    assert np.array_equal(resumed.transform(X), fit(None, quality=noisy(1), epochs=2).transform(X))


def test_a_checkpoint_of_the_first_release_goes_on(tmp_path):
    """That release wrote it by `fit(path, encoder=Encoder(), quality=rate)` on the saved rows."""
    path = shutil.copy(RELEASED / "CTRLSG.checkpoint", tmp_path)
    with np.load(RELEASED / "CTRLSG.npz") as saved:
        rows, labels, codes = saved["rows"], saved["labels"], saved["codes_after_two_epochs"]
        encoder = Encoder()
        encoder.load_state_dict({name: torch.tensor(saved[name]) for name in encoder.state_dict()})
    nn.init.eye_(encoder.weight)  # so that a fresh start would show
    model = cf.CTRLSG(**QUICK | {"epochs": 2}, encoder=encoder, quality=rate, checkpoint=path)
    found = model.fit(rows, labels).transform(rows)
    np.testing.assert_allclose(found, codes, atol=5e-6, equal_nan=False)
