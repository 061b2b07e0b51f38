"""The scripts in bench/ use private names of the package, and must follow when those change."""

import ast
import importlib
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = sorted(path.relative_to(ROOT) for path in (ROOT / "bench").rglob("*.py"))


@pytest.mark.parametrize("path", SCRIPTS, ids=str)
def test_every_name_that_a_script_takes_from_the_package_exists(path):
    try:
        script = importlib.import_module(".".join(path.with_suffix("").parts))
    except ModuleNotFoundError as error:
        if error.name.startswith(("bench", "ctrlfast")):
            raise
        pytest.skip(f"needs {error.name}")
    missing = [
        ast.unparse(node)
        for node in ast.walk(ast.parse((ROOT / path).read_text("utf-8")))
        if isinstance(node, ast.Attribute)
        and isinstance(module := vars(script).get(ast.unparse(node.value)), ModuleType)
        and module.__name__.startswith("ctrlfast")
        and not hasattr(module, node.attr)
    ]
    assert missing == []
