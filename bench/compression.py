"""The compression models beside PCA at equal code length: `python -m bench.compression`.

Every figure is an error, not a time. A missed requirement ends the run with status 1.
"""

import argparse
import math
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from bench import report
from ctrlfast import compression
from ctrlfast.compression import GroupCoder, SpectralAutoencoder, TensorPowerPCA

SEEDS = (0, 1, 2)
N_TRAIN, N_TEST = 1000, 500

missed: list[str] = []


class SpherePCA(PCA):
    """Centred PCA that, like the models beside it, knows that rows have norm 1."""

    def inverse_transform(self, X: np.ndarray) -> np.ndarray:
        return normalize(super().inverse_transform(X))


def union(
    seed: int,
    n: int = N_TRAIN + N_TEST,
    n_features: int = 32,
    count: int = 5,
    dim: int = 3,
    noise: float = 0.05,
) -> np.ndarray:
    """Unit rows near `count` random subspaces."""
    rng = np.random.default_rng(seed)
    bases = np.linalg.qr(rng.standard_normal((count, n_features, dim)))[0]
    points, labels = normalize(rng.standard_normal((n, dim))), rng.integers(count, size=n)
    X = noise / math.sqrt(n_features) * rng.standard_normal((n, n_features))
    for label, basis in enumerate(bases):
        X[labels == label] += points[labels == label] @ basis.T
    return normalize(X)


def curve(seed: int) -> np.ndarray:
    angles = np.random.default_rng(seed).uniform(0, 2 * np.pi, (N_TRAIN + N_TEST, 1))
    angles = angles * np.arange(1, 9)
    return normalize(np.hstack([np.cos(angles), np.sin(angles)]))


def digits(seed: int) -> np.ndarray:
    return normalize(np.random.default_rng(seed).permutation(load_digits().data))[:1500]


def sphere(seed: int) -> np.ndarray:
    return normalize(np.random.default_rng(seed).standard_normal((N_TRAIN + N_TEST, 16)))


def dictionary_rows(
    seed: int, n: int, n_features: int = 100, n_atoms: int = 10, sparsity: int = 3
) -> tuple[np.ndarray, np.ndarray]:
    """Rows with noise of deviation 0.1, and without, from ±1 atoms and ±1 coefficients."""
    rng = np.random.default_rng(seed)
    atoms = rng.choice([-1.0, 1.0], (n_atoms, n_features))
    used = rng.permuted(np.tile(np.arange(n_atoms) < sparsity, (n, 1)), axis=1)
    clean = (used * rng.choice([-1.0, 1.0], used.shape)) @ atoms
    return clean + 0.1 * rng.standard_normal(clean.shape), clean


def held_out_error(model: Any, X: np.ndarray) -> float:
    if "random_state" in model.get_params():
        model.set_params(random_state=0)
    return compression.reconstruction_loss(model.fit(X[:-N_TEST]), X[-N_TEST:])


def relative_error(X: np.ndarray, estimate: np.ndarray) -> float:
    return float(abs(X - estimate).sum() / abs(X).sum())


def through(model: Any, X: np.ndarray) -> np.ndarray:
    return model.inverse_transform(model.transform(X))


def spread(values: Iterable[float]) -> str:
    values = list(values)
    low, high = (f"{value:#.2g}" for value in (min(values), max(values)))
    return low if low == high else f"{low} to {high}"


def require(holds: bool, what: str) -> None:
    if not holds:
        missed.append(what)


def exact_codes() -> str:
    X = union(0, noise=0)
    rows = []
    for length in (15, 29, 30):
        errors = [held_out_error(model(length), X) for model in (SpherePCA, TensorPowerPCA)]
        rows.append([length, *(f"{error:.1e}" for error in errors)])
    rank = np.count_nonzero(TensorPowerPCA(40).fit(X[:N_TRAIN]).eigenvalues_)
    require(rank == 30 and errors[1] < 1e-24, "TensorPowerPCA is exact at rank 30")
    table = report.table(["Code length", "PCA", "`TensorPowerPCA`"], rows)
    return f"{table}\n\nThe kernel has rank {rank}."


