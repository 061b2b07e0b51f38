"""The PyTorch losses, forward and backward: against the usual loss, soft classes, and overhead."""

import argparse
import multiprocessing
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import ctrlfast as cf
from bench import report
from bench.baselines import usual_rate, usual_reduction
from bench.timing import in_turns, replay_seconds
from ctrlfast.torch import MCR2Loss

EPS_SQ, WIDTH = 0.5, 128
Loss = Callable[..., Tensor]


def unit_rows(n: int, d: int, device: str) -> Tensor:
    torch.manual_seed(0)
    return torch.nn.functional.normalize(torch.randn(n, d), dim=1).to(device).requires_grad_()


def step(loss: Loss, *inputs: Tensor) -> Callable[[], tuple[Tensor, ...]]:
    def forward_and_backward() -> tuple[Tensor, ...]:
        value = loss(*inputs)
        return value.detach(), *torch.autograd.grad(value, inputs)

    return forward_and_backward


def worst_error(loss: Loss, exact: tuple[Tensor, ...], *inputs: Tensor) -> float:
    """The largest relative error of the value and the gradients. It must be small."""
    pairs = zip(step(loss, *inputs)(), exact, strict=True)
    errors = [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs]
    if not all(error < 1e-3 for error in errors):
        raise AssertionError(f"a loss is wrong, with relative errors {errors}")
    return max(errors)


def in_float64(loss: Loss, *inputs: Tensor) -> tuple[Tensor, ...]:
    return step(loss, *(x.detach().double().requires_grad_() for x in inputs))()


def against_usual(k: int, device: str) -> list[object]:
    Z, y = unit_rows(1000, WIDTH, device), (torch.randperm(1000) % k).to(device)
    module = MCR2Loss(eps_sq=EPS_SQ, n_classes=k, backend="native")

    def ours(Z: Tensor) -> Tensor:
        return module(Z, y)

    def usual(Z: Tensor) -> Tensor:
        return -usual_reduction(Z, y, k, EPS_SQ)

    error = worst_error(ours, in_float64(usual, Z), Z)
    slow, fast = in_turns([step(usual, Z), step(ours, Z)], device, turns=10)
    row = [k, f"{slow * 1e3:.2f}", f"{fast * 1e3:.3f}", f"{slow / fast:.1f}×"]
    if device == "cuda":
        row.append(f"{replay_seconds(step(ours, Z)) * 1e3:.3f}")
    return [*row, f"{error:.0e}"]


def _batched_loss(Z: Tensor, membership: Tensor, grams: Tensor) -> Tensor:
    (n, d), masses = Z.shape, membership.sum(0)
    identity = torch.eye(d, dtype=Z.dtype, device=Z.device)
    logdets = torch.logdet(identity + (d / (EPS_SQ * masses))[:, None, None] * grams)
    return (masses * logdets).sum() / (2 * n) - usual_rate(Z, EPS_SQ)


def weighted_rows(Z: Tensor, membership: Tensor) -> Tensor:
    """All classes at once, from a k×n×d array of weighted rows."""
    return _batched_loss(Z, membership, (membership.T[:, :, None] * Z).mT @ Z)


def outer_products(Z: Tensor, membership: Tensor) -> Tensor:
    """All classes at once, from an n×d×d array of each row's outer product."""
    outer = (Z[:, :, None] * Z[:, None, :]).flatten(1)
    return _batched_loss(Z, membership, (membership.T @ outer).unflatten(1, (WIDTH, WIDTH)))


def native(Z: Tensor, membership: Tensor) -> Tensor:
    return MCR2Loss(eps_sq=EPS_SQ, backend="native")(Z, membership=membership)


def soft_inputs(n: int, k: int, device: str) -> tuple[Tensor, Tensor]:
    Z = unit_rows(n, WIDTH, device)
    return Z, torch.randn(n, k).softmax(1).to(device).requires_grad_()


def _resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])


