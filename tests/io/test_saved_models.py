"""Files from earlier releases still open, and compute what they did."""

from pathlib import Path

import numpy as np
import pytest

import ctrlfast as cf
from ctrlfast._io.saving import ESTIMATORS
from saved_models import outputs, skip_without_extra

FILES = sorted((Path(__file__).parents[1] / "saved_models").glob("*/*.ctrl"))


def test_every_class_has_a_file():
    assert {path.stem for path in FILES} >= set(ESTIMATORS)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_earlier_file_gives_its_earlier_outputs(path):
    skip_without_extra(path.stem)
    with np.load(path.with_suffix(".npz")) as archive:
        expected = dict(archive)
    results = outputs(cf.load(path), expected.pop("rows"))
    assert expected
    assert np.array_equal(results.get("labels", []), expected.pop("labels", []))
    for name, values in expected.items():
        np.testing.assert_allclose(results[name], values, atol=1e-6, equal_nan=False)
