"""Saving and loading fitted estimators.

A file holds an estimator's class name, parameters and fitted attributes. An estimator with other
state, such as networks, defines `_export_state()`, which returns a tree for `archive`, and
`_import_state(state)`, which is called on a new instance that has the saved parameters. The state
of a Pipeline is its steps.
"""

import pkgutil
from typing import Any

import numpy as np

import ctrlfast
from ctrlfast._io.archive import read_tree, write_tree
from ctrlfast._io.pipelines import pack_step, unpack_step
from ctrlfast._io.shapes import check_shapes
from ctrlfast._util.atomic import FilePath

_COMPRESSION = ("GroupCoder", "SpectralAutoencoder", "TensorPowerPCA")
# A file can name these classes and no others.
ESTIMATORS = (*(name for name in ctrlfast._HOMES if name[0].isupper()), *_COMPRESSION)
_PIPELINE = "Pipeline"
_SECTIONS = {"class": str, "params": dict, "code_params": list, "state": dict, "output": dict}


def save(m: Any, path: FilePath) -> None:
    """Write the fitted estimator ``m``, or a ``Pipeline``, to one file, with no pickle.

    A file already at ``path`` is replaced only once the new one is complete. Code is never stored:
    of a network of your own the file keeps the weights, and ``load`` needs ``into``. A Pipeline's
    scikit-learn steps need the 'pipeline' extra.

    Parameters
    ----------
    m : estimator or Pipeline
        A fitted estimator of ctrlfast, but not a subclass, or a fitted ``Pipeline``.
    path : str or path-like
        The file to write.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> X, y = cf.datasets.make_subspaces(20, 10, [2, 3], random_state=0)
    >>> cf.save(cf.CTRLMSP(10).fit(X, y), "model.ctrl")
    >>> cf.load("model.ctrl").score(X, y)
    1.0
    """
    from sklearn.utils.validation import check_is_fitted

    if not _is_known(m):
        raise TypeError(
            f"save(m, path) takes one of ctrlfast's estimators ({', '.join(ESTIMATORS)}) or a "
            f"Pipeline, not {type(m).__name__}. Of a search, save its best_estimator_; for "
            "anything else use pickle, which runs code when it loads"
        )
    check_is_fitted(m)
    write_tree(path, _describe(m), kind="model")


def load(path: FilePath, into: Any = None) -> Any:
    """Read an estimator written by ``save``. No code from the file is run.

    Parameters
    ----------
    path : str or path-like
        The file to read.
    into : estimator, optional
        For a model with networks or objectives of your own: a new estimator of the same
        class that holds them, or a ``Pipeline`` with such a step. It receives the weights and
        all other parameters.

    Returns
    -------
    estimator
        The fitted model, which is ``into`` if that was given. Its arrays are on the host,
        wherever it was fitted.

    Raises
    ------
    ValueError
        The file is damaged, is not a model, or comes from a later release.
    """
    m = _build(read_model(path), path, into)
    if into is None:
        return m
    into.__dict__ = vars(m)
    return into


def read_model(path: FilePath) -> dict[str, Any]:
    """What `save` wrote, without building the estimator."""
    return _checked(read_tree(path, kind="model"), path)


def _checked(content: Any, path: FilePath) -> dict[str, Any]:
    if not isinstance(content, dict) or not all(
        isinstance(content.get(key), kind) for key, kind in _SECTIONS.items()
    ):
        raise ValueError(f"{path} is damaged: a model has the entries {', '.join(_SECTIONS)}")
    return content


def _is_known(m: Any) -> bool:
    name = type(m).__name__
    return name in (*ESTIMATORS, _PIPELINE) and type(m) is estimator_class(name)


def _describe(m: Any) -> dict[str, Any]:
    name, params = type(m).__name__, m.get_params(deep=False)
    if name == _PIPELINE:
        del params["memory"]  # a cache of this machine's, which only `fit` uses
        state = {key: _describe_step(key, step) for key, step in params.pop("steps")}
    else:
        state = m._export_state() if hasattr(m, "_export_state") else fitted_attributes(m)
    if not isinstance(params.get("device"), int | None):
        params["device"] = str(params["device"])  # a torch.device goes by its name
    code = [key for key, value in params.items() if callable(value)]
    return {
        "class": name,
        "params": {key: value for key, value in params.items() if key not in code},
        "code_params": code,
        "state": state,
        "output": getattr(m, "_sklearn_output_config", {}),
    }


def _describe_step(name: str, step: Any) -> Any:
    if isinstance(step, str | None):  # "passthrough"
        return step
    return _describe(step) if _is_known(step) else pack_step(name, step)


def _build(content: dict[str, Any], path: FilePath, into: Any) -> Any:
    name = content["class"]
    if name not in (*ESTIMATORS, _PIPELINE):
        raise ValueError(f"{path} holds a {name}, which this release lacks: upgrade ctrlfast")
    cls = estimator_class(name)
    if into is not None and type(into) is not cls:
        raise TypeError(f"{path} holds a {name}, so into must be one, not {type(into).__name__}")
    code = {key: getattr(into, key, None) for key in content["code_params"]}
    if not all(map(callable, code.values())):
        raise ValueError(
            f"{path} was saved with your own {', '.join(code)}, and files hold no code: "
            f"call ctrlfast.load(path, into={name}({', '.join(f'{key}=...' for key in code)})), "
            "inside a Pipeline if it was saved in one"
        )
    if unknown := sorted(content["params"].keys() - set(cls._get_param_names())):
        raise ValueError(
            f"{path} sets {', '.join(unknown)}, which {name} lacks in this release: "
            "upgrade ctrlfast"
        )
    if name == _PIPELINE:
        given = {} if into is None else into.named_steps
        steps = content["state"].items()
        built = [(key, _build_step(key, step, path, given.get(key))) for key, step in steps]
        return cls(built, **content["params"])
    try:
        check_shapes(name, content["state"])
    except (KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged, since its arrays disagree: {error}") from None
    m = cls(**content["params"], **code)
    if hasattr(m, "_import_state"):
        m._import_state(content["state"])
    else:
        vars(m).update(content["state"])
    if content["output"]:
        m.set_output(**content["output"])
    return m


def _build_step(name: str, saved: Any, path: FilePath, into: Any) -> Any:
    if isinstance(saved, str | None):
        return saved
    if isinstance(saved, np.ndarray):
        return unpack_step(name, saved)
    return _build(_checked(saved, path), path, into)


def estimator_class(name: str) -> Any:
    """The class that a file or the command line calls `name`."""
    module = "ctrlfast.compression" if name in _COMPRESSION else "ctrlfast"
    return pkgutil.resolve_name(f"{'sklearn.pipeline' if name == _PIPELINE else module}:{name}")


def fitted_attributes(m: Any) -> dict[str, Any]:
    """The public attributes that `fit` has set."""
    return {key: value for key, value in vars(m).items() if key[-1] == "_" and key[0] != "_"}
