"""Results that are printed as they come, under a description of the machine."""

import ctypes
import dataclasses
import importlib.metadata
import json
import platform
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from ctrlfast import _native
from ctrlfast._io.old_paths import old_names
from ctrlfast._rates import runtime, tuning

__getattr__ = old_names(__name__)

_PACKAGES = ("ctrlfast", "numpy", "cupy", "cupy-cuda12x", "cupy-cuda13x", "torch", "jax")


# A dataclass with the property `failed` and the method `cells()`.
R = TypeVar("R", bound=Any)


def machine() -> dict[str, object]:
    """What a bug report or a timing needs to say about where it was made."""
    facts: dict[str, object] = {"python": platform.python_version()}
    for package in _PACKAGES:
        for found in importlib.metadata.distributions(name=package):
            facts.setdefault(package, found.version)
    facts |= {"system": platform.platform(), **runtime.info()}
    if "jax" in facts:
        # Without them, JAX arrays take a slower way, through NumPy.
        facts["xla_handlers"] = hasattr(ctypes.CDLL(_native.__file__), "ctrlfast_rates_cpu")
    if facts["cuda_available"]:
        gpu = tuning.gpu()
        facts["gpu"] = f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.processors} multiprocessors)"
    return facts


def microseconds(seconds: float | None) -> str:
    """A time for a table's cell, or nothing."""
    return "" if seconds is None else f"{seconds * 1e6:,.{int(seconds < 1e-4)}f}"


def error_cell(error: float | None) -> str:
    return "" if error is None else f"{error:.0e}"


class ResultTable(Generic[R]):
    """A table of results. `str` gives it as Markdown, and it is true if no row has failed."""

    def __init__(self, facts: dict[str, object], columns: dict[str, int], verbose: bool) -> None:
        """`columns` holds each heading and its width, which is fixed before any row is known."""
        self.facts, self._verbose = facts, verbose
        self.rows: list[R] = []
        self._widths = [max(len(name), width) for name, width in columns.items()]
        self._lines: list[str] = []
        self.say(", ".join(f"{name} {value}" for name, value in facts.items()) + "\n")
        self._say_cells(list(columns))
        self._say_cells(["-" * width for width in self._widths])

    def say(self, text: str) -> None:
        self._lines.append(text)
        if self._verbose:
            print(text, flush=True)

    def _say_cells(self, cells: Sequence[str]) -> None:
        padded = map(str.ljust, (cell.replace("|", "\\|") for cell in cells), self._widths)
        self.say(f"| {' | '.join(padded)} |")

    def add(self, row: R) -> None:
        self.rows.append(row)
        self._say_cells(row.cells())

    @property
    def ok(self) -> bool:
        return not any(row.failed for row in self.rows)

    def to_json(self) -> str:
        """The facts and the rows. JSON has no NaN or Inf, so those become null."""
        text = json.dumps(list(map(dataclasses.asdict, self.rows)))
        rows = json.loads(text, parse_constant=lambda name: None)
        return json.dumps({**self.facts, "ok": self.ok, "rows": rows}, indent=2)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def __repr__(self) -> str:
        return f"<{len(self.rows)} results, {sum(row.failed for row in self.rows)} failed>"
