"""The networks' classifier: its scores, the released rule, and files that lack it."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import get_scorer

import ctrlfast as cf

torch = pytest.importorskip("torch")

X, y = cf.datasets.make_subspaces(80, 12, (2, 2, 2), noise=0.05, random_state=0)
QUICK = {"hidden_size": 32, "epochs": 1, "warmup_epochs": 60, "warmup_lr": 0.02, "random_state": 0}


def nearest_subspace(model, rows):
    Z, d = model.transform(rows), model.n_components_
    inverses = np.linalg.inv(np.eye(d) + d / model.eps_sq * model.class_moments_)
    return model.classes_[np.einsum("nd,kde,ne->nk", Z, inverses, Z).argmin(1)]


@pytest.mark.parametrize("game", ["CTRLSG", "CTRL"])
def test_probabilities_match_the_accuracy_on_new_rows(game):
    model = getattr(cf, game)(**QUICK).fit(X[::2], y[::2])
    rows, labels = X[1::2], y[1::2]
    probabilities = model.predict_proba(rows)
    assert np.array_equal(probabilities.argmax(1), model.predict(rows))
    assert abs(probabilities.max(1).mean() - model.score(rows, labels)) < 0.08
    assert get_scorer("roc_auc_ovr")(model, rows, labels) > 0.95
    stray = np.random.default_rng(0).standard_normal(rows.shape) * rows.std()
    assert np.median(model.score_samples(stray)) < np.median(model.score_samples(rows))


def test_a_file_of_format_1_keeps_its_rule():
    old = cf.load(Path(__file__).parents[1] / "saved_models" / "first-release" / "CTRLSG.ctrl")
    rows = np.random.default_rng(0).standard_normal((200, old.n_features_in_))
    assert np.array_equal(old.predict(rows), nearest_subspace(old, rows))
    assert np.array_equal(old.classes_[old.predict_proba(rows).argmax(1)], old.predict(rows))


def test_a_class_of_large_norm_does_not_take_every_row():
    rows = np.random.default_rng(0).standard_normal((400, 4))
    labels = np.arange(400) % 2
    rows[labels == 1] *= 30
    identity = torch.nn.Identity()
    model = cf.CTRLSG(encoder=identity, decoder=identity, epochs=1, warmup_epochs=0)
    assert model.fit(rows, labels).score(rows, labels) > 0.95
    assert model.choice_["classifier"] == "gaussian"
    with pytest.warns(UserWarning, match="no better than chance.*order of X"):
        model.fit(rows, np.arange(400) // 200)
