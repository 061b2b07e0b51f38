"""The baselines of Figure 11 learn, so that the comparison with them is fair."""

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("matplotlib")

from bench import comparison


# The VAE of fixed variance collapses, as the paper reports. The learnt one runs the same code.
@pytest.mark.parametrize("name", [n for n in comparison.BASELINES if n != "Conditional VAE"])
def test_training_draws_rows_towards_the_subspaces(name):
    kind, recipe = comparison.BASELINES[name]
    train, test = comparison.make_data(0)
    made = comparison.run_baseline(kind, recipe._replace(epochs=30), train, test, 0).X
    span = np.linalg.qr(np.vstack(comparison.subspaces(train)).T)[0]
    # Rows of random direction would have 12/50 of their energy in the span.
    assert np.sum((made @ span) ** 2) > 0.6 * np.sum(made**2) > 0
