import os
import signal
import threading

import numpy as np
import pytest
from scipy import sparse

import ctrlfast as cf
from ctrlfast._arrays.adam import BETA1
from ctrlfast._games import decoder as reference
from ctrlfast._games import gdmax
from ctrlfast._games.loop import Checkpoint, Schedule, play
from ctrlfast._rates import native
from device_standin import real_cupy
from svd_oracle import low_rank

GAMES = [cf.CTRLMSP, cf.CTRLSSP]
PLAYERS = [gdmax.MultipleSubspaces, gdmax.SingleSubspace]
SHORT = {"solver": "gdmax", "batch_size": 20, "epochs": 1, "decoder_steps": 8, "random_state": 0}


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def small_data():
    return cf.datasets.make_subspaces([40, 17, 3], 9, [2, 3, 1], noise=0.01, random_state=0)


def small_game(players, d=6):
    X, y = small_data()
    F, G = np.random.default_rng(1).standard_normal((2, d, 9))
    F, G = cf.projections.project_stiefel(F), cf.projections.project_stiefel(G.T)
    labels = 0 * y if players.stiefel else y
    return players(X, labels, F, G, cf.CTRLMSP(eps_sq=0.5))


def phase_arguments(sizes, D, d, stiefel, dtype=np.float64):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    codes = rng.standard_normal((len(labels), d)) / np.sqrt(d)
    F, G = rng.standard_normal((d, D)) / np.sqrt(D), rng.standard_normal((D, d)) / np.sqrt(d)
    if stiefel:
        F, G = cf.projections.project_stiefel(F), cf.projections.project_stiefel(G)
    moving = [array.astype(dtype) for array in (G, 0 * G, 0 * G)]
    return [codes.astype(dtype), labels, len(sizes), max(sizes), F.astype(dtype), *moving]


@pytest.mark.parametrize("stiefel", [False, True])
@pytest.mark.parametrize(("D", "d"), [(5, 9), (9, 9), (21, 9), (50, 40)])
@pytest.mark.parametrize("sizes", [[30], [3, 0, 1, 12, 6, 0], [17, 17, 16]], ids=str)
def test_native_decoder_phase_follows_the_reference(sizes, D, d, stiefel):
    results = []
    for backend in (native, reference):
        arguments = phase_arguments(sizes, D, d, stiefel)
        for taken, steps in [(0, 4), (4, 7)]:
            backend.decoder_phase(
                *arguments, eps_sq=0.5, rate=0.01, steps_taken=taken, steps=steps, stiefel=stiefel
            )
        results.append(arguments[-3:])
    assert abs(results[0][0] - phase_arguments(sizes, D, d, stiefel)[-3]).max() > 1e-3
    assert_close(*results, 1e-9)


def first_gradient(backend, arguments):
    backend.decoder_phase(*arguments, eps_sq=0.5, rate=0.01, steps_taken=0, steps=1, stiefel=False)
    return arguments[-2] / (1 - BETA1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-4)])
@pytest.mark.parametrize(
    ("sizes", "d"),
    [
        ([16], 40),
        ([17], 40),
        ([32, 1], 33),
        ([33, 1], 40),
        ([8, 9], 9),
        ([5, 0, 2, 9, 1, 0, 24, 3, 4, 7, 2], 64),
        ([5, 2], 65),
    ],
    ids=str,
)
def test_decoder_gradient_around_the_small_classes(cpu_place, sizes, d, dtype, tolerance):
    exact = first_gradient(reference, phase_arguments(sizes, 45, d, False))
    found = first_gradient(native, phase_arguments(sizes, 45, d, False, dtype))
    assert_close(found, exact, tolerance * abs(exact).max())


