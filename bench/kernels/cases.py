"""The benchmarked shapes, and the ratio over "tuned" that each is meant to reach."""

from typing import NamedTuple

EPS_SQ = 0.5


class Case(NamedTuple):
    kind: str  # "rate": batch, n, d; "reduction": n, d, k; "decoder": batch, D, d, k
    shape: tuple[int, ...]
    cpu_target: float | None
    cuda_target: float

    @property
    def name(self) -> str:
        return f"{self.kind} {', '.join(map(str, self.shape))}"

    def target(self, device: str) -> float | None:
        return self.cpu_target if device == "cpu" else self.cuda_target

    def floor(self, flops: float, bytes_per_second: float) -> float:
        """Seconds for the operations, or for one read and one write, whichever takes longer."""
        if self.kind == "rate":
            batch, n, d = self.shape
            work, elements = batch * _operations(n, d), batch * n * d
        elif self.kind == "reduction":
            n, d, k = self.shape
            folded = (k + 1) * d**3 + 3 * n * d * d
            work, elements = min(_operations(n, d) + k * _operations(n // k, d), folded), n * d
        else:
            n, D, d, k = self.shape
            rates = k * (_operations(2 * n // k, d) + _operations(n // k, d))
            work, elements = 4 * d * d * (D + n) + rates, 0
        return max(work / flops, 8 * elements / bytes_per_second)


def _operations(n: int, d: int) -> int:
    return 3 * min(n, d) ** 2 * max(n, d) + min(n, d) ** 3


CASES = [
    Case("rate", (1, 50, 40), 3, 5),
    Case("rate", (2, 64, 256), 2, 4),
    Case("rate", (4096, 64, 32), 5, 6),
    Case("rate", (16384, 16, 64), 4, 5),
    Case("rate", (1024, 256, 64), 2.5, 3),
    Case("rate", (100, 100, 1024), 1.4, 3),
    Case("rate", (64, 1024, 512), None, 1.5),
    Case("rate", (1, 2048, 1024), 1, 1),
    Case("reduction", (51, 40, 3), 4, 4),
    Case("reduction", (200, 150, 10), 2, 2),
    Case("reduction", (1000, 128, 10), 2, 3),
    Case("reduction", (1000, 128, 100), 2, 2.5),
    Case("reduction", (2000, 500, 100), 1.2, 1.2),
    Case("reduction", (1_000_000, 128, 1000), None, 2.5),
    Case("decoder", (51, 50, 40, 3), 10, 10),
    Case("decoder", (200, 784, 150, 10), 1.5, 2),
]
