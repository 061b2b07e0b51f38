"""Networks of the user's own take images, and give them back."""

import numpy as np
import pytest

import ctrlfast as cf

torch = pytest.importorskip("torch")
nn = torch.nn

SHAPE = (2, 4, 3)
IMAGES = np.random.default_rng(0).random((30, *SHAPE), np.float32)
y = np.arange(30) % 2
QUICK = {"n_components": 5, "hidden_size": 8, "epochs": 2, "warmup_epochs": 2, "random_state": 0}


def networks(own=("encoder", "decoder")):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(18, 5), nn.LayerNorm(5))
    both = {"encoder": encoder, "decoder": nn.Sequential(nn.Linear(5, 24), nn.Unflatten(1, SHAPE))}
    return {role: both[role] for role in own}


@pytest.mark.parametrize("game", ["CTRL", "CTRLSG"])
@pytest.mark.parametrize("own", [("encoder", "decoder"), ("encoder",), ("decoder",)], ids=str)
def test_images_give_the_fit_of_rows_that_the_networks_reshape(game, own, tmp_path):
    game, given, rows = getattr(cf, game), networks(own), IMAGES.reshape(30, -1)
    model = game(**given, **QUICK).fit(IMAGES, y)
    if "encoder" in own:
        given["encoder"] = nn.Sequential(nn.Unflatten(1, SHAPE), given["encoder"])
    if "decoder" in own:
        given["decoder"] = nn.Sequential(given["decoder"], nn.Flatten())
    on_rows = game(**given, **QUICK).fit(rows, y)

    cf.save(model, tmp_path / "model")
    Z = on_rows.transform(rows)
    decoded = on_rows.inverse_transform(Z).reshape(IMAGES.shape)
    for fitted in (model, cf.load(tmp_path / "model", into=game(**networks(own)))):
        np.testing.assert_allclose(fitted.transform(IMAGES), Z, atol=1e-5, equal_nan=False)
        np.testing.assert_allclose(fitted.inverse_transform(Z), decoded, atol=1e-5)
        assert np.array_equal(fitted.predict(IMAGES), on_rows.predict(rows))


def test_objectives_see_images_however_they_are_held():
    def consistency(batch):
        assert batch.X.shape[1:] == batch.X_hat.shape[1:] == SHAPE
        return -(batch.X - batch.X_hat).square().mean()

    model = cf.CTRLSG(**networks(), consistency=consistency, **QUICK).fit(torch.tensor(IMAGES), y)
    Z = model.transform(IMAGES)
    channels_last = torch.tensor(IMAGES).to(memory_format=torch.channels_last)
    for held in (list(IMAGES), np.asfortranarray(IMAGES), channels_last):
        assert np.array_equal(model.transform(held), Z)
    assert model.inverse_transform(torch.tensor(Z)).shape == IMAGES.shape
    assert cf.metrics.evaluate(model, IMAGES, y).accuracy == model.score(IMAGES, y)


def test_other_shapes_are_refused():
    model = cf.CTRL(**networks(), **QUICK).fit(IMAGES, y)
    with pytest.raises(ValueError, match=r"images of shape \(2, 4, 3\), not \(4, 3, 2\)"):
        model.transform(IMAGES.transpose(0, 2, 3, 1))
    with pytest.raises(ValueError, match=r"decoder must map.*\(2, 2, 4, 3\), and gave \(2, 24\)"):
        cf.CTRL(decoder=nn.Linear(5, 24), **QUICK).fit(IMAGES, y)
