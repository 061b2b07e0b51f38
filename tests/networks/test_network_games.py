"""CTRLSG and CTRL: their moves, against the definitions, and what they learn."""

import numpy as np
import pytest

import ctrlfast as cf

torch = pytest.importorskip("torch")
nn = torch.nn

X, y = cf.datasets.make_subspaces(20, 12, (2, 2, 3), random_state=0)


def assert_close(found, expected, atol=1e-9):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol, equal_nan=False)


def rate(Z):
    n, d = Z.shape
    return torch.logdet(torch.eye(d) + d / (n * 0.5) * Z.T @ Z) / 2


def reduction(Z):
    return rate(Z) - sum((y == j).mean() * rate(Z[y == j]) for j in range(3))


def distance(Z, Z_hat):
    pairs = [(Z[y == j], Z_hat[y == j]) for j in range(3)]
    return sum(rate(torch.cat(pair)) - (rate(pair[0]) + rate(pair[1])) / 2 for pair in pairs)


def pair():
    torch.manual_seed(0)
    f = nn.Sequential(nn.Linear(12, 9), nn.Tanh(), nn.Linear(9, 8))
    g = nn.Sequential(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 12))
    return f.double(), g.double()


def assert_same_weights(model, f, g):
    for found, expected in ((model.encoder_, f), (model.decoder_, g)):
        for a, b in zip(found.parameters(), expected.parameters(), strict=True):
            assert_close(a.detach(), b.detach(), 1e-7)


def ascend(optimizer, utility):
    optimizer.zero_grad()
    (-utility).backward()
    optimizer.step()


SETTINGS = {
    "warmup_epochs": 0,
    "eps_sq": 0.5,
    "batch_size": 60,
    "epochs": 3,
    "encoder_lr": 0.01,
    "decoder_lr": 0.02,
}


def test_sequential_game_is_gdmax_and_records_c_after_each_phase():
    f, g = pair()
    model = cf.CTRLSG(encoder=f, decoder=g, decoder_steps=4, **SETTINGS).fit(X, y)
    first, second = torch.optim.Adam(f.parameters(), 0.01), torch.optim.Adam(g.parameters(), 0.02)
    rows = torch.from_numpy(X)
    for step in range(3):
        ascend(first, reduction(f(rows)) + distance(f(rows), f(g(f(rows)))))
        for _ in range(4):
            ascend(second, -distance(f(rows), f(g(f(rows)))))
        assert_close(model.history_["Q"][step], reduction(f(rows)).item())
        assert_close(model.history_["C"][step], -distance(f(rows), f(g(f(rows)))).item())
    assert_same_weights(model, f, g)


def test_simultaneous_game_moves_both_players_from_one_point():
    f, g = pair()
    model = cf.CTRL(encoder=f, decoder=g, **SETTINGS).fit(X, y)
    groups = [
        {"params": f.parameters(), "lr": 0.01},
        {"params": g.parameters(), "lr": 0.02, "maximize": True},
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.5, 0.999))

    def utility():
        Z = f(torch.from_numpy(X))
        return reduction(Z) + reduction(f(g(Z))) + distance(Z, f(g(Z)))

    for step in range(3):
        ascend(optimizer, utility())
        assert_close(model.history_["utility"][step], utility().item())
    assert_same_weights(model, f, g)


def test_folding_the_default_layers_changes_nothing():
    def unfolded(batch):
        return -cf.rate_distance(batch.Z, batch.encoder(batch.X_hat), batch.y, eps_sq=1.0)

    settings = {"hidden_size": 7, "epochs": 3, "warmup_epochs": 2, "random_state": 0}
    plain = cf.CTRLSG(consistency=unfolded, **settings).fit(X, y)
    folded = cf.CTRLSG(**settings).fit(X, y)
    assert_close(folded.history_["C"], plain.history_["C"])
    assert_same_weights(folded, plain.encoder_, plain.decoder_)


@pytest.mark.parametrize("game", ["CTRLSG", "CTRL"])
def test_default_networks_untangle_held_out_subspaces(game):
    X, y = cf.datasets.make_subspaces(200, 12, (2, 2, 3), alpha=0.2, random_state=0)
    X = X.astype(np.float32)
    model = getattr(cf, game)(hidden_size=64, epochs=5, random_state=0).fit(X[::2], y[::2])
    Z, cosine = model.transform(X[1::2]), cf.metrics.cross_class_cosine
    assert_close(np.linalg.norm(Z, axis=1), 1, 1e-6)
    assert model.score(X[1::2], y[1::2]) > 0.9
    assert cosine(Z, y[1::2]) < cosine(X, y) / 2
    assert np.mean((model.inverse_transform(Z) - X[1::2]) ** 2) < np.mean(X**2) / 2
    assert len(model.history_["C"]) == model.warmup_steps_ + 5


def test_the_game_alone_raises_q_and_keeps_c_near_zero():
    settings = {"hidden_size": 32, "epochs": 60, "encoder_lr": 3e-3, "decoder_lr": 1e-2}
    history = cf.CTRLSG(**settings, warmup_epochs=0, random_state=0).fit(X, y).history_
    assert history["Q"][-1] > 5 * history["Q"][0]
    assert abs(history["C"][-10:]).max() < history["Q"][-1] / 5


