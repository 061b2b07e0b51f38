"""Saving and loading fitted estimators.

A file holds an estimator's class name, parameters and fitted attributes. An estimator with other
state, such as networks, defines `_export_state()`, which returns a tree for `_archive`, and
`_import_state(state)`, which is called on a new instance that has the saved parameters.
"""

import operator
from typing import Any

import ctrlfast
from ctrlfast._archive import FilePath, read_tree, write_tree

# A file can name these classes and no others. The values are their public paths under ctrlfast.
ESTIMATORS = {
    "CTRL": "CTRL",
    "CTRLMSP": "CTRLMSP",
    "CTRLSG": "CTRLSG",
    "CTRLSSP": "CTRLSSP",
    "PCAGame": "PCAGame",
    "SubspaceClustering": "SubspaceClustering",
    "GroupCoder": "compression.GroupCoder",
    "SpectralAutoencoder": "compression.SpectralAutoencoder",
    "TensorPowerPCA": "compression.TensorPowerPCA",
}
_SECTIONS = {"class": str, "params": dict, "code_params": list, "state": dict, "output": dict}


def save(m: Any, path: FilePath) -> None:
    """Write the fitted estimator `m` to one file, with no pickle.

    A file already at `path` is replaced only once the new one is complete. Code is never stored:
    of a network of your own the file keeps the weights, and `load` needs `into`.
    """
    from sklearn.utils.validation import check_is_fitted

    name = type(m).__name__
    if name not in ESTIMATORS or type(m) is not estimator_class(name):
        raise TypeError(
            f"save(m, path) takes one of ctrlfast's estimators ({', '.join(ESTIMATORS)}), "
            f"not {name}"
        )
    check_is_fitted(m)
    params = m.get_params(deep=False)
    if not isinstance(params.get("device"), int | None):
        params["device"] = str(params["device"])  # a torch.device goes by its name
    code = [key for key, value in params.items() if callable(value)]
    content = {
        "class": name,
        "params": {key: value for key, value in params.items() if key not in code},
        "code_params": code,
        "state": m._export_state() if hasattr(m, "_export_state") else fitted_attributes(m),
        "output": getattr(m, "_sklearn_output_config", {}),
    }
    write_tree(path, content, kind="model")


def load(path: FilePath, into: Any = None) -> Any:
    """Read an estimator written by `save`. Its arrays are on the host, wherever it was fitted.

    If the model was built with networks or objectives of your own, pass as `into` a new estimator
    of the same class that holds them. It receives the weights and all other parameters, and is
    returned. A damaged, foreign or newer file raises ValueError.
    """
    content = read_model(path)
    name = content["class"]
    if name not in ESTIMATORS:
        raise ValueError(f"{path} holds a {name}, which this release lacks: upgrade ctrlfast")
    cls = estimator_class(name)
    if into is not None and type(into) is not cls:
        raise TypeError(f"{path} holds a {name}, so into must be one, not {type(into).__name__}")
    code = {key: getattr(into, key, None) for key in content["code_params"]}
    if not all(map(callable, code.values())):
        raise ValueError(
            f"{path} was saved with your own {', '.join(code)}, and files hold no code: "
            f"call ctrlfast.load(path, into={name}({', '.join(f'{key}=...' for key in code)}))"
        )
    if unknown := sorted(content["params"].keys() - set(cls._get_param_names())):
        raise ValueError(
            f"{path} sets {', '.join(unknown)}, which {name} lacks in this release: "
            "upgrade ctrlfast"
        )
    m = cls(**content["params"], **code)
    if hasattr(m, "_import_state"):
        m._import_state(content["state"])
    else:
        vars(m).update(content["state"])
    if content["output"]:
        m.set_output(**content["output"])
    if into is None:
        return m
    into.__dict__ = vars(m)
    return into


def read_model(path: FilePath) -> dict[str, Any]:
    """What `save` wrote, without building the estimator."""
    content = read_tree(path, kind="model")
    if not isinstance(content, dict) or not all(
        isinstance(content.get(key), kind) for key, kind in _SECTIONS.items()
    ):
        raise ValueError(f"{path} is damaged: a model has the entries {', '.join(_SECTIONS)}")
    return content


def estimator_class(name: str) -> Any:
    """The class that a file or the command line calls `name`."""
    return operator.attrgetter(ESTIMATORS[name])(ctrlfast)


def fitted_attributes(m: Any) -> dict[str, Any]:
    """The public attributes that `fit` has set."""
    return {key: value for key, value in vars(m).items() if key[-1] == "_" and key[0] != "_"}
