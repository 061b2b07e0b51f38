"""The CUDA stages on their own, and the decoder loop that is built from them."""

import numpy as np
import pytest

from ctrlfast._arrays import to_host
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._games import decoder
from ctrlfast._rates import native, reference
from ctrlfast._rates.terms import MATRICES, Request, Source, Wanted
from cuda_devices import (
    GPU,
    assert_all_close,
    both_types,
    check_rates,
    everywhere,
    on,
    seeded_rows,
    shuffled_labels,
)

GRADIENT = Wanted(gradient1=True)


def check(device, job, *arguments, tolerance):
    actual = device.run(job, *arguments)
    assert_all_close(actual, getattr(reference, job)(NUMPY, *arguments), tolerance)
    return actual


@everywhere
@both_types
@pytest.mark.parametrize("classes", ["none", "labels", "membership"])
@pytest.mark.parametrize(("n", "d"), [(0, 3), (5, 7), (300, 65)])
def test_grams_and_their_adjoint(device, dtype, classes, n, d):
    random, k = np.random.default_rng(0), 3
    Z = seeded_rows(2, n, d, dtype=dtype)
    y = 2 * random.integers(2, size=(2, n)) if classes == "labels" else None
    membership = random.random((2, n, k)).astype(dtype) if classes == "membership" else None
    grams, _ = check(device, "grams", Source(Z, y, membership), k, tolerance=1e-14)
    assert np.array_equal(grams, grams.swapaxes(-1, -2))
    operators = random.standard_normal((2, k, d, d))
    operators += operators.swapaxes(-1, -2)
    check(
        device, "products", Source(Z, y, membership), operators, tolerance=8 * np.finfo(dtype).eps
    )


@everywhere
@both_types
@pytest.mark.parametrize("order", [1, 32, 33, 64, 65, 128, 129, 160, 161])
def test_factors_read_the_lower_triangle(device, dtype, order):
    Z = seeded_rows(3 * order, order, dtype=np.float64)
    A = np.where(np.tri(order, dtype=bool), 1.5 * Z.T @ Z, np.nan).astype(dtype)
    tolerance = 2e-5 if dtype == np.float32 else 1e-12
    for eps_sq in [None, 3.0 * order]:
        gradient = check_rates(device, Request(MATRICES, A, eps_sq=eps_sq), GRADIENT, tolerance)[2]
        assert np.array_equal(gradient, gradient.T)


@everywhere
@pytest.mark.parametrize("order", [20, 200])
def test_factors_redo_or_fail_entry_by_entry(device, order):
    Q = np.linalg.qr(seeded_rows(order, order, dtype=np.float64))[0]
    spectra = np.stack([np.linspace(1, 2, order), np.geomspace(1e-5, 1, order), np.ones(order)])
    spectra[2, -1] = -1e-3
    A = (Q * spectra[:, None] @ Q.T).astype(np.float32)
    value, _, gradient, *_ = device.rates(Request(MATRICES, A, eps_sq=None), GRADIENT)
    for entry in range(2):
        expected = reference.rates(NUMPY, Request(MATRICES, A[entry], eps_sq=None), GRADIENT)[:3:2]
        assert_all_close([value[entry], gradient[entry]], expected, 1e-5)
    assert np.isnan(value[2])
    assert np.isnan(gradient[2]).all()


def decoder_problem(sizes, D, d, dtype, stiefel=False, scale=0.3):
    random = np.random.default_rng(0)
    y = np.sort(shuffled_labels(*sizes))
    F, G = random.standard_normal((d, D)) / np.sqrt(D), scale * random.standard_normal((D, d))
    if stiefel:
        G = np.matmul(*np.linalg.svd(G, full_matrices=False)[::2])
    # Away from zero, a rounding error in a tiny gradient cannot flip the sign of a whole step.
    first, second = 0.01 * random.standard_normal((D, d)), np.full((D, d), 1e-3)
    F, *state = (x.astype(dtype) for x in (F, G, first, second))
    return [seeded_rows(len(y), d, dtype=dtype), y, len(sizes), max(sizes), F, *state]


