"""A whole fit of the paper's Figure 1, on one thread, against a literal PyTorch GDMax.

The literal fit takes minutes. `--decoder-steps` shortens both GDMax fits for a trial.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import ctrlfast as cf
from bench import report
from bench.baselines import usual_rate, usual_reduction
from ctrlfast._games import gdmax

N_COMPONENTS, N_CLASSES = 40, 3

Maps = tuple[np.ndarray, np.ndarray]


def literal_gdmax(X: np.ndarray, y: np.ndarray, settings: cf.CTRLMSP) -> Maps:
    """Section 5.1 as it reads: `logdet` per class, autograd and `torch.optim.Adam`.

    It borrows ctrlfast's start, batches and projection, so that both play the same game. It
    leaves out the closing decoder phase that ctrlfast plays on all rows.
    """
    *start, schedule = gdmax._start(X, N_COMPONENTS, settings)
    F, G = (torch.tensor(np.ascontiguousarray(array), requires_grad=True) for array in start)
    encoder = torch.optim.Adam([F], lr=settings.encoder_lr, maximize=True)
    decoder = torch.optim.Adam([G], lr=settings.decoder_lr, maximize=True)

    def consistency(F: torch.Tensor, rows: torch.Tensor, labels: torch.Tensor) -> Any:
        Z = rows @ F.T
        Z_hat = Z @ G.T @ F.T
        total: Any = 0
        for j in labels.unique():
            pair = Z[labels == j], Z_hat[labels == j]
            apart = usual_rate(pair[0], settings.eps_sq) + usual_rate(pair[1], settings.eps_sq)
            total = total + apart / 2 - usual_rate(torch.cat(pair), settings.eps_sq)
        return total

    for batch in schedule.batches(0, schedule.seed):
        rows, labels = torch.from_numpy(X[batch]), torch.from_numpy(y[batch])
        encoder.zero_grad()
        quality = usual_reduction(rows @ F.T, labels, N_CLASSES, settings.eps_sq)
        (quality - consistency(F, rows, labels)).backward()
        encoder.step()
        weights = F.detach().numpy()
        weights[...] = cf.projections.project_class_norms(weights, X[batch], y[batch])
        for _ in range(settings.decoder_steps):
            decoder.zero_grad()
            consistency(F.detach(), rows, labels).backward()
            decoder.step()
    return F.detach().numpy(), G.detach().numpy()


def estimator(solver: str, decoder_steps: int) -> Any:
    return cf.CTRLMSP(
        N_COMPONENTS, solver=solver, decoder_steps=decoder_steps, backend="native", random_state=0
    )


def fitted_maps(model: Any, X: np.ndarray, y: np.ndarray) -> Maps:
    model.fit(X, y)
    return model.encoder_, model.decoder_


def check_same_game(X: np.ndarray, y: np.ndarray) -> None:
    """On a short float64 run, the literal code and ctrlfast end at one encoder, up to scale."""
    X, y, model = X[::10], y[::10], estimator("gdmax", 10)
    encoders = fitted_maps(model, X, y)[0], literal_gdmax(X, y, model)[0]
    ours, literal = (F / np.linalg.norm(F) for F in encoders)
    np.testing.assert_allclose(ours, literal, rtol=0, atol=1e-8, equal_nan=False)


def timed(fit: Callable[[], Maps], repeats: int) -> tuple[float, Maps]:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        maps = fit()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), maps


def quality(X: np.ndarray, y: np.ndarray, F: np.ndarray, G: np.ndarray) -> list[str]:
    Z = X.astype(np.float64) @ F.T
    Z /= np.sqrt(max(np.mean(np.sum(Z[y == j] ** 2, axis=1)) for j in range(N_CLASSES)))
    return [
        f"{cf.rate_reduction(Z, y, eps_sq=1.0):.4f}",
        f"{abs(cf.rate_distance(Z, Z @ (F @ G).T, y, eps_sq=1.0)):.1e}",
        f"{cf.metrics.cross_class_cosine(Z, y):.2g}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decoder-steps", type=int, default=1000)
    parser.add_argument("--publish", action="store_true", help="write into docs/results.md")
    args = parser.parse_args()
    if args.publish and args.decoder_steps != 1000:
        parser.error("only the paper's schedule is published")

    torch.set_num_threads(1)
    cf.set_num_threads(1)
    threadpool_limits(1)
    X, y = cf.datasets.make_subspaces(500, 50, [3, 4, 5], random_state=0)
    check_same_game(X, y)
    X = X.astype(np.float32)
    played, exact = (estimator(solver, args.decoder_steps) for solver in ("gdmax", "exact"))
    results = {
        "literal PyTorch GDMax": timed(lambda: literal_gdmax(X, y, played), 1),
        '`solver="gdmax"`': timed(lambda: fitted_maps(played, X, y), 3),
        '`solver="exact"`': timed(lambda: fitted_maps(exact, X, y), 21),
    }
    baseline = results["literal PyTorch GDMax"][0]
    rows = [
        [name, f"{seconds:.3g}", f"{baseline / seconds:,.0f}×", *quality(X, y, *maps)]
        for name, (seconds, maps) in results.items()
    ]
    header = ["Fit", "Seconds", "Speed-up", "Feasible Q", "Size of C", "Cross-class cosine"]
    text = f"{report.table(header, rows)}\n\nFloat32, one thread of {report.processor()}."
    print(text)
    if args.publish:
        report.publish("whole-fit", text)


if __name__ == "__main__":
    main()