def test_the_units_of_the_data_do_not_matter():
    model = cf.CTRLSG(hidden_size=8, epochs=2, warmup_epochs=5, random_state=0)
    Z = model.fit_transform(X, y)
    decoded = model.inverse_transform(Z)
    assert_close(model.fit_transform(255 * X + 100, y), Z, 1e-6)
    assert_close(model.inverse_transform(Z), 255 * decoded + 100, 1e-4)


def test_regrowing_the_encoder_changes_no_feature():
    model = cf.CTRLSG(epochs=1, warmup_epochs=0).fit(X, y)
    Z, before = model.transform(X), model.encoder_.first.weight.norm()
    model.encoder_.regrow()
    assert model.encoder_.first.weight.norm() > 2 * before
    assert_close(model.transform(X), Z)


def test_objectives_of_ones_own_need_no_labels_and_can_reach_the_data():
    model = cf.CTRLSG(
        quality=lambda batch: cf.coding_rate(batch.Z, eps_sq=1.0),
        consistency=lambda batch: -(batch.decoder(batch.Z.detach()) - batch.X).square().mean(),
        epochs=40,
        warmup_epochs=0,
        decoder_lr=1e-2,
        random_state=0,
    ).fit(X)
    assert model.history_["Q"][-1] > model.history_["Q"][0]
    error = np.mean((model.inverse_transform(model.transform(X)) - X) ** 2)
    assert_close(model.history_["C"][-1], -error)
    assert error < np.mean(X**2) / 3


def test_convolutions_lazy_layers_and_batch_norm():
    encoder = nn.Sequential(
        nn.Unflatten(1, (2, 2, 3)),
        nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last),
        nn.BatchNorm2d(4),
        nn.Flatten(),
        nn.LazyLinear(6),
    )
    model = cf.CTRLSG(encoder=encoder, epochs=2, warmup_epochs=2, random_state=0).fit(X, y)
    assert model.n_components_ == 6
    # Statistics come from real rows alone: once per encoder step.
    assert model.encoder_[2].num_batches_tracked == 4
    assert encoder[2].num_batches_tracked == 0
    assert_close(model.transform(X[:1]), model.transform(X)[:1], 1e-6)


def test_a_gradient_in_another_layout_reaches_the_right_weights():
    f, g = pair()
    model = cf.CTRLSG(encoder=f, decoder=g, **SETTINGS).fit(X, y)
    for layer in (f[0], g[2]):
        layer.weight = nn.Parameter(layer.weight.detach().T.contiguous().T)
    other = cf.CTRLSG(encoder=f, decoder=g, **SETTINGS).fit(X, y)
    assert_same_weights(model, other.encoder_, other.decoder_)


def test_frozen_weights_stay_and_shared_weights_stay_shared():
    f, g = nn.Linear(12, 12), nn.Linear(12, 12)
    g.weight = f.weight
    f.bias.requires_grad_(False)
    model = cf.CTRLSG(encoder=f, decoder=g, epochs=2, warmup_epochs=1).fit(X, y)
    assert model.encoder_.weight is model.decoder_.weight
    assert torch.equal(model.encoder_.bias, f.bias)
    assert not torch.equal(model.encoder_.weight, f.weight)
    assert not torch.equal(model.decoder_.bias, g.bias)


@pytest.mark.parametrize("game", ["CTRLSG", "CTRL"])
@pytest.mark.parametrize("role", ["encoder", "decoder"])
def test_a_player_may_have_no_weights(game, role):
    model = getattr(cf, game)(**{role: nn.Identity()}, epochs=1, warmup_epochs=1).fit(X, y)
    assert np.isfinite(model.history_["C"]).sum() == 2
    fixed = model.transform if role == "encoder" else model.inverse_transform
    assert_close(fixed(X), X)


def test_modules_that_work_in_place_spoil_nothing():
    def fit(inplace):
        f, g = (nn.Sequential(nn.LeakyReLU(0.5, inplace), network) for network in pair())
        return cf.CTRLSG(encoder=f, decoder=g, random_state=0, **SETTINGS).fit(X, y)

    before = X.copy()
    assert_close(fit(True).transform(X), fit(False).transform(X))
    assert_close(X, before, 0)


def test_the_subspace_rule_is_the_nearest_subspace():
    settings = {"epochs": 2, "warmup_epochs": 9, "batch_size": 25, "random_state": 0}
    model = cf.CTRLSG(5, eps_sq=0.3, classifier="subspace", **settings).fit(X, y)
    fresh = np.random.default_rng(0).standard_normal((200, 12))
    Z, new = model.transform(X), model.transform(fresh)
    costs = [
        (new * np.linalg.solve(np.eye(5) + 5 / 0.3 * Z[y == j].T @ Z[y == j] / 20, new.T).T).sum(1)
        for j in range(3)
    ]
    assert model.predict(fresh).tolist() == np.argmin(costs, axis=0).tolist()
