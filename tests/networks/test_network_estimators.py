"""CTRLSG and CTRL as estimators: input, errors, interruption and files."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.utils.estimator_checks import parametrize_with_checks

import ctrlfast as cf
from device_standin import cupy  # noqa: F401

torch = pytest.importorskip("torch")
nn = torch.nn

X, y = cf.datasets.make_subspaces(20, 8, (2, 2), random_state=0)
QUICK = {"hidden_size": 16, "batch_size": 16, "epochs": 2, "warmup_epochs": 1, "random_state": 0}


@pytest.fixture(params=["CTRLSG", "CTRL"])
def game(request):
    return getattr(cf, request.param)


def assert_equal(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=0, equal_nan=False)


def assert_same_model(found, expected):
    Z = expected.transform(X)
    assert_equal(found.transform(X), Z)
    assert_equal(found.inverse_transform(Z), expected.inverse_transform(Z))
    assert found.predict(X).tolist() == expected.predict(X).tolist()
    assert found.history_.keys() == expected.history_.keys()
    for name, values in expected.history_.items():
        assert_equal(found.history_[name], values)


class Fault(nn.Module):
    """Passes rows on, but for one training call, chosen on the class so that copies see it."""

    action, countdown = None, -1

    def forward(self, rows):
        Fault.countdown -= self.training
        return Fault.action(rows) if self.training and Fault.countdown == 0 else rows


@pytest.fixture
def fault(monkeypatch):
    def arm(action, call):
        monkeypatch.setattr(Fault, "action", action)
        monkeypatch.setattr(Fault, "countdown", call)

    return arm


def noisy_pair(seed=0):
    torch.manual_seed(seed)
    encoder = nn.Sequential(nn.Linear(8, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Linear(9, 6))
    decoder = nn.Sequential(nn.Linear(6, 9), nn.Dropout(0.2), Fault(), nn.Linear(9, 8))
    return {"encoder": encoder, "decoder": decoder}


def interrupt(rows):
    raise KeyboardInterrupt


@pytest.mark.parametrize("call", [1, 3, 6])
def test_an_interrupted_fit_resumes_to_the_same_bits(game, call, fault, tmp_path):
    expected = game(**noisy_pair(), **QUICK).fit(X, y)
    model = game(**noisy_pair(), **QUICK, checkpoint=tmp_path / "fit")
    fault(interrupt, call)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert not hasattr(model, "encoder_")
    # A new process would build its modules with other initial weights.
    resumed = game(**noisy_pair(seed=1), **QUICK, checkpoint=tmp_path / "fit").fit(X, y)
    assert_same_model(resumed, expected)


def test_default_networks_resume_within_the_warm_up(fault, tmp_path):
    settings = QUICK | {"quality": lambda batch: Fault()(batch.Z).square().sum(0).sqrt().sum()}
    expected = cf.CTRLSG(**settings).fit(X, y)
    model = cf.CTRLSG(**settings, checkpoint=tmp_path / "fit")
    fault(interrupt, 6)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert_same_model(model.fit(X, y), expected)


def test_a_finished_fit_goes_on_for_more_epochs(game, tmp_path):
    game(**QUICK, checkpoint=tmp_path / "fit").fit(X, y)
    longer = QUICK | {"epochs": 5}
    resumed = game(**longer, checkpoint=tmp_path / "fit").fit(X, y)
    assert_same_model(resumed, game(**longer).fit(X, y))


@pytest.mark.parametrize(
    ("settings", "data"),
    [
        ({"eps_sq": 0.5}, (X, y)),
        ({"random_state": 1}, (X, y)),
        ({"decoder": nn.Linear(8, 8)}, (X, y)),
        ({"quality": lambda batch: batch.Z.sum()}, (X, y)),
        ({}, (X + 1, y)),
        ({}, (X, y[::-1])),
    ],
)
def test_the_checkpoint_of_another_fit_is_refused_and_kept(settings, data, tmp_path):
    path = tmp_path / "fit"
    cf.CTRLSG(**QUICK, checkpoint=path).fit(X, y)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="other data or settings"):
        cf.CTRLSG(**QUICK | settings, checkpoint=path).fit(*data)
    assert path.read_bytes() == before


def nan_gradient(rows):
    rows.register_hook(lambda gradient: gradient * np.nan)
    return rows


@pytest.mark.parametrize("action", [lambda rows: rows * np.inf, nan_gradient])
def test_a_non_finite_step_keeps_the_last_good_model(game, action, fault):
    steps = getattr(game(), "decoder_steps", 1)
    expected = game(**noisy_pair(), **QUICK | {"epochs": 1}).fit(X, y)
    fault(action, 3 + 3 * steps + 1)
    with pytest.warns(RuntimeWarning, match="not finite at step 7 of 9"):
        stopped = game(**noisy_pair(), **QUICK).fit(X, y)
    assert_same_model(stopped, expected)


def test_an_infinite_loss_with_a_finite_gradient_stops_the_fit():
    def quality(batch):
        return batch.Z.sum() + (np.inf if torch.is_grad_enabled() else 0)

    with pytest.warns(RuntimeWarning, match="not finite at step 1"):
        model = cf.CTRLSG(quality=quality, **QUICK).fit(X, y)
    assert len(model.history_["C"]) == 0


def test_a_fit_repeats_and_leaves_the_callers_state_alone(game):
    networks = noisy_pair()
    state = torch.get_rng_state()
    first = game(**networks, **QUICK).fit(X, y)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    with torch.inference_mode():
        assert_same_model(game(**networks, **QUICK).fit(X, y), first)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_default_networks_are_saved_whole(game, dtype, tmp_path):
    labels = np.array(["a", "b"])[y]
    model = game(**QUICK, device=torch.device("cpu")).fit(X.astype(dtype), labels)
    cf.save(model, tmp_path / "model")
    assert_same_model(cf.load(tmp_path / "model"), model)
    assert_same_model(pickle.loads(pickle.dumps(model)), model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("roles", [("encoder",), ("decoder",), ("encoder", "decoder")])
def test_ones_own_networks_load_into_new_ones(roles, dtype, tmp_path):
    def networks(seed):
        return {role: noisy_pair(seed)[role].to(dtype) for role in roles}

    model = cf.CTRLSG(6, **networks(0), **QUICK, checkpoint=tmp_path / "fit").fit(X, y)
    cf.save(model, tmp_path / "model")
    with pytest.raises(ValueError, match="into="):
        cf.load(tmp_path / "model")
    with pytest.raises(ValueError, match="do not fit"):
        cf.load(tmp_path / "model", into=cf.CTRLSG(**dict.fromkeys(roles, nn.Linear(3, 3))))
    assert_same_model(cf.load(tmp_path / "model", into=cf.CTRLSG(**networks(1))), model)


def read_only(rows):
    rows = rows.copy()
    rows.flags.writeable = False
    return rows


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "hold",
    [
        np.asfortranarray,
        lambda rows: rows[::-1].copy()[::-1],
        lambda rows: rows.astype(">f8"),
        read_only,
        sparse.csr_array,
        np.ndarray.tolist,
        lambda rows: pytest.importorskip("pandas").DataFrame(rows),
    ],
)
def test_rows_as_users_hold_them(hold):
    clean = cf.CTRLSG(**QUICK).fit(X, y)
    held = cf.CTRLSG(**QUICK).fit(hold(X), y)
    assert_equal(held.transform(hold(X)), clean.transform(X))
    assert_equal(held.transform(hold(X[:1])), clean.transform(X[:1]))


def test_tensors_in_give_tensors_out():
    rows, labels = torch.tensor(X, requires_grad=True), torch.tensor(y)
    model, clean = cf.CTRLSG(**QUICK).fit(rows, labels), cf.CTRLSG(**QUICK).fit(X, y)
    Z = model.transform(rows)
    assert torch.equal(Z, torch.from_numpy(clean.transform(X)))
    assert isinstance(model.inverse_transform(Z), torch.Tensor)
    assert model.score(rows, labels) == clean.score(X, y)


def test_cupy_in_gives_cupy_out(cupy):  # noqa: F811
    rows, labels = cupy.asarray(X), cupy.asarray(y)
    model = cf.CTRLSG(**QUICK, device="cpu").fit(rows, labels)
    clean = cf.CTRLSG(**QUICK).fit(X, y)
    Z = model.transform(rows)
    assert_equal(Z.get(), clean.transform(X))
    assert_equal(model.inverse_transform(Z).get(), clean.inverse_transform(Z.get()))
    assert_equal(model.predict(rows).get(), clean.predict(X))
    assert model.score(rows, labels) == clean.score(X, y)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"encoder": nn.Linear}, TypeError, "encoder must be a torch.nn.Module"),
        ({"encoder": nn.Linear(5, 3)}, ValueError, "encoder fails on .* shape .2, 8."),
        ({"encoder": nn.Linear(8, 3), "n_components": 4}, ValueError, r"\(2, 4\).*\(2, 3\)"),
        ({"encoder": nn.LSTM(8, 3)}, ValueError, "gave tuple"),
        ({"decoder": nn.Linear(8, 5)}, ValueError, r"decoder must map.*\(2, 8\)"),
        ({"encoder": nn.Linear(8, 8), "decoder": nn.Linear(8, 8).double()}, TypeError, "one type"),
        ({"quality": "rate"}, TypeError, "quality must be a function"),
        ({"quality": lambda batch: batch.Z}, TypeError, "quality must return a tensor of one"),
        ({"consistency": lambda batch: 0.0}, TypeError, "consistency must return"),
        ({"consistency": lambda batch: batch.Z.sum()}, ValueError, "does not depend"),
        ({"device": "cuda:99"}, ValueError, "cannot use the device 'cuda:99'"),
        ({"device": "gpu"}, ValueError, "cannot use the device 'gpu'"),
        ({"hidden_size": 10**12}, ValueError, "GB of memory"),
        ({"n_components": 10**6, "hidden_size": 1}, ValueError, "GB of memory"),
        ({"warmup_epochs": -1}, ValueError, "warmup_epochs"),
        ({"epochs": 0}, ValueError, "epochs"),
        ({"decoder_steps": -1}, ValueError, "decoder_steps"),
        ({"encoder_lr": np.nan}, ValueError, "encoder_lr"),
        ({"checkpoint": 3}, TypeError, "checkpoint"),
    ],
)
def test_a_bad_setting_is_named_and_the_earlier_fit_survives(settings, error, message):
    model = cf.CTRLSG(epochs=1, warmup_epochs=0, hidden_size=4, decoder_steps=1).fit(X, y)
    before = model.transform(X)
    with pytest.raises(error, match=message):
        model.set_params(**settings).fit(X, y)
    assert_equal(model.transform(X), before)


def test_bad_data_is_named(game):
    with pytest.raises(ValueError, match="one class"):
        game(**QUICK).fit(X, np.zeros(40))
    with pytest.raises(ValueError, match="NaN or infinity"):
        game(**QUICK).fit(np.where(X > 1, -np.inf, X), y)
    with pytest.raises(ValueError, match="Z has 3 columns"):
        game(**QUICK).fit(X, y).inverse_transform(X[:, :3])


@parametrize_with_checks(
    [
        cf.CTRLSG(6, hidden_size=32, epochs=1, warmup_epochs=10, decoder_steps=1),
        cf.CTRL(6, hidden_size=32, epochs=1, warmup_epochs=10),
    ]
)
def test_follows_scikit_learn(estimator, check):
    check(estimator)