def spectral_codes() -> str:
    models: dict[str, Callable[[int], Any]] = {
        "PCA": SpherePCA,
        "`TensorPowerPCA`": TensorPowerPCA,
        "spectral loss, no lift": partial(SpectralAutoencoder, loss="spectral", affine=False),
        "softmax, no lift": partial(SpectralAutoencoder, affine=False),
        "defaults": SpectralAutoencoder,
    }
    rows = []
    for data, length, limit in ((union, 8, 0.01), (curve, 4, 0.02), (digits, 8, 0.085)):
        errors = [[held_out_error(m(length), data(s)) for s in SEEDS] for m in models.values()]
        require(all(e < limit for e in errors[-1]), f"{data.__name__}: defaults below {limit}")
        rows.append([data.__name__.capitalize(), length, *map(spread, errors)])
    return report.table(["Data", "Code length", *models], rows)


def spectral_extremes() -> str:
    wide = union(0, 4000 + N_TEST, 1000, count=10, dim=4)
    cases = [
        ("Ten 4-dimensional subspaces of R¹⁰⁰⁰", wide, 12,
         {"affine": False, "pre_components": 40, "max_iter": 800}),
        ("One 8-dimensional subspace of R³²", union(0, count=1, dim=8), 8, {}),
        ("One 8-dimensional subspace of R³²", union(0, count=1, dim=8), 8, {"affine": False}),
        ("Uniform on the sphere in R¹⁶", sphere(0), 8, {"affine": False}),
    ]  # fmt: skip
    rows = []
    for name, X, length, settings in cases:
        models = SpherePCA(length), SpectralAutoencoder(length, **settings)
        shown = ", ".join(f"`{key}={value}`" for key, value in settings.items()) or "defaults"
        rows.append([name, length, shown, *(spread([held_out_error(m, X)]) for m in models)])
    return report.table(["Data", "Code length", "Settings", "PCA", "`SpectralAutoencoder`"], rows)


def frank_wolfe() -> str:
    X = union(0)
    model = SpectralAutoencoder(8, solver="frank-wolfe", affine=False)
    error = held_out_error(model, X)
    first, best = model.history_[0], model.history_.min()
    require(best < first, "Frank-Wolfe lowers its objective")
    rows = []
    for name, objective, length, own in (
        ("Start", first, 8, held_out_error(TensorPowerPCA(8), X)),
        ("Best of 60 steps", best, model.code_length_, error),
    ):
        rivals = SpherePCA(min(length, X.shape[1])), TensorPowerPCA(length)
        errors = [own, *(held_out_error(rival, X) for rival in rivals)]
        rows.append([name, f"{objective:.3f}", length, *(spread([e]) for e in errors)])
    header = ["Iterate", "Training objective", "Code length", "Error", "PCA", "`TensorPowerPCA`"]
    return report.table(header, rows)


def group_codes() -> str:
    rows = []
    for rate in (0.2, 0.3, 0.5):
        errors = []
        for seed in SEEDS:
            X, new = np.split(dictionary_rows(seed, 600)[0], [400])
            coder = GroupCoder(sampling_rate=rate, n_atoms=10, sparsity=3, random_state=seed)
            pca = PCA(coder.fit(X).code_length_, random_state=0).fit(X)
            group = [coder.decode(coder.encode(X)), through(pca, X)]
            single = [through(coder, new), through(pca, new)]
            errors.append([relative_error(X, e) for e in group])
            errors[-1] += [relative_error(new, e) for e in single]
        rows.append([rate, coder.code_length_, *map(spread, np.transpose(errors))])
    require(np.max(errors) < 0.06, "GroupCoder decodes from half of the entries")
    short = [
        relative_error(new, through(PCA(10, random_state=0).fit(X), new))
        for X, new in (np.split(dictionary_rows(seed, 600)[0], [400]) for seed in SEEDS)
    ]
    header = ["`sampling_rate`", "Code length", "Group", "PCA", "Single rows", "PCA, new rows"]
    return f"{report.table(header, rows)}\n\nWith 10 numbers, PCA gets {spread(short)} on new rows."


