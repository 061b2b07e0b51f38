"""What the docs say a CUDA graph can hold neither copies from the host nor waits for the device.

PyTorch picks the same operations on a CPU, so they are watched there.
"""

import pytest

import ctrlfast as cf

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from test_torch_options import ARRAYS, MASK, OTHER, K, Y  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from ctrlfast._arrays import torch as tensors  # noqa: E402
from ctrlfast.torch import CTRLLoss, MCR2Loss, TotalCodingRateLoss  # noqa: E402
from loss_oracle import assert_near  # noqa: E402


class Watch(TorchDispatchMode):
    """Notes each read of a value, and each use of a tensor that was made from Python's data."""

    def __init__(self):
        super().__init__()
        self.lifted, self.found = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
        is_gather = op is torch.ops.aten.index.Tensor and all(
            x is None or x.dtype != torch.bool for x in args[1]
        )
        if op is torch.ops.aten.lift_fresh.default:
            self.lifted.append(result)
        elif any(tag in op.tags for tag in tags) and not is_gather:
            self.found.append(op)
        elif op.overloadpacket is not torch.ops.aten.fill_:  # which takes it by value
            self.found += [op for x in args if any(x is y for y in self.lifted)]
        return result


STEPS = {
    "rate": lambda Z, W, M, **o: TotalCodingRateLoss(balance=True, **o)(Z, mask=MASK),
    "mcr2": lambda Z, W, M, **o: MCR2Loss(n_classes=K, **o)(Z, Y.clamp(0), return_parts=True)[0],
    "soft": lambda Z, W, M, **o: MCR2Loss(**o)(Z, membership=M, mask=MASK, return_parts=True)[0],
    "ctrl": lambda Z, W, M, **o: CTRLLoss(n_classes=K, **o)(
        Z, W, Y, mask=MASK, mask_hat=OTHER, return_parts=True
    )[0],
}
every_step = pytest.mark.parametrize("name", STEPS)


def test_the_watch_sees_both_kinds():
    with Watch() as watch:
        x = torch.zeros(3)
        x[:2] = 1
        x[0] = 1
        int(x.sum())
    assert len(watch.found) == 2


@every_step
def test_a_step_with_a_gradient_penalty(name):
    arrays = [x.clone().requires_grad_() for x in ARRAYS]
    with Watch() as watch:
        loss = STEPS[name](*arrays, eps_sq=0.5, normalize=True)
        (gradient,) = torch.autograd.grad(loss, arrays[0], create_graph=name != "soft")
        (arrays[0] * gradient).sum().backward()
    assert watch.found == []


@pytest.fixture
def captured_group(monkeypatch):
    """A group of one rank, under capture. The operator's inside is watched."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from ctrlfast.torch import _distributed, _gather

    watch, job = Watch(), _distributed._job

    def watched(*arguments):
        with watch:
            return job(*arguments)

    monkeypatch.setattr(_distributed, "_job", watched)
    for module in (_distributed, _gather):
        monkeypatch.setattr(module, "is_capturing", lambda _: True)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield watch
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
@every_step
def test_a_step_with_a_group(name, captured_group):
    Z = ARRAYS[0].clone().requires_grad_()
    loss = STEPS[name](Z, *ARRAYS[1:], eps_sq=0.5, normalize=True, group=dist.group.WORLD)
    alone = STEPS[name](Z, *ARRAYS[1:], eps_sq=0.5, normalize=True)
    assert captured_group.found == []
    assert_near(*(torch.autograd.grad(x, Z, retain_graph=True)[0] for x in (loss, alone)), 1e-9)
    with pytest.raises(ValueError, match="no higher derivative"):
        torch.autograd.grad(loss, Z, create_graph=True)


def test_labels_and_masks_on_the_host_are_refused_under_capture(monkeypatch, cupy):
    monkeypatch.setattr(tensors, "is_capturing", lambda _: True)
    monkeypatch.setattr(type(cf._arrays.CUPY), "_is_capturing", lambda _: True)
    for Z in (ARRAYS[0], cupy.asarray(ARRAYS[0].numpy())):
        with pytest.raises(ValueError, match="y is on the CPU, where a CUDA graph"):
            cf.class_rates(Z, [0] * 7, n_classes=K, eps_sq=1)
        with pytest.raises(ValueError, match="mask is on the CPU, where a CUDA graph"):
            cf.coding_rate(Z, mask=MASK.numpy(), eps_sq=1)
