"""How well found clusters match known classes."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from ctrlfast._data.validation import host_labels


def clustering_accuracy(y_true: Any, y_pred: Any) -> float:
    """The share of rows that the best one-to-one matching of clusters to classes gets right.

    Labels may be of any type, and the two sides may have different numbers of them. Rows of a
    cluster that is left without a class count as wrong.

    Parameters
    ----------
    y_true : array-like of shape (n,)
        The known classes.
    y_pred : array-like of shape (n,)
        The clusters that were found.

    Returns
    -------
    float
        From 0 to 1.

    Examples
    --------
    >>> from ctrlfast.metrics import clustering_accuracy
    >>> clustering_accuracy(["cat", "cat", "dog", "dog"], [1, 1, 1, 0])
    0.75
    """
    classes, clusters = (
        np.unique_inverse(host_labels(y)).inverse_indices for y in (y_true, y_pred)
    )
    if len(classes) != len(clusters) or not len(classes):
        raise ValueError(
            f"y_true and y_pred must label the same rows, and have {len(classes)} and "
            f"{len(clusters)} labels"
        )
    counts = sparse.csr_array((np.ones(len(classes)), (classes, clusters)))
    # A spare cluster for each class makes a full matching exist. All spares weigh less than a row.
    spares = sparse.eye_array(counts.shape[0]) / (counts.shape[0] + 1)
    edges = sparse.hstack([counts, spares], format="csr")
    matched = min_weight_full_bipartite_matching(edges, maximize=True)
    weights = edges[matched]
    return float(weights[weights >= 1].sum() / len(classes))
