"""The shape of the call path, and the private names of PyTorch's that it rests on."""

import functools
import re
import sys
from pathlib import Path

import pytest

import ctrlfast as cf

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from ctrlfast import _native  # noqa: E402
from ctrlfast._arrays import torch_private as private  # noqa: E402
from ctrlfast._arrays.torch import forward_mode  # noqa: E402
from ctrlfast._rates import checks  # noqa: E402
from ctrlfast.torch import CTRLLoss, MCR2Loss, TotalCodingRateLoss  # noqa: E402
from loss_oracle import labels, needs_gpu, randn, unit_rows  # noqa: E402

PACKAGE = Path(cf.__file__).parent
Z, Y = unit_rows(12, 5).requires_grad_(), labels(12, 3)


@pytest.mark.parametrize(
    ("loss", "inputs"),
    [
        (MCR2Loss(eps_sq=0.5), (Z, Y)),
        (TotalCodingRateLoss(eps_sq=0.5), (Z,)),
        (CTRLLoss(eps_sq=0.5, n_classes=3), (Z, Z.detach(), Y)),
    ],
)
def test_a_training_step_runs_in_four_files(loss, inputs, request):
    request.addfinalizer(functools.partial(_native.set_threads, _native.threads()))
    _native.set_threads(1)
    files, jobs = set(), []

    def note(frame, event, argument):
        if frame.f_code.co_filename.startswith(str(PACKAGE)):
            files.add(frame.f_code.co_filename)
        if event == "c_call" and argument.__name__ == "rates":
            jobs.append(argument)

    loss(*inputs)
    sys.setprofile(note)
    try:
        loss(*inputs).backward()
    finally:
        sys.setprofile(None)
    assert len(jobs) == 1
    assert len(files) <= 4, files


@pytest.mark.parametrize(
    "step",
    [
        lambda Z: TotalCodingRateLoss(eps_sq=0.5, normalize=True)(Z),
        lambda Z: TotalCodingRateLoss(eps_sq=0.5, balance=True)(Z),
        lambda Z: MCR2Loss(eps_sq=0.5)(Z, Y),
        lambda Z: cf.coding_rate(Z, eps_sq=0.5).sum(),
        lambda Z: cf.class_rates(Z, Y, eps_sq=0.5).sum(),
    ],
)
def test_backward_hands_on_the_kernels_gradient_untouched(step, monkeypatch):
    made, real = [], _native.rates
    monkeypatch.setattr(
        _native, "rates", lambda *a: made.append(a[3].gradient1.data_ptr()) or real(*a)
    )
    for _ in range(2):
        rows = unit_rows(3, 12, 5).requires_grad_()
        rows.register_hook(lambda gradient: made.append(private.version(gradient)))
        step(rows).backward()
        assert made[-2:] == [rows.grad.data_ptr(), 0]


def test_shapes_are_checked_once_for_each_distinct_call(monkeypatch):
    checked, real = [], checks.check_rows_shape
    monkeypatch.setattr(checks, "check_rows_shape", lambda *a: checked.append(a[1]) or real(*a))
    for rows in (randn(3, 1, 13, 2), randn(3, 1, 13, 2).numpy()):
        for _ in range(3):
            cf.coding_rate(rows, eps_sq=0.5)
    assert checked == [(3, 1, 13, 2)] * 2


def test_private_names_stand_in_one_file():
    pattern = re.compile(r"\b(torch|dist|forward_ad)(\.\w+)*\._[a-zA-Z]")
    sources = PACKAGE.rglob("*.py")
    found = [p.name for p in sources if pattern.search(p.read_text().replace("ctrlfast.torch", ""))]
    assert found == ["torch_private.py"]


def test_is_transformed():
    seen = [private.is_transformed()]
    torch.vmap(lambda x: seen.append(private.is_transformed()) or x)(Z)
    assert seen == [False, True]


def test_dispatch_modes():
    with FlopCounterMode(display=False):
        assert private.dispatch_modes() == 1
    assert private.dispatch_modes() == 0


def test_keeps_graph():
    seen, total = [], Z.sum()
    total.register_hook(lambda _: seen.append(private.keeps_graph()))
    total.backward(retain_graph=True)
    total.backward()
    assert seen == [True, False]


def test_version():
    x = torch.zeros(2)
    before = private.version(x)
    x[:1].add_(1)
    assert private.version(x) != before


def test_dual_level_and_forward_mode():
    assert private.dual_level() == -1
    with forward_ad.dual_level():
        assert private.dual_level() == 0
        dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        with forward_ad._set_fwd_grad_enabled(False), torch.no_grad(), forward_mode():
            assert forward_ad.unpack_dual(2 * dual).tangent is not None
            assert not torch.is_grad_enabled()


def test_bare_apply():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, cotangent: 2 * cotangent)

    (gradient,) = torch.autograd.grad(private.bare_apply(Double)(Z).sum(), Z)
    assert (gradient == 2).all()


@pytest.mark.gpu
@needs_gpu
def test_raw_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.raw_stream(stream.device.index) == stream.cuda_stream


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_process_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        world = torch.distributed.group.WORLD
        assert private.process_group(world.group_name) is world
    finally:
        torch.distributed.destroy_process_group()


def test_keep_in_order():
    calls = []
    torch.library.define("ctrlfast_test::note", "(Tensor x) -> Tensor")
    torch.library.impl("ctrlfast_test::note", "default", lambda x: calls.append(x) or x.clone())
    torch.library.register_fake("ctrlfast_test::note", torch.empty_like)

    def function(x):
        torch.ops.ctrlfast_test.note(x)
        return x + 1

    function = private.keep_in_order(torch.ops.ctrlfast_test.note.default, function)
    torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(2))
    assert len(calls) == 1
