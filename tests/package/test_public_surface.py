"""Every public name, signature and flag is a promise, and public_surface.txt lists them.

After adding to the surface, run this file, which appends to that one. A signature that has grown
keeps its earlier line too.
"""

import argparse
import ast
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
KNOWN = PINNED.read_text("utf-8").splitlines()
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
        # scikit-learn adds a set_*_request for each argument that it could route. A parameter's
        # default is kept on its class, and the signature pins that.
        is_default = member in inspect.signature(thing.__init__).parameters
        if not member.endswith("_request") and (not is_default or f"{name}.{member}" in KNOWN):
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


def parameters(line):
    """The names that go by position, and every parameter's default."""
    found = ast.parse(f"def f{line[line.index('(') :]}: pass").body[0].args
    ordered = [argument.arg for argument in found.posonlyargs + found.args]
    defaults = [None] * (len(ordered) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = ordered + [argument.arg for argument in found.kwonlyargs]
    texts = {
        name: value and ast.unparse(value) for name, value in zip(names, defaults, strict=True)
    }
    return ordered, texts | {f"*{rest.arg}": "" for rest in (found.vararg, found.kwarg) if rest}


def flag(line):
    """The command, the flag's spellings, and its choices if it has any."""
    _, command, names, *choices = line.split(" ")
    return command, set(names.split("/")), set(choices[0][1:-1].split(",")) if choices else None


def honours(now, then):
    """Whether every use of the line `then` is a use of `now`, with the same meaning."""
    if then.startswith("ctrlfast "):
        if not now.startswith("ctrlfast "):
            return False
        (command, names, choices), (old_command, old_names, old_choices) = flag(now), flag(then)
        wider = choices is None or (old_choices is not None and old_choices <= choices)
        return command == old_command and old_names <= names and wider
    if "(" not in then or now.partition("(")[:2] != then.partition("(")[:2]:
        return now == then
    (order, defaults), (old_order, old_defaults) = parameters(now), parameters(then)
    return (
        order[: len(old_order)] == old_order
        and old_defaults.keys() <= defaults.keys()
        and all(
            old_defaults[name] in (None, value) if name in old_defaults else value is not None
            for name, value in defaults.items()
        )
    )


@pytest.mark.parametrize(
    ("now", "then", "kept"),
    [
        ("f(a, b=1, c=2, *, d=3)", "f(a, b=1)", True),
        ("f(a=None)", "f(a)", True),
        ("f(a, c=2, b=1)", "f(a, b=1)", False),
        ("f(a, b=2)", "f(a, b=1)", False),
        ("f(a, *, b)", "f(a)", False),
        ("f(a)", "f(a, *, b=1)", False),
        ("g(a)", "f(a)", False),
        ("ctrlfast fit -s/--solver {a,b}", "ctrlfast fit --solver {a}", True),
        ("ctrlfast fit --solver {a}", "ctrlfast fit --solver {a,b}", False),
        ("ctrlfast fit --solver {a}", "ctrlfast fit --solver", False),
    ],
)
def test_what_counts_as_a_kept_promise(now, then, kept):
    assert honours(now, then) == kept


def test_the_surface_is_pinned_and_keeps_every_promise():
    pytest.importorskip("torch")
    pytest.importorskip("jax")
    current = list(surface())
    assert [line for line in current if line not in KNOWN] == []
    assert [old for old in KNOWN if not any(honours(line, old) for line in current)] == []


def test_no_module_is_public_by_accident():
    found = {module.name for module in pkgutil.iter_modules(cf.__path__) if module.name[0] != "_"}
    assert found == set(MODULES)
    for name in MODULES:
        folders = importlib.util.find_spec(f"ctrlfast.{name}").submodule_search_locations or []
        assert all(module.name[0] == "_" for module in pkgutil.iter_modules(folders))


def test_public_classes_report_their_public_module():
    pytest.importorskip("torch")
    for module in (cf, cf.compression, cf.metrics, cf.torch):
        for name in [*module.__all__, *(["CTRL", "CTRLSG"] if module is cf else [])]:
            if inspect.isclass(thing := getattr(module, name)):
                assert thing.__module__ == module.__name__, name


def test_a_star_import_needs_neither_pytorch_nor_jax():
    script = "import sys; from ctrlfast import *; CTRLMSP; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "jax"} & set(loaded)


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
    lines = dict.fromkeys([*PINNED.read_text("utf-8").splitlines(), *surface()])
    PINNED.write_text("\n".join(lines) + "\n", "utf-8")
