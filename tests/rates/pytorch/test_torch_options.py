"""`mask=` and `normalize=True` on tensors: every derivative, transform and compiler."""

import io

import pytest

import ctrlfast as cf

torch = pytest.importorskip("torch")

from torch.func import grad, jacfwd, jacrev, jvp  # noqa: E402

import loss_oracle as oracle  # noqa: E402
from ctrlfast._rates import derivatives, native  # noqa: E402
from ctrlfast.torch import CTRLLoss, MCR2Loss, TotalCodingRateLoss  # noqa: E402
from loss_oracle import assert_near, differentiate, randn  # noqa: E402

K = 3
# The last entry of the first input is empty.
MASK = torch.tensor([[1, 1, 0, 1, 1, 1, 1], [0, 1, 1, 0, 0, 0, 0], [0] * 7]) == 1
OTHER = torch.tensor([[0, 1, 1, 1, 1, 1, 0], [1, 1, 0, 0, 1, 0, 0], [1, 0, 0, 0, 0, 0, 0]])
Y = torch.where(MASK | (OTHER == 1), torch.tensor([2, 0, 2, 2, 0, 1, 2]), -100)
ARRAYS = [x.double() for x in (randn(3, 7, 3), randn(3, 7, 3, seed=1), randn(3, 7, 2).sigmoid())]

# Each takes rows Z and W, weights M, and options.
CALLS = {
    "coding_rate": lambda Z, W, M, **o: cf.coding_rate(Z, mask=MASK, **o),
    "class_rates": lambda Z, W, M, **o: cf.class_rates(Z, Y, n_classes=K, mask=MASK, **o),
    "soft_class_rates": lambda Z, W, M, **o: cf.class_rates(Z, membership=M, mask=MASK, **o),
    "soft_reduction": lambda Z, W, M, **o: cf.rate_reduction(Z, membership=M, mask=MASK, **o),
    "ctrl_objective": lambda Z, W, M, **o: cf.ctrl_objective(
        Z, W, Y, n_classes=K, mask=MASK, mask_hat=OTHER, **o
    ),
}
every_call = pytest.mark.parametrize("name", CALLS)


def with_nan(Z, W, M):
    """NaN in the masked rows, and in their derivatives too."""
    masks = MASK, OTHER == 1, MASK
    pairs = zip((Z, W, M), masks, strict=True)
    return [x + torch.where(m, 0, torch.nan)[..., None] * x.detach() for x, m in pairs]


def inputs():
    return [x.clone().requires_grad_() for x in (*ARRAYS, torch.tensor(0.7).double())]


@every_call
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("learns_eps_sq", [False, True])
def test_first_and_second_derivatives(name, normalize, learns_eps_sq):
    def function(Z, W, M, eps_sq, **options):
        eps_sq = eps_sq if learns_eps_sq else 0.7
        return CALLS[name](*with_nan(Z, W, M), eps_sq=eps_sq, normalize=normalize, **options)

    def gradients(*arrays):
        return function(*arrays, return_grad=True)[1]

    assert torch.autograd.gradcheck(function, inputs(), fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs(), fast_mode=True, check_fwd_over_rev=True)
    assert torch.autograd.gradcheck(gradients, inputs(), fast_mode=True)
    arrays = inputs()
    (expected,) = torch.autograd.grad(function(*arrays).sum(), arrays[0])
    shown = gradients(*arrays)
    assert_near(shown[0] if isinstance(shown, tuple) else shown, expected, 1e-12)
    assert not expected[~MASK].any()


