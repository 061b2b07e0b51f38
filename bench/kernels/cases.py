"""For the standard shapes: the ratio over tuned that each is meant to reach, and its floor."""

from ctrlfast._diagnostics.cases import Case

# On one AVX-512 core with NumPy arrays, tensors and JAX arrays, and on an H100.
_TARGETS = {
    "rate 1, 50, 40": (3, 4, 2, 5),
    "rate 2, 64, 256": (2, 3, 2, 4),
    "rate 4096, 64, 32": (5, 6, 4, 6),
    "rate 16384, 16, 64": (4, 1, 1, 5),
    "rate 1024, 256, 64": (2.5, 3.5, 2.5, 3),
    "rate 100, 100, 1024": (1.4, 1, 1, 3),
    "rate 64, 1024, 512": (1, 1, 1, 1.5),
    "rate 1, 2048, 1024": (1, 1, 1, 1),
    "reduction 51, 40, 3": (4, 1, 1, 4),
    "reduction 200, 150, 10": (2, 1, 1, 2),
    "reduction 1000, 128, 10": (2, 1, 1, 3),
    "reduction 1000, 128, 100": (2, 1, 1, 2.5),
    "reduction 2000, 500, 100": (1.2, 1, 1, 1.2),
    "reduction 1000000, 128, 1000": (1, 1, 1, 2.5),
    "decoder 51, 50, 40, 3": (10, 1, 1, 10),
    "decoder 200, 784, 150, 10": (1.5, 1, 1, 2),
}


def target(case: Case, library: str, device: str) -> float:
    column = ("NumPy", "PyTorch", "JAX").index(library) if device == "cpu" else -1
    return _TARGETS[case.name][column]


def _operations(n: int, d: int) -> int:
    return 3 * min(n, d) ** 2 * max(n, d) + min(n, d) ** 3


def floor(case: Case, flops: float, bytes_per_second: float) -> float:
    """Seconds for the operations, or for one read and one write, whichever takes longer."""
    n, d, k = case.n, case.d, len(case.sizes)
    if case.kind == "decoder":
        rates = k * (_operations(2 * n // k, d) + _operations(n // k, d))
        return (4 * d * d * (case.features + n) + rates) / flops
    work = _operations(n, d)
    if k:
        work = min(work + k * _operations(n // k, d), (k + 1) * d**3 + 3 * n * d * d)
    return case.batch * max(work / flops, 8 * n * d / bytes_per_second)
