"""`load` refuses a model whose arrays disagree in shape with each other."""

import copy
from fnmatch import fnmatchcase

import numpy as np
import pytest

import ctrlfast as cf
from ctrlfast._io import saving
from saved_models import LABELS, SETTINGS, X, make_model

# The axes whose size no other entry repeats. Any other needs a place in _io/shapes.py.
FREE = [
    "moments_/rows/*[0]",
    "labels_[0]",
    "typical_indices_/*[0]",
    "spectra_[1]",
    "factor_[1]",
    "history_[0]",
    "*held_out_scores*[0]",
]
VARIANTS = {
    "gaussian": lambda: cf.CTRLMSP(4, classifier="gaussian").fit(X, LABELS),
    "sketch": lambda: cf.CTRLMSP(4, sketch_size=4).fit(X, LABELS),
    "stream": lambda: cf.CTRLMSP(4).partial_fit(X[5:], LABELS[5:], ["cat", "dog", "émeu"]),
}


def arrays(tree, path=()):
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield from arrays(tree[key], (*path, key))
    elif getattr(tree, "ndim", 0):
        yield path, tree


def with_one_more(content, path, axis):
    """A copy of the content in which one array is longer along one axis."""
    content = copy.deepcopy(content)
    holder = content["state"]
    for key in path[:-1]:
        holder = holder[key]
    array = holder[path[-1]]
    shape = [size + (i == axis) for i, size in enumerate(array.shape)]
    if isinstance(array, np.ndarray):
        holder[path[-1]] = np.resize(array, shape)
    else:
        array.resize(shape)
    return content


@pytest.mark.parametrize("name", [*SETTINGS, *VARIANTS])
def test_a_change_to_any_axis_of_any_array_is_refused(name, tmp_path, monkeypatch):
    model = VARIANTS[name]() if name in VARIANTS else make_model(name).fit(X, LABELS)
    cf.save(model, tmp_path / "model")
    content, accepted = saving.read_model(tmp_path / "model"), []
    assert type(cf.load(tmp_path / "model")) is type(model)
    for path, array in arrays(content["state"]):
        for axis in range(array.ndim):
            changed = with_one_more(content, path, axis)
            monkeypatch.setattr(saving, "read_model", lambda _, changed=changed: changed)
            try:
                cf.load(tmp_path / "model")
            except ValueError:
                continue
            accepted.append(f"{'/'.join(map(str, path))}[{axis}]")
    # With this sketch the rule reads fewer numbers than a code has, so one more is no fault.
    free = FREE + ["*/subspaces/factors[1]"] * (name == "sketch")
    patterns = [pattern.replace("[", "[[]") for pattern in free]
    assert [place for place in accepted if not any(fnmatchcase(place, p) for p in patterns)] == []


def test_the_message_names_the_file_and_both_entries(tmp_path):
    model = cf.CTRLMSP(4).fit(X, LABELS)
    model.decoder_ = model.decoder_[:, :3]
    cf.save(model, tmp_path / "model")
    with pytest.raises(
        ValueError, match=r"model is damaged.*decoder_ has size 3 where encoder_ has 4"
    ):
        cf.load(tmp_path / "model")
