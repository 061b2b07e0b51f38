"""Small models of every class, as saved by earlier releases, with what they computed then.

Never rewrite these files: every later release must open them. When the saved attributes change, add
a folder with `python -m saved_models NAME`, run from tests/.
"""

import numpy as np
import pytest

import ctrlfast as cf
from ctrlfast._io.saving import estimator_class

X, _y = cf.datasets.make_subspaces(10, 6, [2, 2], alpha=0.5, random_state=0)
LABELS = np.array(["cat", "émeu"], object)[_y]

SETTINGS = {
    "CTRL": {"n_components": 3, "hidden_size": 5, "epochs": 2},
    "CTRLMSP": {"n_components": 4, "eps_sq": 0.25},
    "CTRLSG": {"n_components": 3, "hidden_size": 5, "epochs": 2, "decoder_steps": 2},
    "CTRLSSP": {"n_components": 4},
    "PCAGame": {"n_components": 2},
    "SubspaceClustering": {"n_clusters": 2},
    "GroupCoder": {"radius": 1.0, "sampling_rate": 0.7, "width": 3, "smoothing": 1.0},
    "SpectralAutoencoder": {"n_components": 3, "pre_components": 4, "max_iter": 5},
    "TensorPowerPCA": {"n_components": 5},
}


def skip_without_extra(name):
    if name in ("CTRL", "CTRLSG"):
        pytest.importorskip("torch")


def make_model(name):
    skip_without_extra(name)
    model = estimator_class(name)(**SETTINGS[name])
    return model.set_params(random_state=0) if "random_state" in model.get_params() else model


def outputs(model, rows):
    results = {}
    if hasattr(model, "transform"):
        codes = np.asarray(model.transform(rows))
        results = {"codes": codes, "decoded": model.inverse_transform(codes)}
    for method in ("predict_proba", "score_samples"):
        if hasattr(model, method):
            results[method] = getattr(model, method)(rows)
    if hasattr(model, "predict"):
        results["labels"] = model.predict(rows).astype(str)
    return results
