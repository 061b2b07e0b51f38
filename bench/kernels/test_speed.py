"""ctrlfast alone on the standard shapes, under pytest-benchmark, to compare two commits.

pytest bench/kernels --benchmark-autosave --benchmark-compare
"""

import pytest

from ctrlfast._diagnostics import cases, frameworks, implementations


@pytest.mark.parametrize("name", frameworks.present("cpu"))
@pytest.mark.parametrize("case", cases.STANDARD, ids=lambda case: case.name)
def test_speed(benchmark, case, name):
    if case.features and name != "NumPy":
        pytest.skip("the decoder's loop takes NumPy arrays")
    workload, library = cases.Workload(case), frameworks.framework(name, "cpu")
    ours = implementations.ours(workload, library)
    errors = ours.errors(workload)
    assert errors.within(cases.LIMITS[case.dtype])
    benchmark(library.eager_timer(ours.call))
