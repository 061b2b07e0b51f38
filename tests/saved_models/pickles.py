"""Pickles of every estimator, accumulator and loss, with what they computed when they were made.

`python tests/saved_models/pickles.py NAME` writes them to a new folder beside this file. It uses
only public names, so it runs under any release.
"""

import importlib
import inspect
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np

import ctrlfast as cf

METHODS = ("transform", "predict", "predict_proba", "score_samples")


def results(thing, X, y, kind):
    """What an object computes from rows X with labels y."""
    if kind == "loss":
        import torch

        Z, y = torch.tensor(X, requires_grad=True), torch.tensor(y)
        inputs = {"TotalCodingRateLoss": [Z], "MCR2Loss": [Z, y], "CTRLLoss": [Z, Z.tanh(), y]}
        value = thing(*inputs[type(thing).__name__])
        return {"value": value.item(), "gradient": torch.autograd.grad(value, Z)[0].numpy()}
    if kind == "accumulator":
        thing.update(X, y)
        return {"moments": thing.moments, "reduction": thing.rate_reduction(eps_sq=0.5)}
    if kind == "record":
        return {"text": str(thing)}
    found = {name: getattr(thing, name)(X) for name in METHODS if hasattr(thing, name)}
    if "transform" in found:
        found["decoded"] = thing.inverse_transform(found["transform"])
    return found


def stream_results(model, X, y):
    """What a stream computes after one more chunk, but for codes, which may come out rotated."""
    model.partial_fit(X, y)
    if hasattr(model, "predict"):
        return {"predict": model.predict(X)}
    return {"decoded": model.inverse_transform(model.transform(X))}


def _cases():
    """The name, the kind, the object and its data. Options that a release lacks are passed over."""
    import torch
    from sklearn.pipeline import make_pipeline

    X, y = cf.datasets.make_subspaces(10, 6, [2, 2], alpha=0.5, random_state=0)
    blobs = np.random.default_rng(0).normal(size=X.shape) + 6 * np.eye(6)[y]
    gdmax = {"solver": "gdmax", "epochs": 1, "decoder_steps": 2}
    networks = {"n_components": 3, "hidden_size": 4, "epochs": 1, "warmup_epochs": 2}
    own = {"encoder": torch.nn.Linear(6, 3).double(), "decoder": torch.nn.Linear(3, 6).double()}
    group = {"radius": 1.0, "sampling_rate": 0.7, "width": 3, "smoothing": 1.0}
    spectral = {"n_components": 3, "pre_components": 4, "max_iter": 5}
    for name, options, rows in [
        ("CTRLMSP", {"n_components": 4}, X),
        ("CTRLMSP-blobs", {}, blobs),
        ("CTRLMSP-float32", {"n_components": 4}, np.float32(X)),
        ("CTRLMSP-gaussian", {"classifier": "gaussian"}, blobs),
        ("CTRLMSP-gdmax", gdmax, X),
        ("CTRLMSP-ridge", {"ridge": 0.1}, blobs),
        ("CTRLMSP-sketch", {"n_components": 4, "sketch_size": 4}, X),
        ("CTRLMSP-subspace", {"classifier": "subspace"}, blobs),
        ("CTRLSSP", {"n_components": 4}, X),
        ("CTRLSSP-gdmax", gdmax, X),
        ("PCAGame", {"n_components": 2}, X),
        ("SubspaceClustering", {"n_clusters": 2}, X),
        ("SubspaceClustering-blobs", {"signed": True}, blobs),
        ("CTRL", networks, X),
        ("CTRLSG", networks, X),
        ("CTRLSG-gaussian", networks | {"classifier": "gaussian"}, blobs),
        ("CTRLSG-own", networks | own, X),
        ("GroupCoder", group, X),
        ("SpectralAutoencoder", spectral, X),
        ("SpectralAutoencoder-frank_wolfe", spectral | {"solver": "frank-wolfe"}, X),
        ("TensorPowerPCA", {"n_components": 5}, X),
    ]:
        cls = getattr(cf, name.split("-")[0], None) or getattr(
            cf.compression, name.split("-")[0], None
        )
        if cls and options.keys() <= (known := inspect.signature(cls).parameters.keys()):
            seed = {"random_state": 0} if "random_state" in known else {}
            yield name, "estimator", cls(**options, **seed).fit(rows, y), rows, y
    pipeline = make_pipeline(cf.CTRLSSP(5), cf.CTRLMSP(4)).fit(X, y)
    yield "Pipeline", "estimator", pipeline, X, y
    for name, model, rows in [
        ("CTRLMSP-stream", cf.CTRLMSP(4), X),
        ("CTRLMSP-stream-blobs", cf.CTRLMSP(), blobs),
        ("CTRLMSP-stream-sketch", cf.CTRLMSP(4, sketch_size=4), X),
        ("CTRLSSP-stream", cf.CTRLSSP(4), X),
    ]:
        yield name, "stream", model.partial_fit(rows[::2], y[::2]), rows[1::2], y[1::2]
    yield "CTRLMSP-stream-fitted", "stream", cf.CTRLMSP(4).fit(X[::2], y[::2]), X[1::2], y[1::2]
    yield "ClassMoments", "accumulator", cf.ClassMoments(2).update(X, y), blobs, y
    yield "ClassMoments-empty", "accumulator", cf.ClassMoments(2), X, y
    yield (
        "ClassMoments-center",
        "accumulator",
        cf.ClassMoments(2, center=True).update(blobs, y),
        X,
        y,
    )
    yield "MCR2Loss", "loss", cf.torch.MCR2Loss(eps_sq=0.5, expansion_scale=2.0), X, y
    yield "CTRLLoss", "loss", cf.torch.CTRLLoss(eps_sq=torch.tensor(0.5), n_classes=2), X, y
    yield "TotalCodingRateLoss", "loss", cf.torch.TotalCodingRateLoss(eps_sq=2, balance=True), X, y
    yield "GroupCode", "record", cf.compression.GroupCoder(**group).fit(X).encode(X), X, y
    if hasattr(cf, "check"):
        yield "check", "record", cf.check("numpy tiny", verbose=False), X, y
        yield "bench", "record", cf.bench((1, 4, 3), library="numpy", verbose=False), X, y
    yield "Report", "record", cf.metrics.evaluate(cf.CTRLMSP(4).fit(X, y), X, y), X, y


def _public_names():
    """A pickled scorer or `functools.partial` holds a function by its path."""
    modules = ["compression", "datasets", "jax", "metrics", "plots", "projections", "torch"]
    for module in [cf, *(importlib.import_module(f"ctrlfast.{name}") for name in modules)]:
        for name in [*module.__all__, *(["CTRL", "CTRLSG"] if module is cf else [])]:
            if callable(thing := getattr(module, name)):
                yield f"{module.__name__}:{name}", pickle.dumps(thing)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = Path(__file__).with_name(sys.argv[1])
    folder.mkdir()
    for name, kind, thing, X, y in _cases():
        stored = pickle.dumps(thing)
        expected = stream_results(thing, X, y) if kind == "stream" else results(thing, X, y, kind)
        case = {"pickle": stored, "kind": kind, "X": X, "y": y, "expected": expected}
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(case))
    (folder / "public-names").write_bytes(pickle.dumps(dict(_public_names())))
