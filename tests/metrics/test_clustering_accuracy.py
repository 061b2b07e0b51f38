import itertools

import numpy as np
import pytest

from ctrlfast.metrics import clustering_accuracy


@pytest.mark.parametrize(("classes", "clusters"), [(4, 4), (2, 5), (5, 2), (1, 1)])
def test_it_is_the_best_of_all_matchings(classes, clusters):
    rng = np.random.default_rng(0)
    for n in (1, 3, 8, 40):
        y, found = rng.integers(classes, size=n), rng.integers(clusters, size=n)
        best = max((np.array(to)[found] == y).mean() for to in itertools.permutations(range(5)))
        assert clustering_accuracy(y, found) == pytest.approx(best)


def test_labels_may_be_of_any_type_and_number():
    assert clustering_accuracy(["a", "a", "b", "c"], [7, 7, -1, -1]) == 0.75
    assert clustering_accuracy(np.arange(20_000), np.arange(20_000)[::-1]) == 1


def test_lengths_must_agree():
    with pytest.raises(ValueError, match="have 2 and 3 labels"):
        clustering_accuracy([0, 1], [0, 1, 1])
