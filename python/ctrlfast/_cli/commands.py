"""`ctrlfast fit`, `transform`, `evaluate`, `cluster` and `info`."""

import argparse
import ast
import importlib.util
import time
import warnings
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

import ctrlfast
from ctrlfast import metrics, plots
from ctrlfast._arrays import Array, to_host
from ctrlfast._cli import files, inputs, reports
from ctrlfast._data.rows import in_memory_if_it_fits, take_rows
from ctrlfast._io.saving import ESTIMATORS, estimator_class, load, read_model, save
from ctrlfast._util.atomic import atomic_write
from ctrlfast._util.extras import require
from ctrlfast._util.table import format_table

_EXTRAS = {
    "plot": ["matplotlib"],
    "files": ["pyarrow", "duckdb", "h5py", "safetensors", "ml_dtypes"],
    "pipeline": ["skops"],
    **{name: [name] for name in ("torch", "jax", "dask", "cupy", "cvxpy")},
}
_WORDS = {"true": True, "false": False, "none": None}


def fit(args: argparse.Namespace) -> None:
    model = _configured(estimator_class(args.model)(), args.set, n_components=args.n_components)
    files.check_output(args.out, args.data, args.labels)
    labelled = get_tags(model).target_tags.required
    data = inputs.read(args, "required" if labelled else "none")
    if args.labels is not None and not labelled:
        warnings.warn(f"{args.model} uses no labels, so {args.labels} is ignored")
    summary = _fit(model, data, args, data.y)
    # Only partial_fit reads the moments, which hold rows of X and can be most of the file.
    vars(model).pop("moments_", None)
    save(model, args.out)
    print(summary)
    if (gap := getattr(model, "optimality_gap_", None)) is not None:
        print(f"Optimality gap: {gap:.2g}")
    if choice := getattr(model, "choice_", None):
        print(f"Chose {_brief(choice)}")
    print(f"Wrote {args.out}")


def cluster(args: argparse.Namespace) -> None:
    model = ctrlfast.SubspaceClustering(random_state=0)
    model = _configured(model, args.set, n_clusters=args.n_clusters)
    written = [path for path in (args.out, args.save, args.plot) if path is not None]
    if len({path.resolve() for path in written}) < len(written):
        raise ValueError("--out, --save and --plot must name different files")
    files.check_array_output(args)
    for path in written:
        files.check_output(path, args.data, args.labels)
    if args.plot is not None:
        files.check_suffix("--plot", args.plot, (".png", ".svg", ".pdf"))
        require("matplotlib.figure", "plot", "--plot")
    data = inputs.read(args, "optional")
    fitted = _fit(model, data, args, None)
    lines = [model.summary(), "", fitted]
    if data.y is not None:
        accuracy = metrics.clustering_accuracy(data.y, model.labels_)
        lines.append(f"Accuracy against the given labels: {accuracy:.4f}")
    files.write_array(args.out, "y", model.labels_, ["cluster"], data.kept)
    if args.save is not None:
        save(model, args.save)
    if args.plot is not None:
        with atomic_write(args.plot) as file:
            plots.clusters(model).savefig(file, format=args.plot.suffix[1:].lower())
    print(*lines, f"Wrote {', '.join(map(str, written))}", sep="\n")


def transform(args: argparse.Namespace) -> None:
    files.check_array_output(args)
    files.check_output(args.out, args.data, args.model)
    model = _load(args)
    method, name, meaning = args.result
    if not hasattr(model, method):
        hint = ": use --predict" if hasattr(model, "predict") else ""
        raise ValueError(
            f"{args.model} holds a {type(model).__name__}, which cannot give {meaning}{hint}"
        )
    if method == "inverse_transform":
        X = files.placed((data := _read_codes(args)).X, args.gpu)
    else:
        X = _rows_for(model, (data := inputs.read(args, "none", model)).X, args)
    result = to_host(getattr(model, method)(X))
    files.write_array(args.out, name, result, _headings(model, name, result), data.kept)
    print(f"Wrote {name} of shape {result.shape} to {args.out}")


def evaluate(args: argparse.Namespace) -> None:
    files.check_folder(args.out)
    model = _load(args)
    data = inputs.read(args, "required" if hasattr(model, "classes_") else "optional", model)
    # The measures go over the rows several times.
    X, sample_shape = _rows_for(model, in_memory_if_it_fits(data.X), args), data.sample_shape
    while isinstance(model, Pipeline):
        X = model[:-1].transform(X) if len(model) > 1 else X
        model, sample_shape = model[-1], ()
    if type(model).__name__ not in ESTIMATORS:
        raise ValueError(
            f"evaluate measures ctrlfast's models, and the Pipeline in {args.model} ends in "
            f"{type(model).__name__}: use transform --predict"
        )
    text, pictures = reports.measure(model, X, data.y, sample_shape)
    # Files first: a reader such as `head` may close the pipe.
    written = reports.write_report(args.out, text, pictures)
    print(f"{text}\n\n{written}")


