"""Losses over real gloo processes on loopback, against one process that holds every row.

One launch of three ranks runs every case and saves what each rank saw. Run as a script, this file
is one rank.
"""

import copy
import datetime
import functools
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

from ctrlfast.torch import CTRLLoss, MCR2Loss, TotalCodingRateLoss, _distributed  # noqa: E402
from loss_oracle import assert_near, labels, randn, unit_rows  # noqa: E402

RANKS = 3


class Case(NamedTuple):
    loss: str
    split: tuple[int, ...]  # rows on each rank
    width: int
    shares_rows: bool
    compiled: bool = False
    dtype: Any = torch.float64
    padded: bool = False  # with masks, NaN under them, and normalize=True


CASES = {
    "simdino-1": Case("rate", (512,), 256, False, dtype=torch.float32),
    "simdino-2": Case("rate", (100, 412), 256, False, dtype=torch.float32),
    "simdino-3": Case("rate", (7, 305, 200), 256, False, dtype=torch.float32),
    "simdino-compiled": Case("rate", (100, 412), 256, False, True, torch.float32),
    "views-rows": Case("views", (2, 0, 5), 8, True),
    "views-grams": Case("views", (0, 30, 5), 8, False),
    "mcr2-rows": Case("mcr2", (3, 0, 17), 8, True),
    "mcr2-grams": Case("mcr2", (5, 45, 0), 8, False),
    "mcr2-compiled": Case("mcr2", (3, 17), 8, True, True),
    "soft-rows": Case("soft", (3, 0, 7), 8, True),
    "soft-grams": Case("soft", (0, 30, 11), 8, False),
    "ctrl-rows": Case("ctrl", (3, 0, 17), 8, True),
    "ctrl-grams": Case("ctrl", (5, 45, 0), 8, False),
    "bfloat16-rows": Case("mcr2", (3, 17), 8, True, dtype=torch.bfloat16),
    "padded-views-rows": Case("views", (2, 0, 5), 8, True, padded=True),
    "padded-views-grams": Case("views", (1, 30, 5), 8, False, padded=True),
    "padded-soft-rows": Case("soft", (3, 0, 7), 8, True, padded=True),
    "padded-soft-grams": Case("soft", (0, 30, 11), 8, False, padded=True),
    "padded-ctrl-rows": Case("ctrl", (3, 0, 17), 8, True, padded=True),
    "padded-ctrl-grams": Case("ctrl", (5, 45), 8, False, True, padded=True),
}


class Model(torch.nn.Module):
    """A linear map that starts as the identity, and a loss of its output."""

    def __init__(self, case, group):
        super().__init__()
        self.case = case
        dtype = torch.promote_types(case.dtype, torch.float32)
        self.weight = torch.nn.Parameter(torch.eye(case.width, dtype=dtype))
        options = {"eps_sq": 0.5, "group": group, "backend": "native", "normalize": case.padded}
        if case.loss == "views":
            options["eps_sq"] = torch.nn.Parameter(torch.tensor(0.5, dtype=dtype))
            self.loss = TotalCodingRateLoss(balance=True, **options)
        elif case.loss == "rate":
            self.loss = TotalCodingRateLoss(**options)
        elif case.loss == "ctrl":
            self.loss = CTRLLoss(n_classes=5, reduction_weight=2, distance_weight=0.5, **options)
        else:
            k = 4 if case.compiled else None
            self.loss = MCR2Loss(n_classes=k, expansion_scale=2, compression_weight=0.7, **options)

    def forward(self, X, y):
        Z = (X.to(self.weight.dtype) @ self.weight).to(self.case.dtype)
        W, masks = Z.flip(-1).tanh(), {}
        # The last class has no mass, and the rows do not sum to 1.
        membership = Z[:, :4].sigmoid() * torch.tensor([1, 1, 1e-3, 0])
        if self.case.loss == "views":
            Z = torch.stack([Z, Z.tanh()])
        if self.case.padded:
            first, second = X[:, 0] > -0.2, X[:, 1] > 0
            masks = {"mask": torch.stack([first, second]) if Z.ndim == 3 else first}
            masks |= {"mask_hat": second.long()} if self.case.loss == "ctrl" else {}
            Z, y = (3 * Z).where(masks["mask"][..., None], torch.nan), y.where(first | second, -100)
        if self.case.loss == "soft":
            return self.loss(Z, membership=membership, **masks, return_parts=True)
        inputs = {"mcr2": (Z, y), "ctrl": (Z, W, y)}.get(self.case.loss, (Z,))
        return self.loss(*inputs, **masks, return_parts=True)


def data(case):
    """Labels ascend, so that the first and the last rank each lack a class."""
    n = sum(case.split)
    return unit_rows(n, case.width), labels(n, 4).sort().values


