"""Forward mode and higher derivatives in JAX, against finite differences and plain slogdet."""

import functools

import numpy as np
import pytest
from jax_cases import ARRAYS, DIRECTIONS, RATES, K, Y, jax, jit, jnp, squared

import ctrlfast as cf
from svd_oracle import assert_close, low_rank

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


@pytest.mark.parametrize("rate", RATES.values(), ids=RATES)
def test_tangents_of_each_rate_and_its_gradient(rate):
    assert_right_tangents(jax.value_and_grad(squared(rate, "native"), (0, 1, 2, 3)))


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


def plain_rate(Z, weights):
    n, d = weights.sum(), Z.shape[-1]
    return jnp.linalg.slogdet(jnp.eye(d) + d / (n * 0.5) * (Z.T * weights) @ Z)[1] / 2


def test_the_hessian_of_a_loss_is_that_of_slogdet():
    def plain(Z):
        classes = [(j == Y).astype(float) for j in np.unique(Y)]
        return sum(w.mean() * plain_rate(Z, w) for w in classes) - 2 * plain_rate(Z, np.ones(7))

    ours = functools.partial(mcr2_loss, y=Y, eps_sq=0.5, expansion_weight=2.0)
    assert_close(*(jit(jax.hessian(f))(ARRAYS[0][0]) for f in (ours, plain)), 1e-10)


def test_reverse_mode_through_layers_unrolled_by_scan():
    """One rate does not depend on the loop, so scan moves it out."""

    def unrolled(rate, start):
        def layer(Z, step):
            return Z + step * jax.grad(rate)(Z), rate(start * step) + rate(start)

        return jax.lax.scan(layer, start, jnp.array([0.3, 0.2]))

    def penalty(rate, Z):
        return (jax.grad(lambda Z: sum(map(jnp.sum, unrolled(rate, Z))))(Z) ** 2).sum()

    rates = functools.partial(cf.coding_rate, eps_sq=0.5), lambda Z: plain_rate(Z, np.ones(7))
    found = [jit(jax.grad(functools.partial(penalty, rate)))(ARRAYS[0][0]) for rate in rates]
    assert_close(*found, 1e-9)


@pytest.mark.parametrize("wide", [False, True])
def test_curvature_is_finite_on_collapsed_rows(wide):
    """Rank one at three scales, and zero. One soft class is empty, and so is one hard class."""
    Z = low_rank(np.random.default_rng(0), 7, 12 if wide else 3, 1, 1)
    Z = np.float32([0, 1, 1e2, 1e5])[:, None, None] * Z
    M, V = np.eye(K, dtype=np.float32)[Y], np.random.default_rng(1).normal(size=Z.shape)

    def curvature(Z):
        options = {"n_classes": K, "eps_sq": 0.01, "return_grad": True}
        classes = {"y": Y} if wide else {"membership": M}
        rate = functools.partial(cf.rate_reduction, **classes, **options)
        return jax.tree.leaves(jax.jvp(rate, (Z,), (V.astype(Z.dtype),))[1][1])

    with jax.enable_x64(False):
        found = jit(curvature)(Z)
    assert all(np.isfinite(x).all() for x in found)
    assert_close(found[0][1], jit(curvature)(Z.astype(float))[0][1], 1e-3)


def test_first_order_calls_are_one_kernel_call():
    def program(function):
        return jax.jit(function).lower(ARRAYS[0][0]).as_text()

    rate = functools.partial(cf.rate_reduction, y=Y, eps_sq=0.5)
    returned = jax.grad(functools.partial(rate, return_grad=True), has_aux=True)
    for function in (jax.value_and_grad(rate), returned):
        assert program(function).count("custom_call") == 1
    assert "gradient1" not in program(rate)