def peak_bytes(loss: Loss, k: int, device: str) -> int:
    """What one step adds to the memory in use. Run it in a fresh process, which has no caches."""
    torch.set_num_threads(1)
    cf.set_num_threads(1)
    step(loss, *soft_inputs(8, 2, device))()
    call = step(loss, *soft_inputs(1024, k, device))
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    before = _resident_bytes("VmRSS")
    call()
    return _resident_bytes("VmHWM") - before


def soft_classes(k: int, device: str) -> list[list[object]]:
    inputs = soft_inputs(1024, k, device)
    exact = in_float64(outer_products, *inputs)
    losses = {"MCR2Loss": native, "k×n×d": weighted_rows, "n×d×d": outer_products}
    errors = [worst_error(loss, exact, *inputs) for loss in losses.values()]
    times = in_turns([step(loss, *inputs) for loss in losses.values()], device, turns=3)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = [pool.apply(peak_bytes, (loss, k, device)) for loss in losses.values()]
    return [
        [k, name, f"{t * 1e3:,.1f}", f"{t / times[0]:.1f}×", f"{peak / 2**20:,.1f}", f"{error:.0e}"]
        for name, t, peak, error in zip(losses, times, peaks, errors, strict=True)
    ]


class Empty(torch.autograd.Function):
    """Autograd's own cost: it allocates a value and a gradient, and computes neither."""

    @staticmethod
    def forward(ctx: Any, Z: Tensor) -> Tensor:
        ctx.shape = Z.shape
        return Z.new_empty(())

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return cotangent.new_empty(ctx.shape)


def overheads(device: str) -> list[list[object]]:
    """Host time per step on a 4×2 input, for which the kernels have next to nothing to do."""
    Z, y = unit_rows(4, 2, device), (torch.arange(4) % 2).to(device)
    module = MCR2Loss(eps_sq=EPS_SQ, n_classes=2)
    losses: dict[str, Loss] = {
        "`Z.square().sum()`": lambda Z: Z.square().sum(),
        "empty `autograd.Function`": Empty.apply,
        "`coding_rate`": lambda Z: cf.coding_rate(Z, eps_sq=EPS_SQ),
        "`rate_reduction`": lambda Z: cf.rate_reduction(Z, y, n_classes=2, eps_sq=EPS_SQ),
        "`MCR2Loss`": lambda Z: module(Z, y),
    }
    calls = [lambda loss=loss: loss(Z).backward() for loss in losses.values()]
    times = [1e6 * seconds for seconds in in_turns(calls, budget=0.02, turns=100)]
    return [
        [name, f"{t:.0f}", f"{t / times[0]:.2f}×"] for name, t in zip(losses, times, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--publish", action="store_true", help="write into docs/results.md")
    arguments = parser.parse_args()
    device, on_gpu = arguments.device, arguments.device == "cuda"
    torch.set_num_threads(1)
    cf.set_num_threads(1)

    hardware = torch.cuda.get_device_name() if on_gpu else f"One core of {report.processor()}"
    header = ["k", "usual, ms", "MCR2Loss, ms", "Ratio", *["As a graph, ms"] * on_gpu]
    text = "\n\n".join(
        [
            f"{hardware}, PyTorch {torch.__version__}.",
            "Tensors with labels, n = 1000, d = 128:",
            report.table([*header, "Error"], [against_usual(k, device) for k in (10, 100)]),
            "Soft membership, n = 1024, d = 128:",
            report.table(
                ["k", "Loss", "ms", "Over MCR2Loss", "Peak MiB", "Error"],
                [row for k in (10, 1024) for row in soft_classes(k, device)],
            ),
        ]
    )
    print(text, "Forward and backward on a 4×2 tensor:", sep="\n\n", end="\n\n")
    print(report.table(["Call", "µs", "Over the first"], overheads(device)))
    if arguments.publish:
        report.publish(f"losses-{device}", text)


if __name__ == "__main__":
    main()
