"""The parts of `bench.exact` with many features: ten tangled classes of rank 10, in float32."""

import multiprocessing
import resource
import sys
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits

import ctrlfast as cf
from bench import report
from ctrlfast._arrays import Array, to_host
from ctrlfast._util.extras import require as require_extra
from ctrlfast.datasets import _fill_rows, _subspace_bases

CLASSES, RANK, CODE_SIZE, NOISE = 10, 10, 128, 0.01
CHUNK_ROWS = 250
# Each size is ten times an earlier one, in n or in D.
STREAMS = [(5_000, 10_000), (50_000, 10_000), (5_000, 100_000), (5_000, 1_000_000)]


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise SystemExit(f"wrong answer: {problem}")


def cross_cosines(Z: Array, y: np.ndarray) -> np.ndarray:
    """The absolute cosines of all pairs of rows from different classes."""
    Z = to_host(Z)
    lengths = np.sqrt(np.einsum("ij,ij->i", Z, Z))
    return np.abs(Z @ Z.T / lengths / lengths[:, None])[y[:, None] != y]


class Subspaces:
    """Draws rows as `make_subspaces` does, a chunk at a time."""

    def __init__(self, n_features: int) -> None:
        self.rng = np.random.default_rng(0)
        bases = _subspace_bases(self.rng, n_features, [RANK] * CLASSES, 0.75 / n_features**0.5)
        self.bases = [basis.astype(np.float32) for basis in bases]

    def draw(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        X = np.empty((n, self.bases[0].shape[1]), np.float32)
        for rows, basis in zip(np.split(X, CLASSES), self.bases, strict=True):
            _fill_rows(self.rng, rows, basis, NOISE)
        return X, np.repeat(np.arange(CLASSES), n // CLASSES)


def hardware(device: str) -> str:
    if device == "cpu":
        return f"One core of {report.processor()}"
    return _cupy().cuda.runtime.getDeviceProperties(0)["name"].decode()


def _cupy() -> Any:
    return require_extra("cupy", "cupy", "--device cuda")


def _place(X: np.ndarray, device: str) -> Array:
    return X if device == "cpu" else _cupy().asarray(X)


def _timed(call: Callable[[], Any], device: str = "cpu") -> tuple[Any, float]:
    wait = (lambda: None) if device == "cpu" else _cupy().cuda.Device().synchronize
    wait()
    start = time.perf_counter()
    result = call()
    wait()
    return result, time.perf_counter() - start


def svd_encoder(X: np.ndarray, n_iter: int | str) -> np.ndarray:
    """The closed form from one `randomized_svd` per class. It is told the ranks and the order."""
    parts = [
        randomized_svd(rows, RANK, n_iter=n_iter, random_state=0) for rows in np.split(X, CLASSES)
    ]
    deviations = np.concatenate([part[1] for part in parts]) / np.sqrt(len(X) / CLASSES)
    vectors = np.concatenate([part[2] for part in parts])
    weights = np.linalg.inv(vectors @ vectors.T) / (np.sqrt(RANK) * deviations[:, None])
    return weights.astype(X.dtype) @ vectors


def wide(device: str) -> str:
    source = Subspaces(50_000)
    (X, y), (X_test, y_test) = source.draw(10_000), source.draw(500)
    placed = _place(X, device)

    def fit() -> Any:
        return cf.CTRLMSP(CODE_SIZE).fit(placed, y)

    tracemalloc.start()
    model = fit()
    extra = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    cosine = cross_cosines(model.transform(X_test), y_test).mean()
    require(cosine <= 0.001 and (model.ranks_ == RANK).all(), "the subspaces were not found")
    require(extra < X.nbytes / 2, "the fit needs more than half of X's memory")
    seconds = float(np.median([_timed(fit, device)[1] for _ in range(3)]))

    rows = [("`CTRLMSP.fit`", f"{seconds:.2f} s", "1.0×", f"{cosine:.5f}")]
    for name, n_iter in (("defaults", "auto"), ("`n_iter=0`", 0)):
        runs = [_timed(partial(svd_encoder, X, n_iter)) for _ in range(1 if n_iter else 3)]
        F, slower = runs[0][0], float(np.median([run[1] for run in runs]))
        cosine = cross_cosines(X_test @ F.T, y_test).mean()
        cells = f"{slower:.2f} s", f"{slower / seconds:.1f}×", f"{cosine:.5f}"
        rows.append((f"`randomized_svd` per class, {name}", *cells))

    for array in (X, y):
        np.random.default_rng(0).shuffle(array)
    placed = _place(X, device)
    model, slower = _timed(fit, device)
    cosine = cross_cosines(model.transform(X_test), y_test).mean()
    require(cosine <= 0.001, "the subspaces were not found in shuffled rows")
    cells = f"{slower:.2f} s", f"{slower / seconds:.1f}×", f"{cosine:.5f}"
    rows.insert(1, ("`CTRLMSP.fit`, rows shuffled", *cells))
    return (
        report.table(("Method", "Time", "Relative time", "Held-out cosine"), rows)
        + f"\n\nThe data's own cosine is {cross_cosines(X_test, y_test).mean():.3f}. X takes "
        f"{X.nbytes / 1e9:.1f} GB, and the fit at most {extra / 1e9:.2f} GB more on the host."
    )


def _stream_once(n: int, n_features: int, device: str) -> tuple[float, ...]:
    source, model = Subspaces(n_features), cf.CTRLMSP(CODE_SIZE)
    cf.set_num_threads(1)
    with threadpool_limits(1):
        summing = 0.0
        for _ in range(n // CHUNK_ROWS):
            X, y = source.draw(CHUNK_ROWS)
            summing += _timed(partial(model.partial_fit, _place(X, device), y), device)[1]
            del X
        solving = _timed(lambda: model.encoder_, device)[1]
    X, y = source.draw(200)
    cosines = [cross_cosines(Z, y).mean() for Z in (model.transform(X), X)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return summing, solving, peak * (1 if sys.platform == "darwin" else 1024), *cosines


def stream(device: str) -> str:
    rows, totals = [], {}
    for n, D in STREAMS:
        # Each size has a process of its own, whose peak memory then belongs to it alone.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            summing, solving, peak, cosine, own = pool.submit(_stream_once, n, D, device).result()
        require(cosine <= 0.01, "the subspaces were not found")
        require(peak < 8e9, "the stream needs more than 8 GB")
        totals[n, D] = summing + solving
        tenths = {"n": (n // 10, D), "D": (n, D // 10)}
        growth = [
            f"{totals[n, D] / totals[size]:.1f}× for 10× {name}"
            for name, size in tenths.items()
            if size in totals
        ]
        times = f"{summing:.2f} s", f"{solving:.2f} s", ", ".join(growth)
        rows.append(
            (f"{n:,}", f"{D:,}", *times, f"{peak / 1e9:.1f} GB", f"{cosine:.5f}", f"{own:.3f}")
        )
    header = ("n", "D", "`partial_fit`", "Solve", "Growth of their sum", "Peak host memory")
    return report.table((*header, "Held-out cosine", "The data's"), rows)