def info(args: argparse.Namespace) -> None:
    if args.model is None:
        found = [
            name for name, needs in _EXTRAS.items() if all(map(importlib.util.find_spec, needs))
        ]
        rows = [("version", ctrlfast.__version__), *ctrlfast.info().items()]
        rows.append(("extras", ", ".join(found) or None))
    else:
        # Read as a tree, so that a model that needs PyTorch or the user's code is described too.
        saved = read_model(args.model)
        rows = [("class", saved["class"])]
        rows += [(name, _brief(value)) for name, value in saved["params"].items()]
        rows += [(name, "your own code") for name in saved["code_params"]]
        describe = _step if saved["class"] == "Pipeline" else _brief
        rows += [(name, describe(value)) for name, value in saved["state"].items()]
    print(format_table(("name", "value"), rows))


def _configured(model: Any, settings: list[str], **options: Any) -> Any:
    """The model with the `settings` of --set, and then those `options` that are given."""
    for setting in settings:
        name, equals, text = map(str.strip, setting.partition("="))
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, not {setting!r}")
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            value = _WORDS.get(text.lower(), text)
        model.set_params(**{name.replace("-", "_"): value})
    return model.set_params(**{name: value for name, value in options.items() if value is not None})


def _fit(model: Any, data: inputs.Data, args: argparse.Namespace, y: np.ndarray | None) -> str:
    """Fit the model, and say what on."""
    # Training by steps reads a few rows from anywhere, which is slow in a compressed file.
    by_steps = "batch_size" in model.get_params() and getattr(model, "solver", "gdmax") == "gdmax"
    X = files.placed(in_memory_if_it_fits(data.X) if by_steps else data.X, args.gpu)
    start = time.perf_counter()
    model.fit(X, y)
    seconds = time.perf_counter() - start
    if data.named:
        model.feature_names_in_ = np.array(data.names, object)
    classes = "" if y is None else f" and {len(model.classes_)} classes"
    rows = f"{X.shape[0]} rows of {X.shape[1]} features{classes}"
    return f"Fitted {type(model).__name__} to {rows} in {seconds:.2f} s"


def _load(args: argparse.Namespace) -> Any:
    model = load(args.model)
    # `inputs` puts a table's columns in the order of the fit, and arrays have no names.
    warnings.filterwarnings("ignore", "X does not have valid feature names")
    if not isinstance(model, Pipeline) and hasattr(model, "set_output"):
        model.set_output(transform="default")
    return model


def _headings(model: Any, name: str, result: np.ndarray) -> list[str]:
    """The names of the result's columns in a table."""
    if name in ("P", "odds"):
        # Of two classes, only the second has log-odds.
        return list(map(str, model.classes_))[-result[:1].size :]
    if result.ndim == 1:
        return ["label" if name == "y" else name]
    numbered = [f"{name.lower()}{j}" for j in range(result[0].size)]
    return list(getattr(model, "feature_names_in_", numbered)) if name == "X" else numbered


def _read_codes(args: argparse.Namespace) -> inputs.Data:
    """The codes in a file. Columns that `transform` wrote are put back in its order."""
    data = inputs.read(args, "none", usual="Z")
    written = [f"z{j}" for j in range(data.X.shape[1])]
    reordered = data.names != written and set(data.names) == set(written)
    return inputs.read(args, "none", features=written) if reordered else data


def _rows_for(model: Any, X: Array, args: argparse.Namespace) -> Any:
    if isinstance(model, Pipeline) and hasattr(model, "feature_names_in_"):
        # Its steps may pick columns by name.
        pandas = require("pandas", "files", "A Pipeline that was fitted on a frame")
        return pandas.DataFrame(take_rows(X, slice(None)), columns=model.feature_names_in_)
    return files.placed(X, args.gpu)


def _step(saved: Any) -> str:
    if isinstance(saved, dict):
        return str(saved.get("class"))
    return "a scikit-learn step" if isinstance(saved, np.ndarray) else "passthrough"


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        plain = all(isinstance(item, str | int | float | None) for item in value.values())
        return ", ".join(f"{k}={_brief(item)}" if plain else str(k) for k, item in value.items())
    if isinstance(value, float):
        return f"{value:.6g}"
    if sparse.issparse(value):
        return f"sparse matrix of shape {value.shape}"
    if isinstance(value, np.ndarray):
        short = value.ndim == 1 and len(value) <= 12 and value.dtype.kind != "f"
        return str(value.tolist()) if short else f"{value.dtype} array of shape {value.shape}"
    return str(value)
