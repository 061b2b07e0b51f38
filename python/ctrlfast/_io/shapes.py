"""The shapes that the arrays of a saved model must have, so that `load` can refuse a bad file.

A table gives, for the names of some axes, the paths of the entries that have those axes. Axes with
one name must have one size, and `_` may have any. A list has one axis, and a number is itself the
size that it names. `path:sum` stands for the sum of an array of integers, and `path:nonzero` for
how many are not 0. An entry that a file lacks is passed over, so one table serves every format.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

_EVERY_MODEL = {
    "D": "n_features_in_ feature_names_in_ mean_",
    "k": "classes_ class_count_ ranks_ classifier_/counts",
    "steps": "history_/*",
}
# The rules are for the classes that have rows, and read the first m numbers of a code.
_CLASSIFIER = {
    "seen": "classifier_/counts:nonzero */ranks */gaussians/counts */gaussians/excess",
    "r m": "*/subspaces/factors",
    "r": "*/subspaces/ranks:sum",
    "m": "*/gaussians/centre",
    "p m": "*/gaussians/whiten",
    "seen p": "*/gaussians/means",
    "s p": "*/gaussians/axes",
    "s": "*/gaussians/ranks:sum",
}
_LINEAR = {
    "d D": "encoder_",
    "D d": "decoder_",
    "d": "explained_variance_",
    "k _ d": "class_factors_",
}
_MOMENTS = {
    "k": "moments_/counts moments_/energies */sums */cores moments_/rows */totals",
    "w": "*/width",
    "w D": "*/sums/*",
    "w w": "*/cores/*",
    "_ D": "moments_/rows/*",
    "D": "*/totals/*",
    "v D": "*/sample/rows",
    "v": "*/sample/labels */sample/keys */sample/hashes */sample/counts",
}
_NETWORKS = {"d": "n_components_", "k d d": "class_moments_"}
_CLUSTERS = {
    "k": "n_clusters_ weights_ noise_variances_ typical_indices_",
    "k D": "means_",
    "k _": "spectra_",
    "r D": "components_",
    "r": "variances_ ranks_:sum",
    "v": "sample_indices_",
    "v v": "affinity_matrix_",
}
_TABLES = {
    "CTRL": [_NETWORKS, _CLASSIFIER],
    "CTRLMSP": [_LINEAR, _MOMENTS, _CLASSIFIER],
    "CTRLSG": [_NETWORKS, _CLASSIFIER],
    "CTRLSSP": [_LINEAR, _MOMENTS],
    "PCAGame": [_LINEAR],
    "SubspaceClustering": [_CLUSTERS],
    "GroupCoder": [{"D _": "factor_", "d": "indices_ code_length_"}],
    "SpectralAutoencoder": [{"D p": "projection_", "q e e": "encoder_ decoder_"}],
    "TensorPowerPCA": [{"N D": "rows_", "N d": "coefficients_", "d": "eigenvalues_ code_length_"}],
}


def check_shapes(name: str, state: dict[str, Any]) -> None:
    """Raise ValueError if two entries of the state of a model of this class disagree."""
    # The weights of a network may have any name. PyTorch checks those against the network.
    skipped = ("encoder_/", "decoder_/")
    entries = [entry for entry in _entries(state, "") if not entry[0].startswith(skipped)]
    sizes: dict[str, int] = {}
    first: dict[str, str] = {}
    for axes, patterns in (
        row for table in [_EVERY_MODEL, *_TABLES[name]] for row in table.items()
    ):
        for path, shape in entries:
            if not any(fnmatchcase(path, pattern) for pattern in patterns.split()):
                continue
            if len(shape) != len(axes.split()):
                raise ValueError(f"{path} has {len(shape)} axes in place of {len(axes.split())}")
            for axis, size in zip(axes.split(), shape, strict=True):
                first.setdefault(axis, path)
                if axis != "_" and sizes.setdefault(axis, size) != size:
                    raise ValueError(
                        f"{path} has size {size} where {first[axis]} has {sizes[axis]}"
                    )
    if sizes.get("m", 0) > sizes.get("d", 0):
        raise ValueError(
            f"the classifier reads {sizes['m']} numbers, which is more than a code has"
        )
    if "w" in sizes and state["moments_"]["width"] is None and sizes["w"] != sizes["D"]:
        raise ValueError("the sums of moments_ are not square, and there is no sketch")
    if name == "SpectralAutoencoder":
        # The sign of a row, and its norm, each take one more dimension if the code keeps them.
        order = sizes.get("p", sizes["D"]) + 1 - state["side_bits_"]
        if (sizes["q"], sizes["e"]) != (state["code_length_"] - 1 + state["unit_rows_"], order):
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