def step(model, X, y):
    loss, parts = model(X, y)
    loss.backward()
    gradients = {f"gradient {i}": p.grad for i, p in enumerate(model.parameters())}
    return {"loss": loss.detach(), **parts, **gradients}


def run_case(case, rank, group):
    model = Model(case, group)
    model.loss = copy.deepcopy(model.loss)
    if case.compiled:
        model.loss.compile(fullgraph=True, backend="aot_eager")
    model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    with mock.patch.object(_distributed, "_add_up", wraps=_distributed._add_up) as spy:
        results = step(model, *(x.split(case.split)[rank] for x in data(case)))
    return results, not spy.called


def run_mishaps(rank):
    loss, seen = TotalCodingRateLoss(eps_sq=0.5, group=dist.group.WORLD), {}
    for name, Z in {"widths": randn(4, 3 + rank), "no rows": randn(0, 3)}.items():
        with pytest.raises(ValueError, match="rank") as error:
            loss(Z)
        seen[name] = str(error.value)
    with pytest.raises(ValueError, match="whether there is a mask"):
        loss(randn(4, 3), mask=torch.ones(4, dtype=bool) if rank else None)
    for name, d in {"nan-rows": 20, "nan-grams": 3}.items():
        Z = randn(2, 4, d, seed=rank)
        if rank == 1:
            Z[1, 0, 0] = torch.nan
        # Only one rank asks for the parts.
        result = loss(Z.requires_grad_(), return_parts=rank == 0)
        (result[0] if rank == 0 else result).backward()
        seen[name] = Z.grad
    return seen


def higher_derivatives(loss, Z, M, ranks):
    """A gradient penalty's gradients, and a tangent. Over ranks, the gradients are DDP's."""
    loss = functools.partial(loss, mask=Z[:, 0] > -0.4)
    Z, M = Z.clone().requires_grad_(), M.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(Z, membership=M), Z, create_graph=True)
    of_penalty = torch.autograd.grad((gradient / ranks).square().sum(), (Z, M))
    V = Z.detach().cos()
    tangent = torch.func.jvp(lambda Z: loss(Z, membership=M), (Z,), (V,))[1]
    product = torch.func.jvp(torch.func.grad(lambda Z: loss(Z, membership=M)), (Z,), (V,))[1]
    return [x.detach() for x in (*of_penalty, product / ranks, tangent)]


SPLIT = (3, 0, 7)
SOFT_ROWS = unit_rows(10, 4).double(), randn(10, 2).double().sigmoid()


def run_rank(rank, folder):
    store = dist.FileStore(str(folder / "store"), RANKS)
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    groups = {size: dist.new_group(list(range(size))) for size in range(1, RANKS + 1)}
    seen = run_mishaps(rank)
    own = (x.split(SPLIT)[rank] for x in SOFT_ROWS)
    seen["higher"] = higher_derivatives(
        MCR2Loss(eps_sq=0.5, normalize=True, group=groups[RANKS]), *own, RANKS
    )
    for name, case in CASES.items():
        if rank < len(case.split):
            seen[name] = run_case(case, rank, groups[len(case.split)])
    torch.save(seen, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def launch(folder):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    commands = [[sys.executable, __file__, str(rank), str(folder)] for rank in range(RANKS)]
    processes = [subprocess.Popen(command, env=env) for command in commands]
    try:
        while None in (codes := [p.poll() for p in processes]) and not any(codes):
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert codes == [0] * RANKS
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")
def test_every_rank_sees_the_loss_and_the_gradients_of_one_process(tmp_path, subtests):
    """One test, so that pytest-xdist launches the ranks once."""
    seen = launch(tmp_path)
    for name, case in CASES.items():
        with subtests.test(name):
            expected = step(Model(case, None), *data(case))
            tolerance = {torch.float64: 1e-10, torch.float32: 1e-5}.get(case.dtype, 1e-2)
            for results, shared_rows in (seen[rank][name] for rank in range(len(case.split))):
                assert shared_rows == case.shares_rows
                assert results.keys() == expected.keys()
                for key, value in expected.items():
                    assert results[key].dtype == value.dtype
                    assert_near(results[key], value, tolerance)
            if case.loss == "rate":
                assert_near(expected["rate"], 126.6, 2e-3)
    *by_row, tangent = higher_derivatives(MCR2Loss(eps_sq=0.5, normalize=True), *SOFT_ROWS, 1)
    for i, expected in enumerate(by_row):
        assert_near(torch.cat([results["higher"][i] for results in seen]), expected, 1e-10)
    for results in seen:
        assert_near(results["higher"][-1], tangent, 1e-10)
        assert "the ranks disagree" in results["widths"]
        assert "no rows on any rank" in results["no rows"]
        for gradient in (results["nan-rows"], results["nan-grams"]):
            assert gradient[0].isfinite().all()
            assert gradient[1].isnan().all()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
