"""`ctrlfast check`: it passes a sound build, catches planted faults, and outlives a crash."""

import json
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import ctrlfast as cf
from ctrlfast import _native
from ctrlfast._cli import main
from ctrlfast._diagnostics import cases, frameworks, routes


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Make the child processes run `fault` on what the kernels return for (n, d) rows."""

    def plant(faults):
        program = f"""
            import os, time
            import numpy as np
            from ctrlfast._rates import api

            sound, faults = api.coding_rate, {faults!r}

            def coding_rate(Z, backend, **options):
                value, gradient = sound(Z, backend=backend, **options)
                if backend == "native":
                    exec(faults.get(Z.shape[-2:], ""))
                return value, gradient

            api.coding_rate = coding_rate
        """
        (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(program))
        monkeypatch.syspath_prepend(tmp_path)

    return plant


def statuses(report):
    return {row.route: row.status for row in report.rows}


def test_a_sound_build_passes_on_every_instruction_set(capsys):
    report = cf.check("cpu numpy")
    assert report
    assert set(statuses(report).values()) == {"ok"}
    assert sum("every route" in row.route for row in report.rows) == len(_native.cpu_isas()) - 1
    assert all(0 < row.float64_error < 1e-8 < 100 * row.float32_error for row in report.rows)
    assert capsys.readouterr().out == f"{report}\n"
    assert f"cpu_isa {_native.cpu_isa()}" in str(report)
    assert len(json.loads(report.to_json())["rows"]) == len(report.rows)


# The compiled routes take seconds more. The install check runs them.
@pytest.mark.parametrize(("module", "words"), [("torch", "pytorch backward"), ("jax", "jax vmap")])
def test_each_framework_is_checked_through_its_own_derivative(module, words):
    pytest.importorskip(module)
    (row,) = cf.check(f"cpu {words}", verbose=False).rows
    assert row.status == "ok"
    assert 0 < row.float64_error < 1e-12


@pytest.mark.parametrize(("module", "library"), [("torch", "PyTorch"), ("jax", "JAX")])
def test_each_framework_is_checked_with_masks_and_to_second_order(module, library):
    pytest.importorskip(module)
    chosen = [
        route._replace(cases=route.cases[-1:])
        for route in routes.FRAMEWORK_ROUTES[library]
        if route.cases[-1].masked
    ]
    assert len(chosen) == 2
    for route in chosen:
        errors = route.job(cases.Workload(route.cases[0]), frameworks.FRAMEWORKS[library]("cpu"))
        assert 0 < errors.worst < 1e-4, route.name


def test_planted_faults_are_caught_in_their_own_rows(plant):
    plant(
        {
            (40, 13): "gradient[-1, -1, -1] = np.nan",
            (130, 90): "value *= 1.0002",
            (257, 270): "gradient *= 1 + 1e-6 * (Z.dtype == np.float64)",
        }
    )
    report = cf.check("cpu terms", verbose=False)
    assert not report
    assert statuses(report) == {
        "tiny terms": "wrong",
        "small terms": "wrong",
        "long terms": "ok",
        "large terms": "wrong",
    }
    assert np.isnan(report.rows[0].float32_error)
    assert json.loads(report.to_json())["rows"][0]["float32_error"] is None


def test_a_crash_or_an_exception_hides_no_other_route(plant, capsys):
    plant({(7, 20): "os.kill(os.getpid(), 9)", (700, 30): "raise RuntimeError('no | luck')"})
    assert main(["check", "--only", "cpu terms"]) == 1
    lines = [line for line in capsys.readouterr().out.splitlines() if " terms " in line]
    results = [line.rstrip("| ").rsplit(" | ", 1)[1] for line in lines]
    assert results[0].startswith("FAILED: crashed (SIGKILL")
    assert results[1:] == ["ok", r"FAILED: RuntimeError: no \| luck", "ok"]


def test_a_hung_route_is_given_up(plant):
    plant({(7, 20): "time.sleep(600)"})
    (row,) = cf.check("cpu tiny", timeout=0.5, verbose=False).rows
    assert (row.status, row.note) == ("failed", "no answer in 0.5 s")


def test_the_redo_route_needs_the_redo():
    (route,) = [route for route in routes.KERNEL_ROUTES["cpu"] if "redo" in route.name]
    for case in route.cases[:2]:
        workload = cases.Workload(case)
        options = {"eps_sq": case.eps_sq, "return_grad": True, "precision": "float32"}
        if case.sizes:
            float32 = cf.rate_reduction(workload.rows, workload.labels, **options)
        else:
            float32 = cf.coding_rate(workload.rows, **options)
        assert not workload.errors(float32).within(cases.LIMITS["float32"])


def test_words_that_match_nothing_are_an_error(capsys):
    assert main(["check", "--only", "fortran"]) == 1
    assert "no route that can run here matches 'fortran'" in capsys.readouterr().err


def test_the_commands_need_no_framework_or_estimator():
    program = """
        import sys
        for name in "sklearn narwhals pytest torch jax cupy".split():
            sys.modules[name] = None
        from ctrlfast._cli import main
        import ctrlfast._diagnostics.bench
        sys.exit(main(["check", "--only", "tiny"]))
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("module", ["cupy", "torch", "jax"])
def test_each_library_passes_on_a_device(module):
    pytest.importorskip(module)
    if reason := frameworks.missing_gpu():
        pytest.skip(reason)
    report = cf.check(f"cuda {module}")
    assert report
    if all(row.status == "skipped" for row in report.rows):
        pytest.skip(report.rows[0].note)
