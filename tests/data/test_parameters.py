"""Constructors that are written from declarations behave as scikit-learn's own do."""

import numpy as np
import pytest

import ctrlfast as cf


def test_the_constructor_stores_any_value_and_fit_checks_it():
    model = cf.CTRLMSP(3, epochs="many", classifier="gaussian")
    assert vars(model) == model.get_params()
    with pytest.raises(ValueError, match="epochs must be an integer of at least 1, not 'many'"):
        model.fit(np.eye(4), [0, 0, 1, 1])


def test_a_subclass_does_not_change_its_base():
    assert "classifier" not in cf.CTRLSSP().get_params()
    with pytest.raises(TypeError, match="classifier"):
        cf.CTRLSSP(classifier="auto")


def test_dask_tells_fitted_models_apart_and_keeps_them_fitted():
    dask = pytest.importorskip("dask")
    rows = np.random.default_rng(0).standard_normal((2, 20, 4))
    one, other = (cf.PCAGame(2, random_state=0).fit(X) for X in rows)
    assert dask.base.tokenize(one) != dask.base.tokenize(other)
    _, kept = dask.compute(dask.delayed(1), one)
    np.testing.assert_array_equal(kept.encoder_, one.encoder_)
