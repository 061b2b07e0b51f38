"""A PyTorch that lacks one of the private names that ctrlfast uses costs speed at most.

Run as a script, this file imports PyTorch once. For each name it forks, hides the name while
ctrlfast is imported, and gives it back, since this PyTorch's own code needs it.
"""

import os
import subprocess
import sys
import traceback
import warnings
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402
from torch.func import grad, jvp  # noqa: E402

import loss_oracle as oracle  # noqa: E402
from loss_oracle import assert_near, labels, randn  # noqa: E402

NAMES = {
    "_are_functorch_transforms_active": torch._C,
    "_len_torch_dispatch_stack": torch._C,
    "_FunctionBase": torch._C,
    "_get_current_graph_task_keep_graph": torch._C._autograd,
    "_current_level": forward_ad,
    "_version": torch.Tensor,
    "__dlpack_c_exchange_api__": torch.Tensor,
}
Z, V, Y = randn(12, 5).double(), randn(12, 5, seed=1).double(), labels(12, 3)


class Missing:
    def __get__(self, *_):
        raise AttributeError


def import_without(name):
    owner = NAMES[name]
    hide = (
        mock.patch.object(owner, name, Missing())
        if owner is torch.Tensor
        else mock.patch.dict(vars(owner))
    )
    with hide:
        if owner is not torch.Tensor:
            delattr(owner, name)
        assert not hasattr(owner, name)
        import ctrlfast.torch

    return ctrlfast


def check_without(name):
    cf = import_without(name)
    loss = cf.torch.MCR2Loss(eps_sq=0.5, n_classes=3)

    def derivatives(loss):
        rows = Z.clone().requires_grad_()
        value = 2 * loss(rows)
        found = [
            *torch.autograd.grad(value, rows, retain_graph=True),
            *torch.autograd.grad(value, rows),
        ]
        (gradient,) = torch.autograd.grad(loss(rows), rows, create_graph=True)
        found += torch.autograd.grad(gradient.square().sum(), rows)
        with forward_ad.dual_level():
            found.append(forward_ad.unpack_dual(loss(forward_ad.make_dual(Z, V))).tangent)
        return [*found, jvp(grad(loss), (Z,), (V,))[1], torch.vmap(loss)(torch.stack([Z, V]))]

    def plain(Z):
        return -oracle.soft_class_rates(Z, Z.new_ones(12, 1), 0.5)[0] + oracle.soft_compression(
            Z, torch.eye(3).double()[Y], 0.5
        )

    for found, expected in zip(derivatives(lambda Z: loss(Z, Y)), derivatives(plain), strict=True):
        assert_near(found, expected, 1e-9)

    # A constant may change before backward, and a second derivative never reads changed values.
    rows, y = Z.clone().requires_grad_(), Y.clone()
    value = loss(hidden := rows * 1, y)
    y.zero_()
    assert_near(torch.autograd.grad(value, rows, retain_graph=True)[0], grad(plain)(Z), 1e-9)
    hidden.mul_(2)
    with pytest.raises((TypeError, RuntimeError), match=r"in ?place"):
        torch.autograd.grad(value, rows, create_graph=True)[0].norm().backward()

    assert_near(cf.ClassMoments(3).update(Z, Y).rate_reduction(eps_sq=0.5), -plain(Z), 1e-9)
    if name in ("_are_functorch_transforms_active", "_current_level", "_version"):
        torch.compile(loss, fullgraph=True, backend="eager")(rows, Y).backward()
        assert_near(rows.grad, grad(plain)(Z), 1e-9)


def test_each_name_that_is_looked_up_on_import_may_be_missing():
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, __file__], env=env, check=True)


def test_without_the_raw_stream(monkeypatch):
    import runpy

    from ctrlfast._arrays import torch_private

    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda device: mock.Mock(cuda_stream=device + 7)
    )
    assert runpy.run_path(torch_private.__file__)["raw_stream"](1) == 8


def test_without_fused_adam(monkeypatch):
    from ctrlfast._arrays.torch_private import adam_step

    weight = torch.nn.Parameter(Z.clone())
    optimiser, state = torch.optim.Adam([weight], lr=0.1), [0 * Z, 0 * Z, torch.zeros(())]
    ours = Z.clone()
    for step in range(4):
        if step == 2:
            monkeypatch.delattr(torch, "_fused_adam_")
        weight.grad = V.roll(step)
        optimiser.step()
        adam_step(ours, weight.grad, *state, rate=0.1)
        assert_near(ours, weight, 1e-6)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_a_group_without_its_lookup_or_the_ordering_of_effects(monkeypatch):
    from torch._higher_order_ops import effects
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from ctrlfast._arrays import torch_private
    from ctrlfast.torch import MCR2Loss, _distributed

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        loss = MCR2Loss(eps_sq=0.5, n_classes=3, group=torch.distributed.new_group([0]))
        with monkeypatch.context() as patch:
            patch.delattr(effects, "_register_effectful_op")
            patch.delattr(torch.distributed.distributed_c10d, "_resolve_process_group")
            uncompiled = torch_private.keep_in_order(None, _distributed._rates)
            assert_near(loss(Z[:, :1], Y), -oracle.reduction(Z[:, :1], Y, 3, 0.5), 1e-9)
            world = torch.distributed.group.WORLD
            assert torch_private.process_group(world.group_name) is world
            with pytest.raises(RuntimeError, match="make the loss anew"):
                torch_private.process_group("unheard of")
        monkeypatch.setattr(_distributed, "rates", uncompiled)
        graphs = []
        found = torch.compile(loss, backend=lambda graph, _: graphs.append(graph.code) or graph)(
            Z, Y
        )
        assert_near(found, loss(Z, Y), 0)
        assert "global_rates" not in "".join(graphs)
    finally:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    # What takes long to load is loaded once.
    torch.compile(lambda x: jvp(torch.sin, (x,), (x,)), backend="eager")(Z)
    for name in NAMES:
        if not (child := os.fork()):
            try:
                check_without(name)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, name