@pytest.mark.parametrize("norm", [0.3, 1, 3, 30, 1000])
@pytest.mark.parametrize("gain", [1e-3, 1, 30])
def test_decoder_gradient_of_collapsed_classes(cpu_place, norm, gain):
    # With F = I and a G that permutes, Ẑ is exact in either type.
    arguments = phase_arguments([17, 12, 22], 40, 40, False, np.float32)
    arguments[0] = low_rank(np.random.default_rng(0), 51, 40, 3, norm)
    arguments[4] = np.eye(40, dtype=np.float32)
    arguments[5] = np.roll(arguments[4], 1, 0) * np.float32(2 ** round(np.log2(gain)))
    wide = [a.astype(float) if getattr(a, "ndim", 0) == 2 else a for a in arguments]
    exact = first_gradient(reference, wide)
    assert_close(first_gradient(native, arguments), exact, 1e-3 * abs(exact).max())


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_long_stiefel_steps_are_capped_and_stay_on_the_manifold(dtype, tolerance):
    decoders = []
    for backend in (native, reference):
        arguments = phase_arguments([12], 11, 6, True, dtype)
        backend.decoder_phase(
            *arguments, eps_sq=1.0, rate=50.0, steps_taken=0, steps=2, stiefel=True
        )
        decoders.append(arguments[-3])
    assert_close(*decoders, tolerance)
    assert_close(decoders[0].T @ decoders[0], np.eye(6), tolerance)
    assert np.linalg.norm(decoders[0] - phase_arguments([12], 11, 6, True)[-3]) <= 1


def test_reference_decoder_phase_is_pytorchs_adam():
    torch = pytest.importorskip("torch")
    arguments = phase_arguments([5, 9], 7, 4, False)
    Z, y, F, G = (torch.tensor(arguments[i]) for i in (0, 1, 4, 5))
    optimiser = torch.optim.Adam([G.requires_grad_()], lr=0.01)

    def rate(A):
        return torch.logdet(torch.eye(4) + 4 / len(A) * A.T @ A) / 2

    for _ in range(10):
        pairs = [(Z[y == j], Z[y == j] @ (F @ G).T) for j in range(2)]
        optimiser.zero_grad()
        sum(rate(torch.cat(pair)) - sum(map(rate, pair)) / 2 for pair in pairs).backward()
        optimiser.step()
    reference.decoder_phase(
        *arguments, eps_sq=1.0, rate=0.01, steps_taken=0, steps=10, stiefel=False
    )
    assert_close(arguments[5], G.detach().numpy(), 1e-10)


@pytest.mark.parametrize("players", PLAYERS)
@pytest.mark.parametrize("d", [4, 12])
def test_encoder_gradient_passes_finite_differences(players, d):
    game = small_game(players, d)
    F, rng = game.F, np.random.default_rng(2)
    _, gradient = game.encoder_objective(game.X, game.labels)

    def q_minus_c(F):
        Z = game.X @ F.T
        Q = cf.rate_reduction(Z, game.labels, eps_sq=0.5)
        Q = cf.coding_rate(Z, eps_sq=0.5) if players.stiefel else Q
        return Q + cf.rate_distance(Z, Z @ (F @ game.G).T, game.labels, eps_sq=0.5)

    for direction in rng.standard_normal((5, *F.shape)):
        slope = (q_minus_c(F + 1e-6 * direction) - q_minus_c(F - 1e-6 * direction)) / 2e-6
        assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("d", [7, 9, 12])
def test_backends_follow_one_trajectory(game, d):
    fast, plain = (game(d, **SHORT, backend=b).fit(*small_data()) for b in ("native", "reference"))
    assert len(fast.history_["Q"]) == 3
    assert_close(list(fast.history_.values()), list(plain.history_.values()), 1e-7)
    assert_close(fast.encoder_, plain.encoder_, 1e-7)
    assert_close(fast.decoder_, plain.decoder_, 1e-7)


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("backend", ["reference", pytest.param("native", marks=pytest.mark.gpu)])
def test_cupy_input_stays_on_its_device(game, backend, cupy):
    if backend == "native" and real_cupy() is None:
        pytest.skip("needs CuPy and a CUDA device")
    X, y = small_data()
    host = game(7, **SHORT, backend="reference").fit(X, y)
    device = game(7, **SHORT, backend=backend).fit(cupy.asarray(X), cupy.asarray(y))
    assert_close(device.encoder_.get(), host.encoder_, 1e-7)
    assert_close(device.decoder_.get(), host.decoder_, 1e-7)


