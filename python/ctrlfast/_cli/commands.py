"""`ctrlfast fit`, `transform`, `evaluate` and `info`."""

import argparse
import ast
import importlib.util
import time
import warnings
from typing import Any

import numpy as np
from sklearn.utils import get_tags

import ctrlfast
from ctrlfast._arrays import Array, to_host
from ctrlfast._cli import files, reports
from ctrlfast._saving import estimator_class, load, read_model, save
from ctrlfast._table import format_table

_EXTRAS = {"plot": "matplotlib"} | {
    name: name for name in ("torch", "jax", "dask", "cupy", "cvxpy")
}
_WORDS = {"true": True, "false": False, "none": None}


def fit(args: argparse.Namespace) -> None:
    model = estimator_class(args.model)()
    settings = dict(map(_parse_setting, args.set))
    if args.n_components is not None:
        settings["n_components"] = args.n_components
    if unknown := settings.keys() - model.get_params().keys():
        raise ValueError(
            f"{args.model} has no parameter {min(unknown)}. It has {', '.join(model.get_params())}"
        )
    model.set_params(**settings)
    files.check_output(args.out, args.data, args.labels)
    X, _ = files.read_rows(args.data, args.transpose)
    labelled = get_tags(model).target_tags.required
    if args.labels is not None and not labelled:
        warnings.warn(f"{args.model} uses no labels, so {args.labels} is ignored", stacklevel=1)
    y = _labels(args, X, model) if labelled else None

    start = time.perf_counter()
    model.fit(files.to_gpu(X) if args.gpu else X, y)
    seconds = time.perf_counter() - start
    # Only partial_fit reads the moments, and they can be many times the size of the rest.
    vars(model).pop("moments_", None)
    save(model, args.out)
    print(f"Fitted {args.model} to {X.shape[0]} rows of {X.shape[1]} features in {seconds:.2f} s")
    if (gap := getattr(model, "optimality_gap_", None)) is not None:
        print(f"Optimality gap: {gap:.2g}")
    print(f"Wrote {args.out}")


def transform(args: argparse.Namespace) -> None:
    if args.out.suffix.lower() not in files.OUTPUT_TYPES:
        raise ValueError(f"--out must end in .npy, .npz or .mat, not {args.out}")
    files.check_output(args.out, args.data, args.model)
    model = _load(args)
    method, takes, gives = "transform", "X", "Z"
    if args.inverse:
        method, takes, gives = "inverse_transform", "Z", "X"
    elif args.predict:
        method, gives = "predict", "y"
    if not hasattr(model, method):
        raise ValueError(f"{args.model} holds a {type(model).__name__}, which has no classes")
    X, _ = files.read_rows(args.data, args.transpose, takes)
    if not args.inverse:
        _check_width(args, X, model)
    result = to_host(getattr(model, method)(files.to_gpu(X) if args.gpu else X))
    files.write_array(args.out, gives, result)
    print(f"Wrote {gives} of shape {result.shape} to {args.out}")


def evaluate(args: argparse.Namespace) -> None:
    files.check_folder(args.out)
    model = _load(args)
    X, sample_shape = files.read_rows(args.data, args.transpose)
    _check_width(args, X, model)
    labelled = hasattr(model, "classes_")
    y = _labels(args, X, model) if labelled or args.labels is not None else None
    if labelled and y is not None and (new := set(y.tolist()) - set(model.classes_.tolist())):
        warnings.warn(
            f"the model was not fitted on {len(new)} of these classes, such as {min(new)!r}",
            stacklevel=1,
        )
    text, pictures = reports.measure(model, files.to_gpu(X) if args.gpu else X, y, sample_shape)
    # Files first: a reader such as `head` may close the pipe.
    written = reports.write_report(args.out, text, pictures)
    print(f"{text}\n\n{written}")


def info(args: argparse.Namespace) -> None:
    if args.model is None:
        found = [extra for extra, module in _EXTRAS.items() if importlib.util.find_spec(module)]
        rows = [("version", ctrlfast.__version__), *ctrlfast.info().items()]
        rows.append(("extras", ", ".join(found) or None))
    else:
        # Read as a tree, so that a model that needs PyTorch or the user's code is described too.
        saved = read_model(args.model)
        rows = [("class", saved["class"])]
        rows += [(name, _brief(value)) for name, value in saved["params"].items()]
        rows += [(name, "your own code") for name in saved["code_params"]]
        rows += [(name, _brief(value)) for name, value in saved["state"].items()]
    print(format_table(("name", "value"), rows))


def _parse_setting(text: str) -> tuple[str, Any]:
    name, equals, value = map(str.strip, text.partition("="))
    if not equals:
        raise ValueError(f"--set takes NAME=VALUE, not {text!r}")
    try:
        parsed = ast.literal_eval(value)
    except (ValueError, SyntaxError):
        parsed = _WORDS.get(value.lower(), value)
    return name.replace("-", "_"), parsed


def _load(args: argparse.Namespace) -> Any:
    model = load(args.model).set_output(transform="default")
    # These files have no column names: columns are taken in the order of the fit.
    vars(model).pop("feature_names_in_", None)
    return model


def _labels(args: argparse.Namespace, X: Array, model: Any) -> np.ndarray:
    if args.labels is not None:
        return files.read_labels(args.labels, X)
    path, _ = files.split_source(args.data)
    if not files.holds_labels(path):
        raise ValueError(
            f"{type(model).__name__} needs labels, and {path} has no array named y: name their "
            "file, or FILE:NAME, after the data. CTRLSSP and PCAGame need none"
        )
    return files.read_labels(str(path), X)


def _check_width(args: argparse.Namespace, X: Array, model: Any) -> None:
    if X.shape[1] != model.n_features_in_:
        hint = ". The samples may be on the other axis: see --transpose"
        raise ValueError(
            f"{args.data} has {X.shape[1]} features, and the model takes {model.n_features_in_}"
            + (hint if X.shape[0] == model.n_features_in_ else "")
        )


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(map(str, value))
    if isinstance(value, np.ndarray):
        short = value.ndim == 1 and len(value) <= 12 and value.dtype.kind != "f"
        return str(value.tolist()) if short else f"{value.dtype} array of shape {value.shape}"
    return str(value)
