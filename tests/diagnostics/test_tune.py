"""`ctrlfast tune`, its file and the GPU rows of `check`, under the shim with a made-up clock."""

import ctypes
import json
import sys

import numpy as np
import pytest

import ctrlfast as cf
from ctrlfast._cli import main
from ctrlfast._diagnostics import cases, frameworks, implementations, routes, timing
from ctrlfast._diagnostics.cases import Case
from ctrlfast._diagnostics.crossovers import Crossover, crossovers
from ctrlfast._diagnostics.isolation import Failure, Worker
from ctrlfast._diagnostics.routes import NEVER, STAGED, Route
from ctrlfast._diagnostics.tune import fastest
from ctrlfast._rates import native, runtime, tuning
from cuda_devices import Device, pose_as
from device_standin import ndarray
from places import enter, shim_module

TUNE = sys.modules["ctrlfast._diagnostics.tune"]
CUDA_ROUTES = routes.KERNEL_ROUTES["cuda"]
LENGTHS = (40, 80, 160)
FUSED_WORK = Crossover(
    "fused_work",
    [32**2 * n for n in (20, *LENGTHS)],
    [Case(1, n, 6) for n in LENGTHS],
    {"fused_batch_percent": NEVER},
)
TENSOR_CORES = Crossover("tensor_cores_float32", (0, 1), [Case(1, 40, 6)], STAGED)


def current():
    return {name: setting.value for name, setting in tuning.settings().items()}


class Gpu:
    """The shim as the machine's GPU. A call takes `cost(case, launches, settings)` seconds."""

    def __init__(self, monkeypatch, request):
        self.monkeypatch, self.request = monkeypatch, request
        self.cost = lambda case, launches, settings: 1.0
        self.crossovers = []
        self.restart()

    def restart(self, kind="h100"):
        """As a new process would find it."""
        pose_as(kind, self.monkeypatch, self.request)
        tuning.load.cache_clear()

    def timer(self, call):
        launches = ctypes.CDLL(shim_module().__file__).shim_launches

        def timer():
            before = launches()
            gradient = call()[-1]
            return self.cost(Case(*gradient.shape), launches() - before, current())

        return timer

    def spoil(self, when, factor):
        """Scale the kernels' gradients where `when(rows, settings)`."""
        sound = cases.coding_rate

        def coding_rate(Z, backend, **options):
            value, gradient = sound(Z, backend=backend, **options)
            if backend == "native" and when(Z.shape[-2], current()):
                gradient = gradient * factor()
            return value, gradient

        self.monkeypatch.setattr(cases, "coding_rate", coding_rate)


def run_here(worker, function, *arguments):
    try:
        return function(*arguments)
    except ZeroDivisionError as error:
        raise Failure("crashed") from error


@pytest.fixture
def gpu(monkeypatch, request, tmp_path):
    enter("shim", monkeypatch, request)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("CTRLFAST_TENSOR_CORES", raising=False)
    for module in (runtime, tuning):
        monkeypatch.setattr(module, "_native", shim_module())
    gpu = Gpu(monkeypatch, request)
    monkeypatch.setattr(Worker, "run", run_here)
    monkeypatch.setattr(frameworks, "present", lambda device: ["CuPy"] * (device == "cuda"))
    monkeypatch.setattr(
        frameworks, "_opened", lambda name, device: frameworks.CuPyFramework(device)
    )
    monkeypatch.setattr(frameworks.CuPyFramework, "has_graphs", False)
    monkeypatch.setattr(frameworks.CuPyFramework, "eager_timer", gpu.timer)
    monkeypatch.setattr(timing, "best_turns", lambda timers, **_: [timer() for timer in timers])
    monkeypatch.setattr(TUNE, "crossovers", lambda processors: gpu.crossovers)
    staged = Route("staged", (Case(1, 33, 5),), settings=STAGED)
    monkeypatch.setitem(routes.KERNEL_ROUTES, "cuda", (staged,))
    yield gpu
    tuning.load.cache_clear()


def faster_on_tensor_cores(case, launches, settings):
    return 1 - settings["tensor_cores_float32"] / 2


