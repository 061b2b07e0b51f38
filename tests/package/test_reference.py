"""The reference lists every public name, each has a numpydoc docstring, and the examples run."""

import doctest
import functools
import inspect
import re
from pathlib import Path

import pytest
from numpydoc.docscrape import NumpyDocString

import ctrlfast as cf

ROOT = Path(__file__).parents[2]
PINNED = {
    line.partition("(")[0]
    for line in (ROOT / "tests" / "public_surface.txt").read_text("utf-8").splitlines()
    if not line.startswith("ctrlfast ")  # the page of flags is made from the parser itself
}
LISTED = re.findall(r"^   ([\w.]+)$", (ROOT / "docs" / "reference.rst").read_text("utf-8"), re.M)
LISTED.remove("flags")
# PyTorch calls it, and users do not.
UNDOCUMENTED = {"extra_repr"}


def find(name):
    return functools.reduce(getattr, name.split("."), cf)


def members(name):
    return sorted(full[len(name) + 1 :] for full in PINNED if full.startswith(f"{name}."))


def methods(name):
    thing = find(name)
    found = [member for member in members(name) if inspect.isfunction(getattr(thing, member))]
    return {f"{name}.{m}": getattr(thing, m) for m in found if m not in UNDOCUMENTED}


def described(thing, *sections):
    parsed = NumpyDocString(inspect.getdoc(thing) or "")
    entries = [entry for section in sections for entry in parsed[section] if entry.desc]
    return {name.strip(" *\\") for entry in entries for name in entry.name.split(",")}


def needs_example(name):
    thing = find(name)
    is_rate = "return_grad" in inspect.signature(thing).parameters
    is_loss = name.startswith(("torch.", "jax."))
    return is_rate or is_loss or hasattr(thing, "fit") or name in ("ClassMoments", "save")


def test_the_reference_lists_every_public_name_once():
    assert sorted(LISTED) == sorted(n for n in PINNED if n.rpartition(".")[0] not in PINNED)


@pytest.mark.parametrize("name", LISTED)
def test_every_parameter_and_attribute_is_described(name):
    thing, faults = find(name), []
    for title, function in {name: thing, **methods(name)}.items():
        parsed = NumpyDocString(inspect.getdoc(function) or "")
        signature = inspect.signature(function)
        taken = set(signature.parameters) - {"self"}
        given = described(function, "Parameters", "Other Parameters")
        if not "".join(parsed["Summary"]):
            faults.append(f"{title} has no summary")
        if missing := taken - given - described(function, "Attributes"):
            faults.append(f"{title} does not describe {sorted(missing)}")
        if stale := given - taken:
            faults.append(f"{title} does not take {sorted(stale)}")
        returns = signature.return_annotation not in (None, "None", signature.empty)
        if returns and not inspect.isclass(function) and not parsed["Returns"]:
            faults.append(f"{title} has no Returns")
    attributes = {m for m in members(name) if not inspect.isfunction(getattr(thing, m))}
    if missing := attributes - described(thing, "Parameters", "Attributes"):
        faults.append(f"{name} does not describe {sorted(missing)}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", LISTED)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    thing, report = find(name), []
    # The finder of a module would pass over public classes, which report another module's name.
    tests = doctest.DocTestFinder().find(thing, name, module=False, globs={})
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    for test in tests:
        runner.run(test, out=report.append)
    assert not runner.failures, "".join(report)
    if needs_example(name):
        assert ">>>" in "".join(NumpyDocString(inspect.getdoc(thing))["Examples"])
        assert runner.tries