def take_steps(device, problem, steps, steps_taken=2, stiefel=False, rate=0.01):
    """The decoder and its moments afterwards, from the device or else from the reference."""
    problem = [x.copy() if isinstance(x, np.ndarray) else x for x in problem]
    phase = decoder.decoder_phase
    if device is not None:
        problem, phase = [device.put(x) for x in problem], native.decoder_phase
    phase(*problem, eps_sq=1.0, rate=rate, steps_taken=steps_taken, steps=steps, stiefel=stiefel)
    return [to_host(x) for x in problem[-3:]]


def check_steps(device, problem, steps, **settings):
    tolerance = 2e-4 if problem[0].dtype == np.float32 else 1e-10
    expected = take_steps(None, problem, steps, **settings)
    assert_all_close(take_steps(device, problem, steps, **settings), expected, tolerance)


@on("h100", "crowded", "sm_75", "sm_86", GPU)
@both_types
@pytest.mark.parametrize(
    ("sizes", "D", "d"),
    [
        ((17, 17, 17), 50, 40),
        ((32, 0, 1, 18), 13, 7),
        ((33, 2), 13, 7),
        ((12, 13, 1, 24, 25, 2, 5), 9, 64),
        ((9, 5), 70, 65),
        ((70,), 33, 130),
    ],
)
def test_decoder_follows_the_reference(device, dtype, sizes, D, d):
    check_steps(device, decoder_problem(sizes, D, d, dtype), 2)


@on("h100", "crowded", "sm_75", GPU)
@pytest.mark.parametrize("norm", [5, 30])  # the first passes the closer test
def test_decoder_redoes_ill_conditioned_terms(device, norm):
    problem = decoder_problem((17, 17, 17), 50, 40, np.float32)
    problem[0][:17] = norm * seeded_rows(17, 40, rank=2)
    check_steps(device, problem, 2)


@everywhere
@both_types
@pytest.mark.parametrize(("D", "d", "rate"), [(34, 9, 0.01), (9, 12, 0.01), (12, 12, 50.0)])
def test_stiefel_decoder_follows_the_reference(device, dtype, D, d, rate):
    check_steps(device, decoder_problem((20,), D, d, dtype, True), 2, stiefel=True, rate=rate)


@on("h100")
@both_types
@pytest.mark.parametrize("sizes", [(17, 17, 17), (32, 7, 12)])
def test_the_papers_decoder_loop_is_one_launch(device, dtype, sizes):
    before = device.launches()
    take_steps(device, decoder_problem(sizes, 50, 40, dtype), 3)
    assert device.launches() == before + 1


@on("h100")
def test_a_setting_sends_a_small_decoder_through_the_general_loop(device):
    device.set(resident_decoder=0)
    with device.recording() as launches:
        check_steps(device, decoder_problem((6, 9), 10, 8, np.float32), 1)
    assert len(launches) > 1


@everywhere
@pytest.mark.parametrize("sizes", [(6, 9), (34, 3)])
def test_a_decoder_phase_can_be_cut_anywhere(device, sizes):
    problem = decoder_problem(sizes, 10, 8, np.float32)
    resumed = take_steps(device, problem[:-3] + take_steps(device, problem, 1), 2, steps_taken=3)
    assert_all_close(resumed, take_steps(device, problem, 3), 0)


@everywhere
@pytest.mark.parametrize("d", [8, 70])
@pytest.mark.parametrize("fault", ["label", "largest class", "code"])
def test_a_decoder_phase_on_bad_input_is_nan(device, d, fault):
    problem = decoder_problem((6, 30), 10, d, np.float32)
    if fault == "label":
        problem[1][-1] = 2
    elif fault == "largest class":
        problem[3] = 2
    else:
        problem[0][3, 3] = np.inf
    assert np.isnan(take_steps(device, problem, 1)[0]).all()
