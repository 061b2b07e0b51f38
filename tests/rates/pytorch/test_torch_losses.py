"""The loss modules, and the formula of each project that docs/migration.md lists."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest

import ctrlfast as cf

torch = pytest.importorskip("torch")

import loss_oracle as oracle  # noqa: E402
from ctrlfast._rates import native  # noqa: E402
from ctrlfast.torch import CTRLLoss, MCR2Loss, TotalCodingRateLoss  # noqa: E402
from loss_oracle import assert_agrees, assert_near, labels, randn, unit_rows  # noqa: E402

N, D, K = 40, 12, 4
Z, Z_HAT, VIEWS = unit_rows(N, D), unit_rows(N, D, seed=1), unit_rows(3, N, D, seed=2)
Y = labels(N, K)
SOFT = randn(N, K, seed=3).softmax(-1)


def unit(Z):
    return torch.nn.functional.normalize(Z, dim=-1)


def test_ryanchankh_mcr2():
    gam1, gam2, eps = 1.5, 0.7, 0.5

    def formula(Z):
        expansion = torch.logdet(torch.eye(D) + gam1 * D / (N * eps) * Z.T @ Z) / 2
        return -gam2 * expansion + oracle.compression(Z, Y, K, eps)

    loss = MCR2Loss(eps_sq=eps, expansion_scale=gam1, expansion_weight=gam2, normalize=True)
    assert_agrees(lambda Z: loss(Z, Y), lambda Z: formula(unit(Z)), 3 * Z)


def test_ldr():
    gam1, gam2, gam3, eps = 1.5, 0.7, 2.0, 0.5

    def formula(Z, W):
        reductions = gam1 * oracle.reduction(Z, Y, K, eps) + gam2 * oracle.reduction(W, Y, K, eps)
        return -(reductions + gam3 * oracle.distance(Z, W, Y, K, eps))

    loss = CTRLLoss(
        eps_sq=eps,
        reduction_weight=gam1,
        reduction_hat_weight=gam2,
        distance_weight=gam3,
        normalize=True,
    )
    assert_agrees(lambda Z, W: loss(Z, W, Y), lambda Z, W: formula(unit(Z), unit(W)), 3 * Z, Z_HAT)


def test_pypi_mcr2():
    pytest.importorskip("mcr2")
    from mcr2.losses.ctrl import supervised_ctrl_loss
    from mcr2.losses.mcr2 import supervised_mcr2_loss

    eps, one_hot = 0.6, torch.nn.functional.one_hot(Y).float()
    assert_agrees(
        lambda Z: -MCR2Loss(eps_sq=eps**2)(Z, Y),
        lambda Z: supervised_mcr2_loss(Z.float(), one_hot, eps),
        Z,
    )
    assert_agrees(
        lambda Z, W: -CTRLLoss(eps_sq=eps**2)(Z, W, Y),
        lambda Z, W: supervised_ctrl_loss(Z.float(), W.float(), one_hot, eps),
        Z,
        Z_HAT,
    )


def test_emp_ssl():
    def formula(views):
        return -sum(oracle.rate(unit(view), 0.2) for view in views) / len(views)

    assert_agrees(TotalCodingRateLoss(eps_sq=0.2, normalize=True), formula, 3 * VIEWS)


@pytest.mark.parametrize("k", [K, N], ids=["nmce", "cpp"])
def test_nmce_and_cpp(k):
    gamma, eps = 0.8, 0.1
    loss = MCR2Loss(eps_sq=eps, compression_weight=gamma, normalize=True)
    assert_agrees(
        lambda Z, M: loss(Z, membership=M),
        lambda Z, M: -oracle.rate(unit(Z), eps) + gamma * oracle.soft_compression(unit(Z), M, eps),
        3 * Z,
        randn(N, k).softmax(-1),
    )


def test_simdino():
    loss = TotalCodingRateLoss(eps_sq=torch.tensor(1.0), balance=True, normalize=True)
    for eps in (0.5, 0.05):
        loss.eps_sq.fill_(eps)
        assert_agrees(
            loss, lambda Z, e=eps: -oracle.rate(unit(Z), e).mean() * (D + N) / (D * N), VIEWS
        )


def test_transrate():
    eps, features = 1e-4, (Z + 3).double()

    def rate(Z):
        return torch.logdet(torch.eye(D) + Z.T @ Z / (len(Z) * eps)) / 2

    centred = features - features.mean(0)
    formula = rate(centred) - sum((j == Y).sum() * rate(centred[j == Y]) for j in range(K)) / N
    moments = cf.ClassMoments(K, center=True)
    for chunk, y in zip(features.split(16), Y.split(16), strict=True):
        moments.update(chunk, y)
    assert_near(moments.rate_reduction(eps_sq=eps * D), formula, 1e-9)
    assert_near(cf.rate_reduction(centred, Y, eps_sq=eps * D), formula, 1e-9)


@pytest.mark.parametrize(
    ("rank", "norm", "eps_sq", "autocast"),
    [(1, 1, 0.01, True), (1, 1, 1e-6, False), (2, 1e3, 0.5, False)],
)
def test_where_the_usual_code_fails(rank, norm, eps_sq, autocast):
    rows = norm * unit(randn(256, rank) @ randn(rank, 128, seed=1))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        shifted = torch.eye(128) + 0.5 / eps_sq * (rows.T @ rows).float()
        ours = cf.coding_rate(rows, eps_sq=eps_sq)
    exact = oracle.rate(rows.double(), eps_sq)
    assert_near(ours, exact, 1e-4)
    assert torch.linalg.cholesky_ex(shifted).info > 0
    assert not torch.isclose(torch.logdet(shifted).double() / 2, exact, rtol=0.1)


def test_where_f_normalize_fails():
    half = Z.half().index_fill(0, torch.tensor(0), 0)
    assert unit(half).isnan().any()
    assert not unit(1e25 * Z).any()
    for rows in (half, 1e25 * Z):
        exact = oracle.rate(unit(rows.double()), 0.5)
        assert_near(cf.coding_rate(rows, eps_sq=0.5, normalize=True), exact, 1e-4)


def parts_from_one_pass(monkeypatch, loss, *inputs, **named):
    calls, real = [], native.rates
    monkeypatch.setattr(native, "rates", lambda *a: calls.append(a) or real(*a))
    first = inputs[0].clone().requires_grad_()
    value, parts = loss(first, *inputs[1:], **named, return_parts=True)
    value.backward()
    assert len(calls) == 1
    assert torch.equal(value, loss(*inputs, **named))
    assert not any(part.requires_grad for part in parts.values())
    return parts


def assert_parts(parts, **expected):
    assert parts.keys() == expected.keys()
    for name, value in expected.items():
        assert_near(parts[name], value, 1e-4)


def test_parts_of_mcr2(monkeypatch):
    loss = MCR2Loss(eps_sq=0.5, n_classes=K + 1, expansion_scale=2, compression_weight=0)
    assert_parts(
        parts_from_one_pass(monkeypatch, loss, VIEWS, Y),
        rate=oracle.rate(VIEWS, 0.25),
        class_rates=oracle.class_rates(VIEWS, Y, K + 1, 0.5),
        compression=oracle.compression(VIEWS, Y, K, 0.5),
    )


def test_parts_of_mcr2_with_a_membership(monkeypatch):
    soft = (SOFT / 2).requires_grad_()
    assert_parts(
        parts_from_one_pass(monkeypatch, MCR2Loss(eps_sq=0.5), Z, membership=soft),
        rate=oracle.rate(Z, 0.5),
        class_rates=oracle.soft_class_rates(Z, soft, 0.5),
        compression=oracle.soft_compression(Z, soft, 0.5),
    )


def test_parts_of_the_total_coding_rate(monkeypatch):
    parts = parts_from_one_pass(monkeypatch, TotalCodingRateLoss(eps_sq=0.5, weight=3), VIEWS)
    assert_parts(parts, rate=oracle.rate(VIEWS, 0.5))


def test_parts_of_ctrl(monkeypatch):
    assert_parts(
        parts_from_one_pass(monkeypatch, CTRLLoss(eps_sq=0.5, distance_weight=2), Z, Z_HAT, Y),
        rate=oracle.rate(Z, 0.5),
        rate_hat=oracle.rate(Z_HAT, 0.5),
        class_rates=oracle.class_rates(Z, Y, K, 0.5),
        class_rates_hat=oracle.class_rates(Z_HAT, Y, K, 0.5),
        reduction=oracle.reduction(Z, Y, K, 0.5),
        reduction_hat=oracle.reduction(Z_HAT, Y, K, 0.5),
        distance=oracle.distance(Z, Z_HAT, Y, K, 0.5),
    )


def test_ctrl_without_labels_is_the_distance():
    assert_agrees(
        CTRLLoss(eps_sq=0.5), lambda Z, W: -oracle.distance(Z, W, 0 * Y, 1, 0.5), Z, Z_HAT
    )


def test_a_loss_has_no_state_and_can_be_copied():
    loss = MCR2Loss(eps_sq=torch.tensor(0.3), expansion_weight=2.0)
    assert not loss.state_dict()
    assert "expansion_weight=2.0" in repr(loss)
    for other in (copy.deepcopy(loss).half(), pickle.loads(pickle.dumps(loss))):
        assert torch.equal(other(Z, Y), loss(Z, Y))


def test_eps_sq_can_be_a_parameter():
    loss = TotalCodingRateLoss(eps_sq=torch.nn.Parameter(torch.tensor(0.5)))
    loss(Z.bfloat16()).backward()
    (parameter,) = loss.parameters()
    _, expected = oracle.differentiate(
        lambda e: -2 * oracle.rate(Z.bfloat16().double(), e), parameter.double()
    )
    assert_near(parameter.grad, expected, 1e-4)


def test_a_gradient_scaler_scales_before_rounding_to_half():
    half = (1e-3 * Z).half().requires_grad_()
    (1024 * TotalCodingRateLoss(eps_sq=1e4)(half)).backward()
    _, expected = oracle.differentiate(lambda Z: -2048 * oracle.rate(Z, 1e4), half.double())
    assert_near(half.grad, expected, 1e-2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MCR2Loss(eps_sq=0), ValueError, "eps_sq must be positive"),
        (lambda: MCR2Loss(eps_sq=1, n_classes=0), ValueError, "n_classes"),
        (lambda: MCR2Loss(eps_sq=1, group=True), TypeError, "group must be a process group"),
        (lambda: MCR2Loss(eps_sq=1)(Z), ValueError, "either labels y or soft weights"),
        (lambda: MCR2Loss(eps_sq=1)(Z.numpy(), Y), TypeError, "Z is a ndarray"),
        (lambda: MCR2Loss(eps_sq=1)(Z.T, Y), ValueError, "one label per row"),
        (lambda: MCR2Loss(eps_sq=1)(Z[:0], Y[:0]), ValueError, "at least one row"),
        (lambda: MCR2Loss(eps_sq=1, expansion_scale=0)(Z, Y), ValueError, "expansion_scale"),
        (lambda: TotalCodingRateLoss(eps_sq=1, weight=Z[0, 0])(Z), TypeError, "weight must be"),
        (lambda: CTRLLoss(eps_sq=1, distance_weight=torch.nan)(Z, Z), ValueError, "distance_w"),
        (lambda: CTRLLoss(eps_sq=1)(Z, Z[1:]), ValueError, "one shape"),
    ],
)
def test_bad_arguments_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_digits_example_reaches_95_percent():
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "digits_mcr2.py"))
    assert example["main"]() >= 0.95
