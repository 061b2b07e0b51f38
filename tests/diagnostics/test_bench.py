"""`ctrlfast bench`, its baselines, and the tables that bench/kernels makes of it."""

import json
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import ctrlfast as cf
from bench.kernels import targets
from bench.kernels.results import Timings
from ctrlfast._cli import main
from ctrlfast._diagnostics import bench, cases, frameworks, implementations
from ctrlfast._diagnostics.bench import Timing, measure
from ctrlfast._diagnostics.cases import Case, Workload
from ctrlfast._diagnostics.isolation import Failure, Worker

# Both sides of the Gram, and equal and uneven classes, shorter and longer than d.
SHAPES = [
    Case(2, 9, 4),
    Case(2, 4, 9),
    Case(1, 12, 3, (4, 4, 4)),
    Case(2, 12, 5, (4, 4, 4)),
    Case(2, 13, 3, (5, 4, 4)),
    Case(1, 13, 3, (5, 4, 4)),
    Case(1, 11, 5, (6, 2, 2, 1)),
]
SHAPES += [replace(case, normalize=True) for case in SHAPES[:4]]


@pytest.mark.parametrize("case", [*SHAPES, cases.decoder_step(12, 7, 5, 3)], ids=lambda c: c.name)
def test_every_pytorch_baseline_computes_the_same_thing(case):
    pytest.importorskip("torch")
    workload, library = Workload(case), frameworks.TorchFramework("cpu")
    for group in implementations.groups(case, "PyTorch"):
        for name in group:
            for one in implementations.variants(workload, library, name):
                errors = one.errors(workload)
                assert errors.worst < 1e-4, (name, one.method)


@pytest.mark.parametrize("case", [SHAPES[i] for i in (1, 3, 4, 7, 8, 9)], ids=lambda c: c.name)
def test_every_jax_baseline_computes_the_same_thing(case):
    jax = pytest.importorskip("jax")
    from ctrlfast._diagnostics import jax_baselines

    @jax.jit
    def every(Z):
        tuned = [jax_baselines.tuned(Z, case, method) for method in jax_baselines.METHODS]
        return [*tuned, jax_baselines.usual(Z, case)]

    workload = Workload(case)
    with jax.default_matmul_precision("highest"):
        for outputs in every(workload.rows):
            assert workload.errors([*map(np.asarray, outputs)]).worst < 1e-5


def test_the_command_gives_times_errors_and_ratios_as_json(capsys):
    arguments = "bench --shape 2,31,5 --classes 3 --input numpy --json"
    assert main(arguments.split()) == 0
    result = json.loads(capsys.readouterr().out)
    ours, reference = result["rows"]
    assert result["ok"]
    assert (result["device"], result["threads"]) == ("cpu", 1)
    assert ours["case"] == "reduction 2, 31, 5, 3"
    assert (ours["implementation"], reference["implementation"]) == ("ctrlfast", "reference")
    assert 0 < ours["error"] < 1e-5
    assert reference["over_ctrlfast"] == pytest.approx(reference["seconds"] / ours["seconds"])


def test_the_command_times_the_whole_step(capsys):
    assert main(["bench", "--shape", "2,9,5", "--normalize", "--input", "numpy", "--json"]) == 0
    ours, _ = json.loads(capsys.readouterr().out)["rows"]
    assert (ours["case"], ours["status"]) == ("normalized rate 2, 9, 5", "ok")


def test_a_worker_that_holds_much_memory_is_not_restarted():
    # loky looks for a leak at most once a second, and takes 300 MB more for one.
    hold = "import numpy, time; time.sleep(1.1); numpy.held = numpy.ones(45_000_000)"
    with Worker(timeout=60) as worker:
        first = worker.run(os.getpid)
        worker.run(exec, hold, {})
        assert worker.run(os.getpid) == first


def test_a_method_that_is_wrong_or_raises_cannot_win(monkeypatch):
    def baselines(workload, library, name):
        right = implementations.ours(workload, library, "reference")._replace(method="right")
        value, gradient = right.call()
        wrong = right._replace(call=lambda: (value, gradient * np.nan), method="wrong")
        return [wrong] if name == "ctrlfast" else [wrong, right._replace(call=lambda: 1 / 0), right]

    monkeypatch.setattr(bench, "variants", baselines)
    ours, tuned = bench.benchmark(Case(1, 9, 4), "NumPy", "cpu", ["ctrlfast", "tuned"], 1e-4, 1)
    assert (ours.status, ours.failed) == ("wrong", True)
    assert (tuned.status, tuned.method) == ("ok", "right")
    assert "ZeroDivisionError" in tuned.note


def test_a_group_that_crashes_costs_its_own_cells_alone():
    class Flaky:
        def run(self, benchmark, case, library, device, names, *_):
            if library == "PyTorch":
                raise Failure("crashed")
            seconds = {"ctrlfast": 2e-6, "tuned": 5e-6}
            return [Timing(case.name, library, name, seconds[name], error=1e-7) for name in names]

    case = cases.STANDARD[0]
    found = Timings(measure(Flaky(), case, "cpu", ["NumPy", "PyTorch", "JAX"], quick=True))
    assert len(found.faults) == 2
    row = targets.against_tuned({case: found}, "cpu").splitlines()[-1]
    assert row == "| rate 1, 50, 40 |  |  |  | 2.0 |  | 5.0 | 2.0 | **2.5×** | 1e-07 |"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (50, 40)}, "three positive sizes"),
        ({"shape": (1, 0, 4)}, "three positive sizes"),
        ({"shape": (1, 5, 4), "classes": 6}, "classes must be between 2 and n = 5"),
        ({"classes": 3}, "classes needs a shape"),
        ({"shape": (10**6, 10**6, 10**3), "classes": 10**6}, "GB of memory"),
        ({"eps_sq": float("nan")}, "eps_sq must be positive"),
        ({"library": "cupy"}, "library must be one of"),
        ({"threads": 0}, "threads must be between"),
        ({"timeout": 0}, "timeout must be above 0"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(options, message, capsys):
    with pytest.raises(ValueError, match=message):
        cf.bench(**options)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("kind", [frameworks.CuPyFramework, frameworks.TorchFramework])
def test_a_replay_is_timed_between_two_events_after_the_cache_is_emptied(kind):
    log = []

    class Event:
        def __init__(self, enable_timing=kind is frameworks.CuPyFramework):
            assert enable_timing

        def record(self):
            log.append("record")
            self.milliseconds = len(log)

        def synchronize(self):
            log.append("wait")

        def elapsed_time(self, end):
            return end.milliseconds - self.milliseconds

    library = kind.__new__(kind)
    cuda = SimpleNamespace(Event=Event, get_elapsed_time=Event.elapsed_time)
    library.xp, library.evict = SimpleNamespace(cuda=cuda), lambda: log.append("evict")
    assert library.replay_timer(lambda: log.append("replay"))() == 2e-3
    assert log == ["evict", "record", "replay", "record", "wait"]
