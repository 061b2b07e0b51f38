"""Every public name, signature and flag is a promise, and public_surface.txt lists them.

After adding to the surface, rewrite that file by running this one. No line may be lost or narrowed.
"""

import argparse
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import ctrlfast as cf
from ctrlfast._cli import _build_parser

PINNED = Path(__file__).parents[1] / "public_surface.txt"
MODULES = ["compression", "datasets", "jax", "metrics", "plots", "projections", "torch"]


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def describe(name, thing):
    if not inspect.isclass(thing):
        yield name + signature(thing)
        return
    yield name + signature(thing.__init__)
    own = [base for base in thing.__mro__ if base.__module__.startswith("ctrlfast")]
    for member in sorted({key for base in own for key in vars(base) if key[0] != "_"}):
        value = getattr(thing, member)
        # scikit-learn adds a set_*_request for each argument that it could route.
        if not member.endswith("_request"):
            yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def flags():
    actions = _build_parser()._actions
    (commands,) = (a for a in actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions[1:]:
            choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else ""
            yield f"ctrlfast {command} {'/'.join(action.option_strings) or action.dest}{choices}"


def surface():
    for name in sorted([*cf.__all__, "CTRL", "CTRLSG"]):
        if name not in MODULES:
            yield from describe(name, getattr(cf, name))
    for module_name in MODULES:
        module = importlib.import_module(f"ctrlfast.{module_name}")
        for name in sorted(module.__all__):
            yield from describe(f"{module_name}.{name}", getattr(module, name))
    yield from flags()


def test_the_surface_is_as_pinned():
    pytest.importorskip("torch")
    pytest.importorskip("jax")
    assert list(surface()) == PINNED.read_text("utf-8").splitlines()


def test_no_module_is_public_by_accident():
    found = {module.name for module in pkgutil.iter_modules(cf.__path__) if module.name[0] != "_"}
    assert found == set(MODULES)
    for name in MODULES:
        folders = importlib.util.find_spec(f"ctrlfast.{name}").submodule_search_locations or []
        assert all(module.name[0] == "_" for module in pkgutil.iter_modules(folders))


def test_importing_loads_no_extra():
    heavy = {"sklearn", "scipy", "torch", "jax", "cupy", "dask", "matplotlib", "cvxpy"}
    script = "import sys, ctrlfast; ctrlfast.coding_rate([[1]], eps_sq=1); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "ctrlfast._native" in loaded
    assert not heavy & set(loaded)


def test_info_and_threads():
    before = cf.info()
    assert set(before) >= {"cuda_built", "cuda_available", "cpu_isa", "threads"}
    assert before["cuda_built"] or not before["cuda_available"]
    cf.set_num_threads(before["threads"] + 1)
    assert cf.info()["threads"] == before["threads"] + 1
    cf.set_num_threads(before["threads"])


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", "utf-8")
