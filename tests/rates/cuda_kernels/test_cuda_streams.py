"""What only a real device can show: work on the caller's stream, and graph capture."""

import numpy as np
import pytest

import ctrlfast as cf
from ctrlfast._rates import native
from cuda_devices import assert_all_close, seeded_rows, shuffled_labels
from places import enter

pytestmark = pytest.mark.gpu

# The fused route, the staged one, panels, and the sort in several launches.
SHAPES = [(51, 40), (999, 128), (600, 260), (6000, 16)]


@pytest.fixture
def cp(monkeypatch, request):
    return enter("cuda", monkeypatch, request).xp


def objective(Z, y):
    value, gradients = cf.ctrl_objective(
        Z, Z[::-1], y, eps_sq=0.5, n_classes=3, return_grad=True, backend="native"
    )
    return [value, *gradients]


def fetch(arrays):
    return [array.get() for array in arrays]


def capture(cp, stream, call):
    """A graph of `call`, and its outputs."""
    with stream:
        call()
        stream.synchronize()
        stream.begin_capture()
        outputs = call()
        return stream.end_capture(), outputs


@pytest.mark.parametrize(("n", "d"), SHAPES)
def test_work_waits_for_the_callers_stream(cp, n, d):
    rows, y = cp.asarray(seeded_rows(n, d)), cp.asarray(shuffled_labels(*[n // 3] * 3))
    expected = fetch(objective(rows, y))
    Z, ballast = cp.full_like(rows, np.nan), cp.ones(2**26, np.float32)
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        for _ in range(100):  # A kernel on any other stream would overtake these, and read NaN.
            ballast += 1
        Z[...] = rows
        outputs = objective(Z, y)
        stream.synchronize()
    assert_all_close(fetch(outputs), expected, 0)


@pytest.mark.parametrize(("n", "d"), SHAPES)
def test_a_graph_replays_with_new_labels_and_a_redo(cp, n, d):
    Z, y = cp.asarray(seeded_rows(n, d)), cp.asarray(shuffled_labels(*[n // 3] * 3))
    cp.cuda.Device().synchronize()
    stream = cp.cuda.Stream(non_blocking=True)
    graph, outputs = capture(cp, stream, lambda: objective(Z, y))
    for rows in [seeded_rows(n, d, seed=1), 100 * seeded_rows(n, d, rank=2)]:
        with stream:
            Z.set(rows)
            y.set(shuffled_labels(n - 5, 0, 5))
            graph.launch(stream)
            assert_all_close(fetch(outputs), fetch(objective(Z, y)), 0)


@pytest.mark.parametrize(("D", "d"), [(50, 40), (90, 70)])
def test_a_graph_replays_the_decoder_phase(cp, D, d):
    Z, y = cp.asarray(seeded_rows(51, d)), cp.arange(51) // 17
    F, start = cp.asarray(seeded_rows(d, D)), cp.asarray(seeded_rows(D, d))
    cp.cuda.Device().synchronize()

    def phase():
        state = [start.copy(), cp.zeros_like(start), cp.zeros_like(start)]
        settings = {"eps_sq": 1.0, "rate": 1e-3, "steps_taken": 0, "steps": 5, "stiefel": False}
        native.decoder_phase(Z, y, 3, 17, F, *state, **settings)
        return state

    stream = cp.cuda.Stream(non_blocking=True)
    graph, outputs = capture(cp, stream, phase)
    with stream:
        start *= 0.5
        graph.launch(stream)
        assert_all_close(fetch(outputs), fetch(phase()), 0)