@pytest.mark.parametrize(("staged_cost", "longest_fused"), [(30, 20), (60, 40), (100, 80)])
def test_a_threshold_lands_where_the_routes_cross(gpu, staged_cost, longest_fused):
    # The fused route is told by its two launches.
    gpu.cost = lambda case, launches, _: case.n if launches <= 2 else staged_cost
    gpu.crossovers = [FUSED_WORK]
    defaults = current()
    assert not cf.info()["cuda_tuned"]
    (row,) = cf.tune(verbose=False).rows
    assert row.chosen == 32**2 * longest_fused
    assert row.best_gain == pytest.approx(160 / staged_cost)
    assert current() == defaults | {"fused_work": row.chosen}

    gpu.restart()
    assert current() == defaults
    assert cf.info()["cuda_tuned"]
    assert current() == defaults | {"fused_work": row.chosen}

    # A second run starts from the defaults, and not from the file.
    gpu.cost = lambda *_: 1.0
    assert cf.tune(verbose=False)
    assert current() == defaults


@pytest.mark.parametrize(
    ("times", "chosen"),
    [
        ({4: [1, 1], 2: [0.98, 0.98]}, 4),
        ({4: [1, 1], 2: [0.9, 1.01]}, 2),
        ({4: [1, 1], 2: [0.3, 1.2]}, 4),
        ({4: [1, 1], 1: [0.5, 0.99], 2: [0.505, 1], 8: [1, 0.9]}, 2),
    ],
)
def test_a_default_gives_way_only_to_a_clear_gain_with_no_clear_loss(times, chosen):
    assert fastest(times, 4) == chosen


@pytest.mark.parametrize(("cost", "chosen"), [(faster_on_tensor_cores, 1), (lambda *_: 1.0, 0)])
def test_tensor_cores_that_are_right_go_on_if_they_are_faster(gpu, cost, chosen):
    gpu.cost, gpu.crossovers = cost, [TENSOR_CORES]
    assert cf.tune(verbose=False)
    assert current()["tensor_cores_float32"] == chosen


# The first is the error of plain TF32, which the docs' limits allow. 33 rows are never timed.
@pytest.mark.parametrize(
    ("rows", "factor", "note"),
    [
        (40, lambda: 1.0005, "1 is wrong (rate 1, 40, 6: error 5e-04)"),
        (40, lambda: float("nan"), "1 is wrong (rate 1, 40, 6: error nan)"),
        (33, lambda: 2, "1 is wrong (staged, float32: error 1e+00)"),
        (40, lambda: 1 / 0, "a trial failed: crashed"),
    ],
)
def test_tensor_cores_that_are_faster_stay_off_if_they_are_wrong(gpu, rows, factor, note):
    gpu.cost = faster_on_tensor_cores
    gpu.crossovers = [TENSOR_CORES, FUSED_WORK]
    gpu.spoil(lambda n, settings: n == rows and settings["tensor_cores_float32"], factor)
    first, second = cf.tune(verbose=False).rows
    assert (first.chosen, first.note) == (0, note)
    assert second.seconds
    assert cf.info()["cuda_tuned"]
    assert current()["tensor_cores_float32"] == 0


def test_a_gpu_without_tensor_cores_does_not_try_them(gpu):
    gpu.restart("sm_75")
    gpu.cost, gpu.crossovers = faster_on_tensor_cores, [TENSOR_CORES]
    (row,) = cf.tune(verbose=False).rows
    assert (row.chosen, row.note) == (0, "no choice here")


@pytest.mark.parametrize("rows", [33, 80])
def test_nothing_is_saved_if_the_defaults_are_wrong(gpu, rows, capsys):
    gpu.crossovers = [FUSED_WORK]
    gpu.spoil(lambda n, _: n == rows, lambda: 2)
    assert main(["tune"]) == 1
    assert "wrong" in "".join(capsys.readouterr()).lower()
    assert not tuning.file_of().exists()


def test_every_setting_has_a_crossover_that_tries_its_default(gpu):
    known = tuning.settings()
    planned = crossovers(132)
    assert sorted(crossover.name for crossover in planned) == sorted(known)
    for name, values, _, held in planned:
        assert known[name].default in values
        assert all(known[name].least <= value <= known[name].most for value in values)
        assert set(held) <= set(known)