def overcomplete() -> str:
    X = dictionary_rows(0, 400, n_atoms=200)[0]
    coder = GroupCoder(width=100, n_atoms=200, sparsity=3, random_state=0)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        decoded = coder.decode(coder.encode(X))
    zero_filled = X * (np.random.default_rng(0).random(X.shape) < 0.3)
    estimates = decoded, zero_filled, through(PCA(30, random_state=0).fit(X), X)
    row = [30, *(spread([relative_error(X, estimate)]) for estimate in estimates)]
    return report.table(["Code length", "Group", "Zeros for the dropped entries", "PCA"], [row])


def denoising() -> str:
    errors = []
    for seed in SEEDS:
        X, clean = dictionary_rows(seed, 400)
        rng = np.random.default_rng([seed, 1])
        X += rng.choice([-10, 0, 10], X.shape, p=[0.025, 0.95, 0.025])
        estimates = [
            X,
            through(PCA(10, random_state=0).fit(X), X),
            GroupCoder(n_atoms=10, sparsity=3).denoise(X),
            GroupCoder(random_state=0).denoise(X),
        ]
        errors.append([relative_error(clean, estimate) for estimate in estimates])
    require(np.max(np.array(errors)[:, 2:]) < 0.1, "denoise removes outliers")
    header = ["Untouched", "PCA, rank 10", "`denoise`, radius 3√10", '`denoise`, `radius="auto"`']
    return report.table(header, [list(map(spread, np.transpose(errors)))])


def conic_agreement() -> str:
    X = dictionary_rows(0, 30, 20, n_atoms=4, sparsity=2)[0]
    coders = GroupCoder(2.0, width=20, smoothing=0.003), GroupCoder(2.0, solver="cvxpy")
    residuals = [abs(X - coder.denoise(X)).mean() for coder in coders]
    require(abs(residuals[0] / residuals[1] - 1) < 0.01, "the factored solver matches the SDP")
    return report.table(["Factored", "Semidefinite program"], [[f"{r:.4f}" for r in residuals]])


def widths() -> str:
    rows = []
    for m, expected in ((4000, 0.426), (12_000, 0.250), (40_000, 0.139)):
        mean, error = compression.sampling_rademacher_width((400, 100), m, random_state=0)
        require(abs(mean - expected) <= 0.005, f"the width at m = {m} is {expected}")
        rows.append([f"{m:,}", f"{mean:.3f} ± {error:.4f}", f"{0.9 * 30 / math.sqrt(m):.3f}"])
    return report.table(["m", "Width", "0.9(√N + √D)/√m"], rows)


def draw_curves() -> None:
    train, test = np.split(union(0), [N_TRAIN])
    models = {
        "PCA": SpherePCA,
        "TensorPowerPCA": TensorPowerPCA,
        "SpectralAutoencoder": partial(SpectralAutoencoder, random_state=0),
    }
    lengths = (2, 4, 6, 8, 12, 15, 20, 30)
    curves = {
        name: compression.rate_distortion_curve([model(k).fit(train) for k in lengths], test)
        for name, model in models.items()
    }
    (report.DOCS / "images").mkdir(exist_ok=True)
    figure = compression.plot_rate_distortion(curves)
    figure.savefig(report.DOCS / "images" / "rate-distortion.png", dpi=110)


EXPERIMENTS = {
    "exact-codes": exact_codes,
    "spectral-codes": spectral_codes,
    "spectral-extremes": spectral_extremes,
    "frank-wolfe": frank_wolfe,
    "group-codes": group_codes,
    "overcomplete": overcomplete,
    "denoising": denoising,
    "conic-agreement": conic_agreement,
    "widths": widths,
}
PUBLISHED = ("spectral-codes", "spectral-extremes", "denoising")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, help="run these experiments")
    parser.add_argument("--publish", action="store_true", help="write into docs/compression.md")
    args = parser.parse_args()
    for name in args.only or EXPERIMENTS:
        text = EXPERIMENTS[name]()
        print(f"{name}\n\n{text}\n", flush=True)
        if args.publish and name in PUBLISHED:
            report.publish(name, text, "compression.md")
    if args.publish and not args.only:
        draw_curves()
    if missed:
        sys.exit("missed: " + "; ".join(missed))


if __name__ == "__main__":
    main()
