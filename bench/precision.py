"""What `precision="auto"` costs on a CPU, and whether it holds its contract where float32 ends.

Random rows hide the cost, since they are never redone. So this trains features first.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
import threadpoolctl
import torch

import ctrlfast as cf
from bench import baselines, hard_terms, report, timing
from ctrlfast._diagnostics.reports import microseconds
from ctrlfast.torch import MCR2Loss

PARTS = ("trained", "redone", "hard")
TIMED_STEPS = (30, 300, 900)


def trained_features(mnist: Path, eps_sq: float) -> list[tuple[np.ndarray, np.ndarray]]:
    """Batches of 1,000 unit rows of 128 that a two-layer network gives at `TIMED_STEPS`."""
    X, y = map(torch.from_numpy, cf.datasets.load_mnist(mnist))
    torch.manual_seed(0)
    layers = torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 128)
    network, loss = torch.nn.Sequential(*layers), MCR2Loss(eps_sq=eps_sq)
    optimiser, batches = torch.optim.Adam(network.parameters(), 1e-3), []
    for step in range(max(TIMED_STEPS) + 1):
        rows = torch.randint(len(X), (1000,))
        Z = torch.nn.functional.normalize(network(X[rows]))
        if step in TIMED_STEPS:
            batches.append((Z.detach().numpy(), y[rows].numpy()))
        optimiser.zero_grad()
        loss(Z, y[rows]).backward()
        optimiser.step()
    return batches


def _reduction(Z: np.ndarray, y: np.ndarray, eps_sq: float, **options: str) -> functools.partial:
    return functools.partial(cf.rate_reduction, Z, y, eps_sq=eps_sq, return_grad=True, **options)


def _error(gradient: np.ndarray, Z: np.ndarray, y: np.ndarray, eps_sq: float) -> str:
    exact = _reduction(Z.astype(np.float64), y, eps_sq, backend="reference")()[1]
    return f"{np.linalg.norm(gradient - exact) / np.linalg.norm(exact):.0e}"


def _terms_redone(Z: np.ndarray, y: np.ndarray, eps_sq: float) -> int:
    """A term was redone if its gradient differs in any bit from that of "float32"."""
    rate = functools.partial(cf.coding_rate, eps_sq=eps_sq, return_grad=True)
    terms = [Z, *(Z[y == j] for j in np.unique(y))]
    return sum(not np.array_equal(rate(z)[1], rate(z, precision="float32")[1]) for z in terms)


def trained(mnist: Path) -> str:
    rows = []
    for eps_sq in (0.5, 0.1, 0.01):
        for step, (Z, y) in zip(TIMED_STEPS, trained_features(mnist, eps_sq), strict=True):
            calls = [_reduction(Z, y, eps_sq, precision=name) for name in ("float32", "auto")]
            narrow, auto = timing.in_turns(calls, budget=0.02, turns=15)
            times = [
                microseconds(narrow),
                microseconds(auto),
                f"{auto / narrow:.2f}×",
            ]
            error = _error(calls[1]()[1], Z, y, eps_sq)
            rows.append([eps_sq, step, f"{_terms_redone(Z, y, eps_sq)} of 11", *times, error])
    header = ["ε²", "Step", "Terms redone", '"float32", µs', '"auto", µs', "Ratio"]
    return report.table([*header, "Gradient error"], rows)


def _redone_row(n: int, rank: int, eps_sq: float) -> list[object]:
    rng, size = np.random.default_rng(0), n // 10
    # One subspace holds every class, so the pooled term collapses too.
    Z = rng.standard_normal((10, size, rank)) @ rng.standard_normal((10, rank, rank + 2))
    Z = Z.reshape(n, -1) @ rng.standard_normal((rank + 2, 128))
    Z = (Z / np.linalg.norm(Z, axis=1, keepdims=True)).astype(np.float32)
    y, order = np.arange(n) // size, rng.permutation(n)
    ours = _reduction(torch.from_numpy(Z[order]), torch.from_numpy(y[order]), eps_sq)

    def tuned(dtype: torch.dtype) -> functools.partial:
        rows = torch.from_numpy(Z)[None].to(dtype)
        calls = [
            functools.partial(baselines.tuned_reduction(rows, [size] * 10, eps_sq, method), rows)
            for method in baselines.METHODS
        ]
        return calls[np.argmin(timing.in_turns(calls, budget=0, turns=2))]

    calls = [ours, tuned(torch.float32), tuned(torch.float64)]
    seconds, narrow, wide = timing.in_turns(calls, budget=0.03, turns=9)
    return [
        f"{n:,}×128, rank {rank}, ε² = {eps_sq}",
        f"{_terms_redone(Z, y, eps_sq)} of 11",
        microseconds(seconds),
        _error(ours()[1].numpy(), Z[order], y[order], eps_sq),
        f"{narrow / seconds:.1f}×",
        _error(calls[1]()[1][0].numpy(), Z, y, eps_sq),
        f"{wide / seconds:.1f}×",
    ]


def redone() -> str:
    cases = [(1000, 1, 0.001), (10_000, 1, 0.001), (10_000, 12, 0.0001), (10_000, 64, 0.00001)]
    header = ["10 collapsed classes", "Terms redone", "µs", "Gradient error"]
    header += ["Over tuned float32", "Its error", "Over tuned float64"]
    return report.table(header, [_redone_row(*case) for case in cases])


def hard(matrices: int) -> str:
    trials = [trial for seed in range(matrices) for trial in hard_terms.trials(seed)]
    groups = {kind: [t for t in trials if t.kind == kind] for kind in hard_terms.KINDS}
    rows = []
    for kind, group in {**groups, "all": trials}.items():
        value, gradient = np.max([(t.value_error, t.gradient_error) for t in group], axis=0)
        if not (value <= hard_terms.VALUE_TOLERANCE and gradient <= hard_terms.GRADIENT_TOLERANCE):
            raise AssertionError(f"{kind} breaks the contract: errors {value:.1e}, {gradient:.1e}")
        at_the_edge = sum(t.at_the_edge for t in group)
        rows.append(
            [kind, f"{len(group):,}", f"{at_the_edge:,}", f"{value:.1e}", f"{gradient:.1e}"]
        )
    header = ["Rows", "Terms", "At the edge", "Worst value error", "Worst gradient error"]
    return report.table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, metavar="FOLDER", help="MNIST's IDX files")
    parser.add_argument("--part", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--matrices", type=int, default=9000, help="each gives 7 hard terms")
    parser.add_argument("--publish", action="store_true", help="write into docs/results.md")
    arguments = parser.parse_args()
    if "trained" in arguments.part and not arguments.mnist:
        parser.error("the part `trained` needs --mnist")
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)

    tables = {
        "trained": lambda: trained(arguments.mnist),
        "redone": redone,
        "hard": lambda: hard(arguments.matrices),
    }
    for part in arguments.part:
        text = f"One core of {report.processor()}.\n\n{tables[part]()}"
        print(text, end="\n\n", flush=True)
        if arguments.publish:
            report.publish(f"precision-{part}", text)


if __name__ == "__main__":
    main()
