"""One case's timings, and the ratios that the tables show."""

from collections.abc import Iterable
from typing import NamedTuple

from ctrlfast._diagnostics.bench import Timing


class Pairing(NamedTuple):
    """An input type, and the framework whose baseline it is held against."""

    input: str
    baseline: str
    label: str


def pairings(device: str) -> list[Pairing]:
    plain = "NumPy" if device == "cpu" else "CuPy"
    return [
        Pairing(plain, "PyTorch", f"{plain} arrays over tuned PyTorch"),
        Pairing("PyTorch", "PyTorch", "Tensors over tuned PyTorch"),
        Pairing("JAX", "JAX", "JAX arrays over tuned JAX, under jit"),
    ]


def times(ratio: float | None) -> str:
    """A ratio for a table's cell. Close to 1, a second decimal says who won."""
    return "" if ratio is None else f"{ratio:,.{1 + (0.9 < ratio < 1.1)}f}×"


class Timings:
    def __init__(self, rows: Iterable[Timing]) -> None:
        self.rows = {(row.input, row.implementation): row for row in rows}

    def seconds(self, library: str, code: str = "ctrlfast", eager: bool = False) -> float | None:
        row = self.rows.get((library, code))
        if row is None or row.failed:
            return None
        return row.eager_seconds if eager else row.seconds

    def ratio(self, library: str, baseline: str, code: str = "tuned") -> float | None:
        """The time of the baseline's `code` over ctrlfast's with this library's arrays."""
        ours, theirs = self.seconds(library), self.seconds(baseline, code)
        return theirs / ours if ours and theirs else None

    def is_wrong(self, library: str, code: str) -> bool:
        return (library, code) in self.rows and self.rows[library, code].status == "wrong"

    def over_the_faster(self, library: str) -> float | None:
        ratios = (self.ratio(library, baseline) for baseline in ("PyTorch", "JAX"))
        return min(filter(None, ratios), default=None)

    @property
    def error(self) -> float | None:
        """ctrlfast's largest."""
        errors = (row.error for row in self.rows.values() if row.implementation == "ctrlfast")
        return max((error for error in errors if error is not None), default=None)

    @property
    def faults(self) -> list[str]:
        """What went wrong in ctrlfast, or left it without a tuned baseline."""
        return [
            f"{row.case}, {row.input}, {row.implementation}: {row.status} {row.note}"
            for row in self.rows.values()
            if row.failed or (row.implementation == "tuned" and row.status == "failed")
        ]
