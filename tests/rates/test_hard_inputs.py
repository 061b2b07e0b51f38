"""Inputs from public reports against other coding-rate losses, each named for its report.

The reports of data parallelism are in test_torch_distributed.py, those of CUDA graphs in
test_torch_compile.py, and those of memory in test_loss_memory.py.
"""

import math

import pytest

import ctrlfast as cf

torch = pytest.importorskip("torch")

from torch.nn.functional import normalize  # noqa: E402

import loss_oracle as oracle  # noqa: E402
from loss_oracle import DEVICES, assert_agrees, assert_near, differentiate, randn  # noqa: E402

pytestmark = [
    pytest.mark.parametrize("device", DEVICES),
    pytest.mark.parametrize("backend", ["native", "reference"]),
]


def assert_right_rate(Z, eps_sq, backend):
    def rate(Z):
        return cf.coding_rate(Z, eps_sq=eps_sq, backend=backend)

    return assert_agrees(rate, lambda Z: oracle.rate(Z, eps_sq), Z)


def assert_right_classes(Z, y, k, eps_sq, backend):
    options = {"eps_sq": eps_sq, "n_classes": k, "backend": backend}
    assert_agrees(
        lambda Z: cf.rate_reduction(Z, y, **options), lambda Z: oracle.reduction(Z, y, k, eps_sq), Z
    )
    return assert_agrees(
        lambda Z: cf.class_rates(Z, y, **options), lambda Z: oracle.class_rates(Z, y, k, eps_sq), Z
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_simdino_19_and_43_nearly_collapsed_halves_under_autocast(dtype, device, backend):
    Z = normalize(oracle.unit_rows(1, 256) + 1e-3 * randn(64, 256, seed=1)).to(device, dtype)
    with torch.autocast(device, dtype):
        assert_near(assert_right_rate(Z, 0.05, backend), 4.90, 5e-3)
        assert_right_rate(Z.float(), 0.05, backend)
        _, unrounded = cf.coding_rate(Z, eps_sq=0.05, return_grad=True, backend=backend)
    _, expected = differentiate(lambda Z: 2 * oracle.rate(Z, 0.05), Z.cpu().double())
    assert_near(unrounded, expected, 1e-3)


def test_simdino_20_identical_rows(device, backend):
    Z = oracle.unit_rows(1, 256).repeat(78, 1).to(device)
    assert_near(assert_right_rate(Z, 0.05, backend), math.log1p(256 / 0.05) / 2, 1e-4)


def test_mcr2_1_classes_on_lines_and_planes_and_one_single_row(device, backend):
    y = torch.cat([oracle.labels(999, 9), torch.tensor([9])])
    coefficients = randn(1000, 2) * torch.stack([torch.ones(1000), y % 2], 1)
    Z = normalize(torch.einsum("ir,ird->id", coefficients, randn(10, 2, 128, seed=1)[y]))
    values = assert_right_classes(Z.to(device), y, 10, 0.01, backend)
    assert_near(values[9], math.log1p(128 / 0.01) / 2, 1e-4)


def test_mcr2_10_long_rows_of_rank_three(device, backend):
    Z = 1000 * normalize(randn(100, 3) @ randn(3, 128, seed=1)).to(device)
    assert_near(assert_right_rate(Z, 0.5, backend), 27.4, 5e-3)


def test_ma_lab_1_zeros_and_tiny_rows(device, backend):
    zeros = torch.zeros(100, 128, device=device)
    results = differentiate(lambda Z: cf.coding_rate(Z, eps_sq=0.5, backend=backend), zeros)
    assert all((x == 0).all() for x in results)
    tiny = 1e-5 * oracle.unit_rows(100, 128).to(device)
    assert_near(assert_right_rate(tiny, 0.5, backend), 1.28e-8, 1e-4)


def test_mcr2_7_one_class_holds_most_rows(device, backend):
    y = oracle.labels(200_000, 100).sub(89).clamp(min=0)
    Z = oracle.unit_rows(200_000, 32).to(device)
    assert_agrees(
        lambda Z: cf.class_rates(Z, y, eps_sq=0.5, backend=backend),
        lambda Z: oracle.class_rates(Z, y, 11, 0.5),
        Z,
    )


def test_redunet_2_many_small_classes_of_wide_rows(device, backend):
    Z = oracle.unit_rows(200, 2048).to(device)
    assert_right_classes(Z, torch.arange(200) % 100, 100, 0.5, backend)


@pytest.mark.parametrize(
    "layout",
    [lambda Z: Z.mT.contiguous().mT, lambda Z: Z.repeat_interleave(2, -1)[..., 1::2]],
    ids=["transposed", "sliced"],
)
def test_pytorch_144060_strided_rows_and_a_cotangent_of_stride_zero(layout, device, backend):
    Z, y = randn(2, 8, 4).to(device), torch.arange(8) % 3
    for rate in (cf.coding_rate, lambda Z, **options: cf.class_rates(Z, y, **options)):
        strided = layout(Z).requires_grad_()
        value = rate(strided, eps_sq=0.5, backend=backend)
        value.sum().backward()
        expected, gradient = rate(Z, eps_sq=0.5, backend=backend, return_grad=True)
        assert not strided.is_contiguous()
        assert_near(value, expected, 1e-6)
        assert_near(strided.grad, gradient, 1e-6)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_pytorch_173638_and_182965_one_bad_entry(compiled, device, backend):
    clean, y = randn(4, 32, 16).to(device), (torch.arange(32) % 3).to(device)

    def rates(Z):
        options = {"eps_sq": 0.5, "backend": backend}
        by_class = cf.class_rates(Z, y, n_classes=3, **options)
        return torch.cat([cf.coding_rate(Z, **options)[:, None], by_class], 1)

    function = torch.compile(rates, fullgraph=True, backend="aot_eager") if compiled else rates
    for bad in (math.nan, math.inf, -math.inf):
        Z = clean.clone()
        Z[2, 5, 7] = bad
        results = zip(differentiate(function, Z), differentiate(rates, clean), strict=True)
        for ours, expected in results:
            assert ours[2].isnan().all()
            assert_near(ours[[0, 1, 3]], expected[[0, 1, 3]], 1e-6)


def test_ldr_and_redunet_absent_classes(device, backend):
    Z, y = oracle.unit_rows(50, 40).to(device), 3 * oracle.labels(50, 2)
    assert (assert_right_classes(Z, y, 5, 0.5, backend)[[1, 2, 4]] == 0).all()
    options = {"eps_sq": 0.5, "backend": backend}
    padded = cf.ctrl_objective(Z, Z.flip(1), y, n_classes=5, **options)
    assert_near(padded, cf.ctrl_objective(Z, Z.flip(1), y // 3, **options), 1e-6)


def soft_weights(dtype):
    """Columns of mass 0, 1e-12, 0.5, and the rest of 64."""
    light = randn(64, 3, dtype=dtype).softmax(0) * torch.tensor([0, 1e-12, 0.5], dtype=dtype)
    return torch.cat([light, 1 - light.sum(1, keepdim=True)], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nmce_and_cpp_masses_near_zero(dtype, device, backend):
    Z, soft = oracle.unit_rows(64, 16, dtype=dtype).to(device), soft_weights(dtype).to(device)
    options, tolerance = {"eps_sq": 0.5, "backend": backend}, 1e-3 if Z.itemsize == 4 else 1e-9
    pairs = [
        (cf.rate_reduction, lambda Z, M: oracle.rate(Z, 0.5) - oracle.soft_compression(Z, M, 0.5)),
        (cf.class_rates, lambda Z, M: oracle.soft_class_rates(Z, M, 0.5)),
    ]
    for rate, formula in pairs:
        value, (by_rows, by_weight) = rate(Z, membership=soft, return_grad=True, **options)
        doubles = [x.cpu().double().requires_grad_() for x in (Z.detach(), soft[:, 1:])]
        expected = formula(*doubles)
        gradients = torch.autograd.grad(expected.sum(), doubles)
        assert_near(value[1:] if value.ndim else value, expected, tolerance / 10)
        assert_near(by_rows, gradients[0], tolerance)
        assert (by_weight[:, 0] == 0).all()
        for j in range(3):
            assert_near(by_weight[:, 1 + j], gradients[1][:, j], tolerance)


def test_the_membership_gradient_by_its_formula_and_by_finite_differences(device, backend):
    Z, soft = oracle.unit_rows(64, 16).double(), soft_weights(torch.float64)[:, 2:]
    options = {"eps_sq": 0.5, "backend": backend}

    def reduction(soft):
        return cf.rate_reduction(Z.to(device), membership=soft.to(device), **options)

    _, gradient = differentiate(lambda soft: -2 * reduction(soft), soft)
    for j, weights in enumerate(soft.T):
        A = torch.eye(16) + 16 / (0.5 * weights.sum()) * Z.T @ (weights[:, None] * Z)
        forms = (Z @ A.inverse() * Z).sum(1)
        formula = (A.logdet() + 16 / 0.5 * forms - 16 + A.inverse().trace()) / (2 * 64)
        assert_near(gradient[:, j], formula, 1e-9)
    assert torch.autograd.gradcheck(reduction, soft.clone().requires_grad_(), fast_mode=True)
