"""The shapes that the arrays of a saved model must have, so that `load` can refuse a bad file.

The table gives, for the names of some axes, the paths of the entries that have those axes. Axes
with one name must have one size, and `_` may have any. A list has one axis, and a number is itself
the size that it names. `path:sum` stands for the sum of an array of integers, and `path:nonzero`
for how many are not 0. What a file lacks is passed over, so one table serves all models.
"""

import itertools
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

_AXES = {
    # D features, codes of d numbers, and k classes or clusters.
    "D": "n_features_in_ feature_names_in_ mean_ */totals/*",
    "d": "n_components_ code_length_ explained_variance_ eigenvalues_ indices_",
    "k": "classes_ class_count_ ranks_ n_clusters_ weights_ noise_variances_ typical_indices_ "
    "classifier_/counts moments_/counts moments_/energies moments_/rows */sums */cores */totals",
    "d D": "encoder_",
    "D d": "decoder_",
    "k _ d": "class_factors_",
    "k d d": "class_moments_",
    "steps": "history_/*",
    # The classifier has rules for the classes with rows, and reads the first m numbers of a code.
    "seen": "classifier_/counts:nonzero */ranks */gaussians/counts */gaussians/excess",
    "r m": "*/subspaces/factors",
    "r": "*/subspaces/ranks:sum",
    "m": "*/gaussians/centre",
    "p m": "*/gaussians/whiten",
    "seen p": "*/gaussians/means",
    "s p": "*/gaussians/axes",
    "s": "*/gaussians/ranks:sum",
    # A stream has sums or sketches of width w, and a sample of v rows.
    "w": "*/width",
    "w D": "*/sums/*",
    "w w": "*/cores/*",
    "_ D": "moments_/rows/*",
    "v D": "*/sample/rows rows_",
    "v": "*/sample/labels */sample/keys */sample/hashes */sample/counts sample_indices_",
    # Clustering, and compression.
    "k D": "means_",
    "k _": "spectra_",
    "R D": "components_",
    "R": "variances_ ranks_:sum",
    "v v": "affinity_matrix_",
    "D p": "factor_ projection_",
    "v d": "coefficients_",
}


def check_shapes(name: str, state: dict[str, Any]) -> None:
    """Raise ValueError if two entries of the state of a model of this class disagree."""
    # The weights of a network may have any name. PyTorch checks those against the network.
    entries = [e for e in _entries(state, "") if not e[0].startswith(("encoder_/", "decoder_/"))]
    quadratic = name == "SpectralAutoencoder"
    table = _AXES | {"d D": "", "D d": "", "q e e": "encoder_ decoder_"} if quadratic else _AXES
    sizes: dict[str, int] = {}
    first: dict[str, str] = {}
    for (axes, patterns), (path, shape) in itertools.product(table.items(), entries):
        if not any(fnmatchcase(path, pattern) for pattern in patterns.split()):
            continue
        if len(shape) != len(axes.split()):
            raise ValueError(f"{path} has {len(shape)} axes in place of {len(axes.split())}")
        for axis, size in zip(axes.split(), shape, strict=True):
            first.setdefault(axis, path)
            if axis != "_" and sizes.setdefault(axis, size) != size:
                raise ValueError(f"{path} has size {size} where {first[axis]} has {sizes[axis]}")
    if sizes.get("m", 0) > sizes.get("d", 0):
        raise ValueError(f"the classifier reads {sizes['m']} numbers, and a code has fewer")
    if "w" in sizes and state["moments_"]["width"] is None and sizes["w"] != sizes["D"]:
        raise ValueError("the sums of moments_ are not square, and there is no sketch")
    if quadratic:
        # A code may end with the row's norm, and keeping a row's sign takes one more dimension.
        order = sizes.get("p", sizes["D"]) + 1 - state["side_bits_"]
        if (sizes["q"], sizes["e"]) != (sizes["d"] - 1 + state["unit_rows_"], order):
            raise ValueError("the shape of encoder_ does not suit code_length_ or the rows")


def _entries(value: Any, path: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The path and the shape of everything in a tree."""
    if isinstance(value, list):
        yield path, (len(value),)
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _entries(item, f"{path}/{key}".lstrip("/"))
    elif isinstance(value, int | np.integer):
        yield path, (int(value),)
    elif hasattr(value, "shape"):
        yield path, value.shape
        if value.ndim == 1 and value.dtype.kind == "i":
            yield f"{path}:sum", (int(value.sum()),)
            yield f"{path}:nonzero", (int(np.count_nonzero(value)),)