@pytest.mark.parametrize("game", GAMES)
def test_the_layout_of_the_input_does_not_matter(game):
    X, y = small_data()
    X = np.round(10 * X)
    expected = game(7, **SHORT).fit(X, y).encoder_
    frozen = np.asfortranarray(X)
    frozen.flags.writeable = False
    for held in (frozen, X.astype(np.int16), sparse.csc_matrix(X)):
        model = game(7, **SHORT).fit(held, np.array(list("abc"))[y])
        assert_close(model.encoder_, expected, 1e-9)
    assert game(7, **SHORT).fit(X.astype(np.float32), y).decoder_.dtype == np.float32


@pytest.mark.parametrize("players", PLAYERS)
def test_a_split_phase_and_a_resumed_fit_change_no_bit(players, tmp_path, monkeypatch):
    whole, resumed = small_game(players), small_game(players)
    play(whole, Schedule(60, 20, 2, 5, 0))
    monkeypatch.setattr(gdmax, "_OPERATIONS_PER_CALL", 1e6)
    checkpoint = Checkpoint(tmp_path / "fit", "small")
    play(small_game(players), Schedule(60, 20, 1, 5, 0), checkpoint=checkpoint)
    play(resumed, Schedule(60, 20, 2, 5, 0), checkpoint=checkpoint)
    assert_close(resumed.F, whole.F, 0)
    assert_close(resumed.G, whole.G, 0)


def test_ctrl_c_stops_an_endless_phase_and_keeps_the_earlier_fit():
    model = cf.CTRLMSP(7, **SHORT).fit(*small_data())
    before = model.encoder_
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            model.set_params(decoder_steps=10**12).fit(*small_data())
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert model.encoder_ is before


def test_a_diverging_fit_warns_and_stays_finite():
    X, y = small_data()
    with pytest.warns(RuntimeWarning, match="loss is not finite"):
        model = cf.CTRLMSP(7, **SHORT, decoder_lr=1e38).fit(X.astype(np.float32), y)
    assert np.isfinite(model.inverse_transform(model.transform(X))).all()


@pytest.mark.parametrize(
    "setting",
    [
        {"batch_size": 0},
        {"epochs": 1.5},
        {"decoder_steps": -1},
        {"encoder_lr": 0},
        {"backend": "x"},
    ],
    ids=str,
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        cf.CTRLMSP(**SHORT | setting).fit(*small_data())


def test_the_papers_schedule_reaches_figure_1():
    X, y = cf.datasets.make_subspaces(500, 50, [3, 4, 5], random_state=0)
    model = cf.CTRLMSP(40, solver="gdmax", random_state=0).fit(X, y)
    report = cf.metrics.evaluate(model, X, y)
    assert len(model.history_["C"]) == 60
    assert report.norm_budget == pytest.approx(1)
    assert report.rate_reduction >= 3.0
    assert report.cross_class_cosine <= 0.15
    assert abs(report.consistency) < 0.01
    assert abs(model.history_["C"][-1]) < 0.01


@pytest.mark.parametrize("zero", range(3))
def test_a_class_of_zero_rows_leaves_the_last_decoder_phase_to_the_others(zero):
    X, y = small_data()
    X[y == zero] = 0
    model = cf.CTRLMSP(6, **SHORT).fit(X, y)
    budgets = [(model.transform(X[y == j]) ** 2).sum(axis=1).mean() for j in range(3)]
    assert max(budgets) == pytest.approx(1)
    assert np.isfinite(model.decoder_).all()
