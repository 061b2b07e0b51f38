"""Second derivatives and forward mode, for every rate and loss."""

import pytest

import ctrlfast as cf

torch = pytest.importorskip("torch")

from test_torch_operator import RATES, K, Y, inputs  # noqa: E402
from torch.func import grad, hessian, jacfwd, jacrev, jvp  # noqa: E402

import loss_oracle as oracle  # noqa: E402
from ctrlfast._rates import derivatives  # noqa: E402
from ctrlfast.torch import CTRLLoss, MCR2Loss, TotalCodingRateLoss  # noqa: E402
from loss_oracle import assert_near, randn, unit_rows  # noqa: E402

CALLS = {
    **RATES,
    "MCR2Loss": lambda Z, W, M, **o: MCR2Loss(n_classes=K, expansion_scale=2, **o)(Z, Y),
    "soft MCR2Loss": lambda Z, W, M, **o: MCR2Loss(compression_weight=2, **o)(Z, membership=M),
    "TotalCodingRateLoss": lambda Z, W, M, **o: TotalCodingRateLoss(balance=True, **o)(Z),
    "CTRLLoss": lambda Z, W, M, **o: CTRLLoss(n_classes=K, distance_weight=2, **o)(Z, W, Y),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
one_of_each_kind = pytest.mark.parametrize(
    "name", ["coding_rate", "class_rates", "soft_class_rates", "rate_from_moment"]
)


@every_call
def test_gradgradcheck_and_forward_mode(call):
    def function(Z, W, M, eps_sq):
        return call(Z, W, M, eps_sq=eps_sq)

    assert torch.autograd.gradcheck(
        function, inputs(), fast_mode=True, check_forward_ad=True, check_backward_ad=False
    )
    assert torch.autograd.gradgradcheck(function, inputs(), fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("name", RATES)
def test_a_returned_gradient_has_derivatives(name):
    def gradients(Z, W, M, eps_sq):
        return RATES[name](Z, W, M, eps_sq=eps_sq, return_grad=True)[1]

    assert torch.autograd.gradcheck(gradients, inputs(), fast_mode=True, check_forward_ad=True)


def along_a_plane(name):
    """A scalar function of two numbers, on which every input depends."""
    arrays = [x.detach() for x in inputs()]

    def function(t):
        Z, W, M, eps_sq = (x * (1 + t[0] * x.cos() + t[1] * x.sin()) for x in arrays)
        return CALLS[name](Z, W, M, eps_sq=eps_sq).square().sum()

    return function, torch.zeros(2, dtype=torch.float64)


def differences(function, t):
    return (
        torch.stack([function(t + h) - function(t - h) for h in 1e-5 * torch.eye(2).double()])
        / 2e-5
    )


@pytest.mark.parametrize("name", CALLS)
def test_func_hessian(name):
    function, t = along_a_plane(name)
    assert_near(hessian(function)(t), differences(grad(function), t), 1e-6)


@one_of_each_kind
def test_every_nesting_gives_the_same_hessian(name):
    function, t = along_a_plane(name)
    expected = differences(grad(function), t)
    for outer, inner in [(jacrev, jacrev), (jacrev, jacfwd), (jacfwd, jacfwd)]:
        assert_near(outer(inner(function))(t), expected, 1e-6)
    assert_near(torch.autograd.functional.hessian(function, t, vectorize=True), expected, 1e-6)
    assert_near(torch.vmap(hessian(function))(torch.stack([t + 0.1, t]))[1], expected, 1e-6)
    assert_near(hessian(lambda t: torch.vmap(function)(t[None])[0])(t), expected, 1e-6)


@one_of_each_kind
@pytest.mark.parametrize("mode", [jacrev, jacfwd])
def test_third_derivatives(name, mode):
    function, t = along_a_plane(name)
    second = mode(mode(function))
    assert_near(mode(second)(t), differences(second, t), 1e-6)


@pytest.mark.parametrize(
    "name", [name for name in CALLS if name not in ("logdet", "rate_from_moment")]
)
@pytest.mark.parametrize("size", [0, 1, 1e3])
def test_a_gradient_penalty_is_finite_on_collapsed_features(name, size):
    Z, M = size * unit_rows(1, 3).repeat(7, 1), torch.eye(3)[Y % 2]
    arrays = [x.clone().requires_grad_() for x in (Z, Z, M)]
    value = CALLS[name](*arrays, eps_sq=0.01).sum()
    (gradient,) = torch.autograd.grad(value, arrays[0], create_graph=True)
    (gradient * randn(7, 3)).sum().backward()
    assert all(x.grad is None or x.grad.isfinite().all() for x in arrays)
    assert arrays[0].grad.dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hessian_product_keeps_its_accuracy_under_autocast(dtype):
    Z, V = unit_rows(20, 6).to(dtype), randn(20, 6, seed=1).to(dtype)

    def product(rate, Z, V):
        return jvp(grad(rate), (Z,), (V,))[1]

    with torch.autocast("cpu", torch.bfloat16):
        found = product(lambda Z: cf.coding_rate(Z, eps_sq=0.5), Z, V)
    expected = product(lambda Z: oracle.rate(Z, 0.5), Z.double(), V.double())
    assert_near(found, expected, 1e-5 + torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["class_rates", "soft_reduction", "CTRLLoss"])
def test_first_derivatives_use_the_kernels_alone(name, monkeypatch):
    monkeypatch.delattr(derivatives, "curvature")
    Z, W, M, _ = inputs()

    def function(Z):
        return CALLS[name](Z, W, M, eps_sq=0.5).sum()

    (gradient,) = torch.autograd.grad(function(Z), Z, create_graph=True)
    assert_near(grad(function)(Z), gradient, 1e-14)
    assert_near(jvp(function, (Z,), (W,))[1], (gradient * W).sum(), 1e-12)