def test_each_model_of_gpu_has_its_own_file(gpu):
    tuning.save({"split_items": 3})
    assert cf.info()["cuda_tuned"]
    gpu.restart("sm_86")
    assert not cf.info()["cuda_tuned"]
    assert current()["split_items"] == 2


def test_the_environment_overrules_saved_tensor_cores(gpu, monkeypatch):
    tuning.save({"tensor_cores_float32": 1, "split_items": 3})
    monkeypatch.setenv("CTRLFAST_TENSOR_CORES", "0")
    gpu.restart()
    assert cf.info()["cuda_tuned"]
    assert (current()["tensor_cores_float32"], current()["split_items"]) == (0, 3)


def with_settings(**settings):
    return lambda saved: json.dumps(saved | {"settings": {"warp_terms": 9, **settings}}).encode()


@pytest.mark.parametrize(
    "damage",
    [
        lambda saved: b"",
        lambda saved: json.dumps(saved).encode()[:-9],
        lambda saved: b"\x80\x04\x95",
        lambda saved: b"[" * 100_000,
        lambda saved: b"[1, 2]",
        lambda saved: json.dumps(saved | {"measured_on": {"build": "other"}}).encode(),
        with_settings(split_items=0),
        with_settings(split_items=2.0),
        with_settings(colour=1),
    ],
)
def test_a_damaged_or_foreign_file_is_ignored_whole_with_a_warning(gpu, damage):
    defaults = current()
    path = tuning.save({"warp_terms": 9})
    path.write_bytes(damage(json.loads(path.read_text())))
    gpu.restart()
    with pytest.warns(RuntimeWarning, match=f"ignoring .*{path.name}"):
        assert not cf.info()["cuda_tuned"]
    assert current() == defaults


def test_without_a_gpu_it_says_so(capsys, monkeypatch):
    monkeypatch.setattr(native._native, "cuda_built", lambda: True)
    monkeypatch.setattr(native._native, "cuda_device_count", lambda: 0)
    monkeypatch.setattr(native, "missing_cuda", native.missing_cuda.__wrapped__)
    assert main(["tune"]) == 1
    assert "tuning needs a GPU, but ctrlfast's CUDA runtime finds no" in capsys.readouterr().err


@pytest.mark.parametrize(
    "route", [*CUDA_ROUTES, routes.TENSOR_CORE_ROUTES[1]], ids=lambda r: r.name
)
def test_the_cuda_routes_of_check_are_right_and_leave_the_settings_alone(gpu, route):
    before = current()
    errors = routes.worst_errors((route,), "CuPy", "cuda")
    assert all(errors[dtype].within(limits) for dtype, limits in cases.LIMITS.items())
    assert current() == before


def test_check_adds_the_gpu_rows_where_there_is_one(gpu):
    gpu.restart("sm_75")
    gpu.spoil(lambda n, _: n == 33, lambda: 2)
    gpu.monkeypatch.setattr(frameworks.CuPyFramework, "side_stream", property(lambda _: 1 / 0))
    report = cf.check("cuda", verbose=False)
    assert [(row.route.split(",")[0], row.status) for row in report.rows] == [
        ("staged", "wrong"),
        *[("tensor cores", "skipped")] * 4,
        ("graph replay", "failed"),
        ("reference backend", "ok"),
    ]


@pytest.mark.parametrize("crossover", crossovers(132), ids=lambda crossover: crossover.name)
def test_on_an_h100_every_shape_and_every_value_tried_changes_the_launches(gpu, crossover):
    gpu.monkeypatch.setenv("CTRLFAST_SHIM_ORDER", "none")
    gpu.monkeypatch.setattr(cases, "gaussian_rows", lambda *size, dtype, **_: np.zeros(size, dtype))
    device, library = Device(None, shim_module(), None), frameworks.CuPyFramework("cuda")
    library.put = ndarray
    by_case = []
    for case in crossover.cases:
        ours, by_value = implementations.ours(cases.Workload(case), library), []
        for value in crossover.values:
            settings = {**crossover.held, crossover.name: value}
            with tuning.overridden(settings), device.recording() as launches:
                (ours.checked_call or ours.call)()
            by_value.append(tuple(launches))
        assert len(set(by_value)) > 1, case.name
        by_case.append(by_value)
    assert len(set(zip(*by_case, strict=True))) == len(crossover.values)