@every_call
@pytest.mark.parametrize("mode", [jacrev, jacfwd])
def test_third_derivatives_with_nan_in_the_tangents(name, mode):
    poison = with_nan(*ARRAYS)

    def function(t):
        if mode is jacfwd:
            arrays = (x * (1 + t * x.cos()) for x in poison)
        else:
            arrays = with_nan(*(x * (1 + t * x.cos()) for x in ARRAYS))
        return CALLS[name](*arrays, eps_sq=0.7, normalize=True).square().sum()

    second, t = mode(mode(function)), torch.tensor(0.0).double()
    assert_near(mode(second)(t), (second(t + 1e-5) - second(t - 1e-5)) / 2e-5, 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_normalize_is_f_normalize_and_makes_no_copy(dtype, monkeypatch):
    calls, real = [], native.rates
    monkeypatch.setattr(native, "rates", lambda *a: calls.append(a[1]) or real(*a))
    Z, y = (5 * randn(2, 7, 3)).to(dtype), Y[0].clamp(0)
    oracle.assert_agrees(
        lambda Z: MCR2Loss(eps_sq=0.5, normalize=True)(Z, y),
        lambda Z: -oracle.reduction(torch.nn.functional.normalize(Z, dim=-1), y, K, 0.5).mean(),
        Z,
    )
    assert [request.rows1.data_ptr() for request in calls] == [Z.data_ptr()]


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("name", ["class_rates", "ctrl_objective"])
def test_second_derivatives_of_hard_labels_need_no_plain_operations(name, backend, monkeypatch):
    def function(Z):
        options = {"eps_sq": 0.5, "normalize": True, "backend": backend}
        return CALLS[name](Z, *ARRAYS[1:], **options).square().sum()

    monkeypatch.delattr(derivatives, "curvature")
    Z, V = inputs()[0], ARRAYS[1]
    expected = (grad(function)(Z + 1e-6 * V) - grad(function)(Z - 1e-6 * V)) / 2e-6
    (gradient,) = torch.autograd.grad(function(Z), Z, create_graph=True)
    assert_near(torch.autograd.grad(gradient, Z, V)[0], expected, 1e-7)
    assert_near(jvp(grad(function), (Z,), (V,))[1], expected, 1e-7)


def test_the_losses_and_their_parts_are_those_of_the_kept_rows():
    Z, W, M = with_nan(*ARRAYS)
    options = {"eps_sq": 0.5, "normalize": True}
    units = [torch.nn.functional.normalize(x, dim=-1) for x in (Z, W)]
    U, V = ([x[b][m[b] == 1] for b in range(3)] for x, m in zip(units, (MASK, OTHER), strict=True))
    y, v = ([Y[b][m[b] == 1] for b in range(3)] for m in (MASK, OTHER))

    def stacked(rate, *lists):
        """The empty entry gives 0."""
        return torch.stack(
            [*(rate(*x, 0.5) for x in list(zip(*lists, strict=True))[:2]), Z.new_zeros(())]
        )

    rates, reductions = stacked(oracle.rate, U), stacked(oracle.reduction, U, y, [K] * 3)
    loss = TotalCodingRateLoss(balance=True, **options)(Z, mask=MASK)
    assert_near(loss, -(rates[0] * (1 / 6 + 1 / 3) + rates[1] * (1 / 2 + 1 / 3)) / 3, 1e-7)
    loss, parts = MCR2Loss(**options)(Z, Y, mask=MASK.long(), return_parts=True)
    assert_near(loss, -reductions.mean(), 1e-9)
    assert_near(parts["compression"], rates - reductions, 1e-9)
    parts = MCR2Loss(**options)(Z, membership=M, mask=MASK, return_parts=True)[1]
    soft = [M[b][MASK[b]] for b in range(3)]
    assert_near(parts["compression"], stacked(oracle.soft_compression, U, soft), 1e-9)
    loss, parts = CTRLLoss(**options)(Z, W, Y, mask=MASK, mask_hat=OTHER, return_parts=True)
    assert_near(parts["reduction"], reductions, 1e-9)
    assert_near(parts["reduction_hat"], stacked(oracle.reduction, V, v, [K] * 3), 1e-9)
    assert_near(
        parts["distance"], cf.rate_distance(Z, W, Y, mask1=MASK, mask2=OTHER, **options), 1e-9
    )
    assert_near(
        loss, -(parts["reduction"] + parts["reduction_hat"] + parts["distance"]).mean(), 1e-9
    )


def test_vmap_over_masks_of_a_hessian_product():
    def product(mask):
        gradient = grad(lambda Z: cf.coding_rate(Z, mask=mask, normalize=True, eps_sq=0.5).sum())
        return jvp(gradient, (ARRAYS[0],), (ARRAYS[1],))

    for found, *expected in zip(torch.vmap(product)(MASK), *map(product, MASK), strict=True):
        assert_near(found, torch.stack(expected), 1e-12)


class Penalised(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = CTRLLoss(eps_sq=0.5, n_classes=K, normalize=True)

    def forward(self, Z, W, mask):
        loss, parts = self.loss(Z, W, Y, mask=mask, mask_hat=OTHER, return_parts=True)
        options = {"mask": mask, "normalize": True, "eps_sq": 0.5, "return_grad": True}
        penalty = cf.coding_rate(Z, **options)[1].square().sum()
        S = W[0, 1:6].T @ W[0, 1:6]
        penalty = penalty + cf.logdet(S, return_grad=True)[1].square().sum()
        return loss + parts["distance"].sum() + penalty


def exported(module):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (*ARRAYS[:2], OTHER == 1)), file)
    return torch.export.load(file).module()


@pytest.mark.parametrize("compiles", [True, False], ids=["compile", "export"])
def test_a_recorded_graph_follows_a_new_mask(compiles):
    module = Penalised()
    graph = (
        torch.compile(module, fullgraph=True, backend="aot_eager") if compiles else exported(module)
    )
    for mask in (MASK, MASK & (OTHER == 1)):
        found, expected = (
            differentiate(lambda Z, W, f=f, m=mask: f(Z, W, m), *with_nan(*ARRAYS)[:2])
            for f in (graph, module)
        )
        for ours, theirs in zip(found, expected, strict=True):
            assert_near(ours, theirs, 1e-12)


def test_a_second_derivative_never_reads_a_changed_mask():
    Z, mask = inputs()[0], MASK.clone()
    value = cf.coding_rate(Z, mask=mask, eps_sq=0.5).sum()
    mask.fill_(True)
    (gradient,) = torch.autograd.grad(value, Z, create_graph=True)
    assert not gradient[~MASK].any()
    with pytest.raises(TypeError, match="changed in place"):
        gradient.norm().backward()


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_advice_for_a_nested_tensor_works(layout):
    pieces = [randn(5, 3), randn(2, 3, seed=1)]
    Z = torch.nested.nested_tensor(pieces, layout=layout)
    for call in (TotalCodingRateLoss(eps_sq=0.5), lambda Z: cf.coding_rate(Z, eps_sq=0.5)):
        with pytest.raises(TypeError, match=r"Z\.to_padded_tensor\(0\), and a mask="):
            call(Z)
    mask = torch.arange(5) < torch.tensor([[5], [2]])
    found = cf.coding_rate(Z.to_padded_tensor(0), mask=mask, eps_sq=0.5)
    assert_near(found, torch.stack([oracle.rate(x, 0.5) for x in pieces]), 1e-5)


def test_a_float_mask_is_refused_and_one_from_numpy_is_moved():
    with pytest.raises(TypeError, match="mask must hold booleans"):
        cf.coding_rate(ARRAYS[0], mask=MASK.float(), eps_sq=1)
    found = cf.coding_rate(ARRAYS[0], mask=MASK.numpy(), eps_sq=1)
    assert_near(found, cf.coding_rate(ARRAYS[0], mask=MASK.to(torch.uint8), eps_sq=1), 0)
