"""Whatever works in a plain `torch.logdet` loss works here, or raises a clear TypeError."""

import contextlib
import warnings
import weakref

import pytest

import ctrlfast as cf

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from test_torch_operator import RATES, K, Y, inputs  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.utils._pytree import tree_map_only  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from ctrlfast._arrays.torch import TORCH  # noqa: E402
from ctrlfast.torch import CTRLLoss, MCR2Loss  # noqa: E402
from loss_oracle import assert_near, differentiate, randn  # noqa: E402

Z, W, M = randn(7, 3), randn(7, 3, seed=1), randn(7, 2, seed=2).sigmoid()
EPS_SQ = torch.tensor(0.5)


class Tagged(torch.Tensor):
    """A subclass with memory of its own, as torchvision's images are."""


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own, as the result of a functional collective is."""

    def __new__(cls, inner):
        tensor = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        tensor.inner = inner
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, named):
        arguments, named = tree_map_only(cls, lambda x: x.inner, (arguments, named))
        result = function(*arguments, **named)
        return cls(result) if function.is_view else result


class Opaque(Wrapper):
    """A subclass that knows a few operations, and none that reads its values."""

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, named):
        if not function.is_view:
            return NotImplemented
        return super().__torch_dispatch__(function, types, arguments, named)


def escaped(x):
    """A tensor that has outlived the transform that wrapped it."""
    kept = []
    torch.func.grad(lambda t: kept.append(x + (0 * t).to(x.dtype)) or t)(torch.tensor(1.0))
    return kept[0].detach()


def made_in_inference(x):
    with torch.inference_mode():
        return x.clone()


KINDS = {
    "tagged": lambda x: x.as_subclass(Tagged),
    "wrapper": Wrapper,
    "negated": lambda x: torch._neg_view(-x),
    "escaped": escaped,
    "inference": made_in_inference,
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
}


def moments(Z, y, center):
    return cf.ClassMoments(K, center=center).update(Z, y).rate_reduction(eps_sq=0.5)


# Each way to the kernels, and its tensors.
ENTRIES = {
    "hard": (lambda Z, y, e: cf.class_rates(Z, y, n_classes=K, eps_sq=e), (Z, Y, EPS_SQ)),
    "soft": (lambda Z, M: cf.rate_reduction(Z, membership=M, eps_sq=0.5), (Z, M)),
    "pair": (lambda *x: cf.rate_distance(*x, n_classes=K, eps_sq=0.5), (Z, W, Y, Y.flip(0))),
    "moment": (lambda S, e: cf.rate_from_moment(S, eps_sq=e), (Z.T @ Z, EPS_SQ)),
    "loss": (MCR2Loss(eps_sq=0.5, n_classes=K), (Z, Y)),
    "sums": (lambda Z, y: moments(Z, y, False), (Z, Y)),
    "centred sums": (lambda Z, y: moments(Z, y, True), (Z, Y)),
}
every_entry = pytest.mark.parametrize(("call", "arrays"), ENTRIES.values(), ids=ENTRIES)


def with_each_changed(arrays, change):
    return [(*arrays[:i], change(x), *arrays[i + 1 :]) for i, x in enumerate(arrays)]


@every_entry
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_any_input_may_be_of_an_unusual_kind(call, arrays, kind):
    expected = call(*arrays)
    for changed in 2 * with_each_changed(arrays, kind):
        assert_near(call(*changed), expected, 1e-6)


@every_entry
def test_an_input_that_cannot_be_read_is_named(call, arrays):
    for changed in with_each_changed(arrays, Opaque):
        with pytest.raises(TypeError, match="Opaque"):
            call(*changed)
    for changed in with_each_changed(arrays, torch.Tensor.to_sparse):
        with pytest.raises(TypeError, match="must be a dense tensor"):
            call(*changed)


def test_a_tensor_of_implied_zeros():
    zeros = torch._efficientzerotensor((7, 3))
    assert cf.coding_rate(zeros, eps_sq=0.5) == 0
    assert cf.ClassMoments().update(zeros).coding_rate(eps_sq=0.5) == 0


def test_moments_refuse_tensors_with_no_values():
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(TypeError, match="cannot read"):
        cf.ClassMoments().update(Z)
    with pytest.raises(TypeError, match=r"inside torch\.func"):
        torch.vmap(lambda Z: cf.ClassMoments().update(Z).counts)(Z[None])


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_tensors_from_collectives():
    from torch.distributed import _functional_collectives as collectives
    from torch.distributed.tensor import DTensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        gathered = (collectives.all_reduce(x, "sum", dist.group.WORLD) for x in (Z, Y))
        assert_near(moments(*gathered, False), moments(Z, Y, False), 1e-12)
        sharded = DTensor.from_local(Z, init_device_mesh("cpu", (1,)))
        for call in (cf.ClassMoments().update, lambda Z: cf.coding_rate(Z, eps_sq=1)):
            with pytest.raises(TypeError, match=r"Z\.full_tensor\(\)"):
                call(sharded)
    finally:
        dist.destroy_process_group()


# Each takes the rows that learn, and then its constants.
WITH_CONSTANTS = {
    "queue": (lambda Z, W, y: cf.rate_distance(Z, W, y, n_classes=K, eps_sq=0.5), (W, Y)),
    "teacher": (lambda Z, W, y: CTRLLoss(eps_sq=0.5)(W, Z, y, return_parts=True)[0], (W, Y)),
    "labels": (lambda Z, y, e: cf.class_rates(Z, y, eps_sq=e), (Y, EPS_SQ)),
    "weights": (lambda Z, M: cf.rate_reduction(Z, membership=M, eps_sq=0.5), (M,)),
    "soft classes": (lambda Z, M, e: cf.class_rates(Z, membership=M, eps_sq=e), (M, EPS_SQ)),
    "fixed rows": (lambda Z, W: cf.class_rates(W, membership=Z.exp(), eps_sq=0.5), (W,)),
    "learnt eps_sq": (lambda Z, W: cf.coding_rate(W, eps_sq=Z.exp().mean()), (W,)),
    "moment": (lambda Z, e: cf.rate_from_moment(Z.T @ Z, eps_sq=e), (EPS_SQ,)),
    "mapped": (lambda Z, W: torch.vmap(lambda Z: cf.rate_distance(Z, W, eps_sq=1))(Z[None]), (W,)),
}
with_constants = pytest.mark.parametrize(
    ("call", "constants"), WITH_CONSTANTS.values(), ids=WITH_CONSTANTS
)
made = pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])


def overwrite(constants, mode):
    with mode():
        for x in constants:
            x.fill_(1)


def uneven(value):
    return (value * torch.linspace(1, 2, value.numel()).view(value.shape)).sum()


@with_constants
@made
def test_constants_may_change_before_backward(call, constants, mode):
    _, expected = differentiate(lambda Z: 2 * uneven(call(Z, *constants)), Z)
    with mode():
        copies = [x.clone() for x in constants]
    rows = Z.clone().requires_grad_()
    loss = uneven(call(rows, *copies))
    overwrite(copies, mode)
    loss.backward()
    assert_near(rows.grad, expected, 1e-6)


@with_constants
@made
def test_constants_may_change_before_the_backward_of_a_penalty(call, constants, mode):
    def penalty(rows, constants):
        value = uneven(call(rows, *constants))
        return torch.autograd.grad(value, rows, create_graph=True)[0].square().sum()

    _, expected = differentiate(lambda Z: 2 * penalty(Z, constants), Z)
    with mode():
        copies = [x.clone() for x in constants]
    rows = Z.clone().requires_grad_()
    loss = penalty(rows, copies)
    overwrite(copies, mode)
    loss.backward()
    assert_near(rows.grad, expected, 1e-6)


def test_a_second_derivative_never_reads_changed_values():
    rows, queue = Z.clone().requires_grad_(), W.clone()
    value, (expected, _) = cf.rate_distance(rows, queue, eps_sq=0.5, return_grad=True)
    queue.zero_()
    (gradient,) = torch.autograd.grad(value, rows, create_graph=True)
    assert_near(gradient, expected, 0)
    with pytest.raises(TypeError, match="changed in place"):
        gradient.norm().backward()


@pytest.mark.parametrize("name", ["rate_distance", "class_rates", "soft_class_rates"])
def test_a_kept_loss_keeps_no_input_after_backward(name):
    Z, W, M, _ = (x * 1 for x in inputs())
    loss, alive = RATES[name](Z, W, M, eps_sq=0.5).sum(), weakref.ref(Z)
    del Z
    loss.backward()
    assert alive() is None


def under(context):
    def run(function, Z):
        with context():
            return function(Z)

    return run


def traced(function, Z):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(function, 2 * Z.detach())(Z)


def exported(function, Z):
    module = type("Loss", (torch.nn.Module,), {"forward": lambda self, Z: function(Z)})()
    return torch.export.export(module, (2 * Z.detach(),)).module()(Z)


SETTINGS = {
    "checkpoint": lambda function, Z: checkpoint(function, Z, use_reentrant=False),
    "offloading": under(torch.autograd.graph.save_on_cpu),
    "dispatch mode": under(lambda: FlopCounterMode(display=False)),
    "default device": under(lambda: torch.device("meta")),
    "jit.trace": traced,
    "export": exported,
}


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("name", ["class_rates", "soft_class_rates", "rate_distance", "logdet"])
def test_where_a_plain_loss_runs(name, setting):
    def function(Z):
        return RATES[name](Z, W, M, eps_sq=0.5)

    results = differentiate(lambda Z: setting(function, Z), Z), differentiate(function, Z)
    for ours, theirs in zip(*results, strict=True):
        assert_near(ours, theirs, 1e-6)


def test_a_penalty_may_be_offloaded_and_with_hard_labels_its_backward_too():
    def penalty(Z):
        return cf.coding_rate(Z, eps_sq=0.5, return_grad=True)[1].norm()

    def soft_penalty(Z):
        return cf.class_rates(Z, membership=M, eps_sq=0.5, return_grad=True)[1][0].norm()

    offloaded = under(torch.autograd.graph.save_on_cpu)
    found = differentiate(lambda Z: offloaded(soft_penalty, Z), Z)
    assert_near(found[1], differentiate(soft_penalty, Z)[1], 1e-6)
    found = offloaded(lambda Z: differentiate(penalty, Z), Z)
    assert_near(found[1], differentiate(penalty, Z)[1], 1e-6)
    with pytest.raises(TypeError, match="outside save_on_cpu"):
        offloaded(lambda Z: differentiate(soft_penalty, Z), Z)


def test_functionalize_is_refused():
    with pytest.raises(TypeError, match="functionalize"):
        torch.func.functionalize(lambda Z: cf.coding_rate(Z, eps_sq=0.5))(Z)


def test_a_remembered_call_does_not_excuse_a_different_one():
    def call(Z=Z, y=Y, **options):
        return cf.rate_reduction(Z, y, **{"eps_sq": 1, "n_classes": K, **options})

    assert call() == call() == call(n_classes=None) == call(n_classes=None)
    assert_near(call(y=Y + 5, n_classes=None), call(), 1e-6)
    for changes, message in [
        ({"y": Y[1:]}, "one label per row"),
        ({"y": Y + 2**40, "n_classes": None}, "classes"),
        ({"n_classes": float(K)}, "n_classes must be an integer"),
        ({"eps_sq": True}, "eps_sq must be one"),
        ({"Z": Z.to_sparse()}, "dense"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call(**changes)


def test_the_registered_operator_checks_what_it_is_given():
    from ctrlfast._rates.terms import RATE_REDUCTION, Request, Wanted
    from ctrlfast._rates.torch.arguments import flatten

    request = Request(terms=RATE_REDUCTION, rows1=Z, labels1=Y[:3], n_classes=K)
    with pytest.raises(ValueError, match="one label per row"):
        torch.ops.ctrlfast.rates(*flatten(request, Wanted()))


def test_the_gate_copies_only_what_it_must():
    assert TORCH.view(Z.T)[:4] == (Z.data_ptr(), 2, (3, 7), (1, 3))
    address, *_, owner = TORCH.view(Wrapper(Z))
    assert type(owner) is torch.Tensor
    assert address == owner.data_ptr()
    assert torch.equal(owner, Z)
