"""Forward mode and higher derivatives in JAX, against finite differences."""

import functools

import numpy as np
import pytest
from jax_cases import ARRAYS, DIRECTIONS, RATES, K, Y, jax, jit, jnp, squared

import ctrlfast as cf
from ctrlfast._rates import derivatives
from svd_oracle import assert_close, low_rank

from ctrlfast._rates.jax import rules  # isort: skip
from ctrlfast.jax import ctrl_loss, mcr2_loss, total_coding_rate_loss  # isort: skip


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True):
        yield


def assert_right_tangents(function):
    """Along all four arrays at once."""
    with_tangents = jit(lambda *arrays: jax.jvp(function, arrays, tuple(DIRECTIONS)))
    (ahead, _), (behind, _), (_, tangents) = (
        with_tangents(*(x + h * v for x, v in zip(ARRAYS, DIRECTIONS, strict=True)))
        for h in (1e-6, -1e-6, 0)
    )
    slopes = jax.tree.map(lambda a, b: (np.asarray(a) - np.asarray(b)) / 2e-6, ahead, behind)
    assert_close(tangents, slopes, 1e-6)


# The Hessian's test covers the rate reduction.
@pytest.mark.parametrize("name", [name for name in RATES if name != "rate_reduction"])
def test_tangents_of_each_rate_and_its_gradient(name):
    assert_right_tangents(jax.value_and_grad(squared(RATES[name], "native"), (0, 1, 2, 3)))


def test_tangents_of_the_losses_whose_parts_are_constants():
    def losses(Z, W, M, eps_sq):
        return (
            mcr2_loss(Z, membership=M, eps_sq=eps_sq, expansion_scale=2.0),
            ctrl_loss(Z, W, Y, n_classes=K, eps_sq=eps_sq, distance_weight=3.0),
            total_coding_rate_loss(Z, eps_sq=eps_sq, balance=True),
        )

    assert_right_tangents(losses)
    parts = jax.grad(lambda Z: mcr2_loss(Z, Y, eps_sq=0.5, return_parts=True)[1]["rate"].sum())
    assert not jit(parts)(ARRAYS[0]).any()


def slope(function, Z, V, step=1e-6):
    return (np.asarray(function(Z + step * V)) - np.asarray(function(Z - step * V))) / (2 * step)


def reduction_gradient(Z, **options):
    return cf.rate_reduction(Z, return_grad=True, backend="reference", **options)[1]


def test_the_hessian_of_a_loss():
    Z = ARRAYS[0][0]
    hessian = jit(jax.hessian(functools.partial(mcr2_loss, y=Y, eps_sq=0.5)))(Z)
    gradient = functools.partial(reduction_gradient, y=Y, eps_sq=0.5)
    columns = slope(gradient, Z, np.eye(Z.size).reshape(-1, *Z.shape))
    assert_close(hessian, -columns.reshape(hessian.shape), 1e-7)


def assert_right_penalty_gradient(function):
    Z, V = ARRAYS[0][0], DIRECTIONS[0][0]
    penalty = jit(jax.value_and_grad(lambda Z: (jax.grad(function)(Z) ** 2).sum()))
    assert_close(np.vdot(penalty(Z)[1], V), slope(lambda Z: penalty(Z)[0], Z, V), 1e-6)


def test_a_gradient_penalty_through_scan():
    """The rows change in the loop and ε² does not, so scan splits the call's inputs."""
    steps = jnp.array([0.3, 2.0])
    assert_right_penalty_gradient(
        lambda Z: jax.lax.map(lambda step: cf.coding_rate(Z * step, eps_sq=0.5), steps).sum()
    )


def test_a_third_derivative():
    """A penalty on a layer that is itself a gradient step."""
    assert_right_penalty_gradient(
        lambda Z: ((Z + cf.coding_rate(Z, eps_sq=0.5, return_grad=True)[1]) ** 3).sum()
    )


@pytest.mark.parametrize("wide", [False, True])
def test_float32_curvature_is_finite_on_collapsed_rows(wide, monkeypatch):
    """Rank one at three scales, and zero. One class is empty, and soft ones go two at a time."""
    monkeypatch.setattr(derivatives, "_BLOCK_ENTRIES", 2 * 4 * (7 + 3) * 3)
    Z = low_rank(np.random.default_rng(0), 7, 12 if wide else 3, 1, 1)
    # The kernels' product ends where their gradient does, past an eigenvalue of 1e11.
    Z = np.float32([0, 1, 1e2, 5e3 if wide else 1e5])[:, None, None] * Z
    V, y = np.random.default_rng(1).normal(size=Z.shape), Y % 2
    classes = {"y": y} if wide else {"membership": np.eye(3)[y]}
    rate = functools.partial(cf.rate_reduction, **classes, n_classes=3, eps_sq=0.01)
    with jax.enable_x64(False):
        gradients = jax.grad(lambda Z: rate(Z).sum())
        found = jit(lambda Z, V: jax.jvp(gradients, (Z,), (V,))[1])(Z, V)
    assert np.isfinite(found).all()
    gradient = functools.partial(reduction_gradient, y=y, eps_sq=0.01)
    assert_close(found[1], slope(gradient, Z[1].astype(float), V[1]), 1e-3)


def test_soft_class_rates_go_back_a_few_classes_at_a_time(monkeypatch):
    Z, V = ARRAYS[0][0], DIRECTIONS[0][0]
    M = np.random.default_rng(0).uniform(size=(7, 5))
    monkeypatch.setitem(rules._BLOCK_ENTRIES, jax.default_backend(), 2 * Z.size)

    def weighted(Z):
        return cf.class_rates(Z, membership=M, eps_sq=0.5) @ np.arange(5.0)

    step = jit(jax.grad(weighted)).lower(Z)
    assert "<2x7x3" in step.as_text()
    assert "<5x7x3" not in step.as_text()
    assert_close(np.vdot(step.compile()(Z), V), slope(weighted, Z, V), 1e-7)


def test_first_order_calls_are_one_kernel_call():
    def program(function):
        return jax.jit(function).lower(ARRAYS[0][0]).as_text()

    rate = functools.partial(cf.rate_reduction, y=Y, eps_sq=0.5)
    returned = jax.grad(functools.partial(rate, return_grad=True), has_aux=True)
    for function in (jax.value_and_grad(rate), returned):
        assert program(function).count("custom_call") == 1
    assert "gradient1" not in program(rate)
