"""The rates and the losses on JAX arrays, against NumPy and finite differences."""

import functools
import os
import subprocess
import sys

import numpy as np
import pytest
from jax_cases import ARRAYS, DIRECTIONS, RATES, K, Y, jax, jit, jnp, squared

import ctrlfast as cf
from svd_oracle import assert_close

from ctrlfast._rates.jax import ffi  # isort: skip
from ctrlfast.jax import ctrl_loss, mcr2_loss, total_coding_rate_loss  # isort: skip


def assert_right_slopes(rate, gradients, arrays, tolerance):
    function = squared(rate, "reference")
    for i, (gradient, direction) in enumerate(zip(gradients, DIRECTIONS, strict=True)):
        ends = [[*arrays[:i], arrays[i] + h * direction, *arrays[i + 1 :]] for h in (1e-5, -1e-5)]
        slope = (function(*ends[0]) - function(*ends[1])) / 2e-5
        assert_close(np.vdot(np.asarray(gradient), direction), slope, tolerance)


@pytest.mark.parametrize("rate", RATES.values(), ids=RATES)
def test_jit_of_vmap_of_grad(rate):
    function = jax.value_and_grad(squared(rate, "native"), (0, 1, 2, 3))
    Z, W, M, eps_sq = ARRAYS
    mapped = jit(jax.vmap(function, (1, None, 0, None)))
    values, gradients = mapped(np.stack([2 * Z, Z], 1), W, np.stack([M**2, M]), eps_sq)
    assert values.dtype == jnp.float32
    assert_close(values[0], squared(rate, "reference")(2 * Z, W, M**2, eps_sq), 1e-4)
    assert_right_slopes(rate, [x[1] for x in gradients], ARRAYS, 1e-3)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("name", ["soft_class_rates", "ctrl_objective", "rate_from_moment"])
def test_float64_outside_jit(name, backend):
    with jax.enable_x64(True):
        function = jax.value_and_grad(squared(RATES[name], backend), (0, 1, 2, 3))
        value, gradients = function(*map(jnp.asarray, ARRAYS))
        assert isinstance(value, jax.Array)
        assert value.dtype == jnp.float64
        assert_close(value, squared(RATES[name], "reference")(*ARRAYS), 1e-9)
        assert_right_slopes(RATES[name], gradients, ARRAYS, 1e-6)


def test_vmap_over_labels_inside_vmap_over_eps_sq():
    Z, labels, scales = ARRAYS[0], np.stack([Y, Y[::-1], Y % 2]), np.array([0.5, 2.0])

    def rates(Z, y, eps_sq):
        return cf.class_rates(Z, y, n_classes=K, eps_sq=eps_sq)

    mapped = jax.vmap(jax.vmap(rates, (None, 0, None)), (None, None, 0))
    expected = [[rates(Z, y, eps_sq) for y in labels] for eps_sq in scales]
    assert_close(mapped(jnp.asarray(Z), labels, scales), expected, 1e-4)


def test_grad_around_vmap_scan_and_checkpoint():
    Z = jnp.asarray(ARRAYS[0])
    rate = functools.partial(cf.coding_rate, eps_sq=0.5)
    _, expected = rate(ARRAYS[0], return_grad=True)
    assert_close(jax.grad(lambda Z: jax.vmap(rate)(Z).sum())(Z), expected, 1e-3)
    assert_close(jax.grad(lambda Z: jax.lax.map(jax.checkpoint(rate), Z).sum())(Z), expected, 1e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_reaches_the_kernels_as_it_is(dtype):
    noise = np.random.default_rng(0).normal(size=(64, 256))
    Z = jnp.asarray(np.ones(256) / 16 + 1e-3 * noise, dtype)
    value, gradient = jax.value_and_grad(lambda Z: cf.coding_rate(Z, eps_sq=0.05))(Z)
    assert (value.dtype, gradient.dtype) == (jnp.float32, Z.dtype)
    expected = cf.coding_rate(
        np.asarray(Z, float), eps_sq=0.05, return_grad=True, backend="reference"
    )
    assert_close(value, expected[0], 1e-4)
    assert_close(gradient, expected[1], 5e-3)
    assert "convert" not in jit(functools.partial(cf.coding_rate, eps_sq=0.05)).lower(Z).as_text()


def test_a_nan_spoils_its_own_entry_under_vmap():
    Z = jnp.asarray(ARRAYS[0]).at[1, 0, 0].set(jnp.nan)
    values, gradients = jax.vmap(jax.value_and_grad(lambda Z: cf.coding_rate(Z, eps_sq=0.5)))(Z)
    assert np.isnan(values).tolist() == [False, True]
    assert np.isfinite(gradients[0]).all()
    assert np.isnan(gradients[1]).all()


def test_a_new_eps_sq_compiles_nothing():
    Z = jnp.asarray(ARRAYS[0])
    cf.coding_rate(Z, eps_sq=0.5)
    with jax.no_tracing():
        value = cf.coding_rate(Z, eps_sq=0.25)
    assert_close(value, cf.coding_rate(ARRAYS[0], eps_sq=0.25), 1e-4)


def test_bad_input_names_its_cause():
    Z, y = jnp.asarray(ARRAYS[0]), jnp.asarray(Y)
    with pytest.raises(ValueError, match="pass n_classes"):
        jit(lambda y: cf.class_rates(Z, y, eps_sq=0.5))(y)
    for bad in (y, y + 0.5, Y + 2**32):
        with pytest.raises(ValueError, match="label outside"):
            cf.class_rates(Z, bad, n_classes=3, eps_sq=0.5)
    with pytest.raises(ValueError, match="membership"):
        cf.class_rates(Z, membership=-jnp.abs(Z), eps_sq=0.5)
    with pytest.raises(ValueError, match="eps_sq must be positive"):
        cf.coding_rate(Z, eps_sq=jnp.array(0.0))
    for unreal in (Z + 1j, jax.random.split(jax.random.key(0), (3, 2))):
        with pytest.raises(TypeError, match="real numbers"):
            cf.coding_rate(unreal, eps_sq=0.5)


def test_a_long_call_leaves_the_thread_that_waits_for_ctrl_c():
    """XLA hands a program to another thread if it counts 1,000 operations in it."""
    rate = jit(functools.partial(cf.coding_rate, eps_sq=0.5))
    long = rate.lower(jax.ShapeDtypeStruct((5000, 5000), np.float32)).compile()
    assert long.cost_analysis()["flops"] >= 1000 or jax.default_backend() != "cpu"


def test_a_bad_label_under_jit_names_its_cause():
    rate = jit(functools.partial(cf.class_rates, n_classes=3, eps_sq=0.5))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="label 3 at row 5"):
        rate(*jax.device_put((ARRAYS[0], Y), jax.devices("cpu")[0])).block_until_ready()


def test_the_losses_and_their_parts():
    Z, W, M, _ = ARRAYS
    options = {"eps_sq": 0.5, "return_parts": True}

    @jit
    def losses(Z, W, M, y):
        hard = functools.partial(mcr2_loss, n_classes=K, expansion_weight=2, **options)
        return (
            jax.value_and_grad(hard, has_aux=True)(Z, y),
            mcr2_loss(Z, membership=M, **options),
            total_coding_rate_loss(Z, balance=True, **options),
            ctrl_loss(Z, W, y, n_classes=K, **options),
        )

    (hard, gradient), soft, total, ctrl = losses(Z, W, M, np.stack([Y, Y]))
    rate, by_rate = cf.coding_rate(Z, eps_sq=0.5, return_grad=True)
    reduction, by_reduction = cf.rate_reduction(Z, Y, eps_sq=0.5, return_grad=True)
    assert_close(hard[0], -(rate + reduction).mean(), 1e-4)
    assert_close(gradient, -(by_rate + by_reduction) / 2, 1e-3)
    assert_close(hard[1]["compression"], rate - reduction, 1e-4)
    assert_close(
        soft[1]["compression"], rate - cf.rate_reduction(Z, membership=M, eps_sq=0.5), 1e-4
    )
    assert_close(total[0], -rate.mean() * (3 + 7) / (3 * 7), 1e-4)
    assert_close(ctrl[0], -cf.ctrl_objective(Z, W, Y, eps_sq=0.5).mean(), 1e-4)
    assert_close(ctrl[1]["distance"], cf.rate_distance(Z, W, Y, eps_sq=0.5), 1e-4)


def test_strict_promotion_and_numpy_constants():
    def loss(W, eps_sq):
        value, parts = ctrl_loss(W, 2 * W, Y, eps_sq=eps_sq, return_parts=True)
        return value + cf.rate_distance(ARRAYS[0], W, eps_sq=eps_sq).sum(), parts["distance"]

    step = jax.grad(loss, (0, 1), has_aux=True)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = jit(step)(jnp.asarray(ARRAYS[1], jnp.bfloat16), 0.5)
    assert_close(found, jit(step)(ARRAYS[1], 0.5), 2e-2)


def test_a_device_with_no_kernels_uses_the_reference(monkeypatch):
    monkeypatch.setattr(ffi, "_missing_kernels", lambda _: "there are no kernels for this XPU")
    Z = jnp.asarray(ARRAYS[0][:, :5], jnp.bfloat16)  # a shape that has no program yet
    with pytest.raises(RuntimeError, match="no kernels for this XPU"):
        cf.coding_rate(Z, eps_sq=0.5, backend="native")
    with pytest.warns(RuntimeWarning, match="no kernels for this XPU"):
        value = cf.coding_rate(Z, eps_sq=0.5)
    assert_close(value, cf.coding_rate(np.asarray(Z, float), eps_sq=0.5), 1e-4)


def test_rows_spread_over_two_devices():
    """In a new process, since the number of devices is fixed when JAX starts."""
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__], env=env, check=True)


def check_two_devices():
    Z, y, spec = ARRAYS[0].reshape(14, 3), np.tile(Y, 2), jax.P("rows")
    options = {"n_classes": K, "eps_sq": 0.5}
    expected, by_rows = cf.rate_reduction(Z, y, return_grad=True, **options)
    loss = functools.partial(mcr2_loss, return_parts=True, **options)
    rate = functools.partial(cf.rate_reduction, y=Y, **options)
    for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
        with jax.set_mesh(jax.make_mesh((2,), ("rows",), axis_types=(kind,))):
            sharded = jax.device_put((Z, y), spec)
            (value, _), gradient = jit(jax.value_and_grad(loss, has_aux=True))(*sharded)
            mapped = jit(jax.vmap(jax.value_and_grad(rate)))(jax.device_put(ARRAYS[0], spec))
        assert_close(mapped, rate(ARRAYS[0], return_grad=True), 1e-4)
        assert_close(value, -expected, 1e-4)
        assert_close(gradient, -by_rows, 1e-3)

    def mean_over_shards(eps_sq):
        def own_loss(Z, eps_sq):
            return jax.lax.pmean(mcr2_loss(Z, Y, n_classes=K, eps_sq=eps_sq), "rows")

        return jax.shard_map(own_loss, in_specs=(spec, jax.P()), out_specs=jax.P())(Z, eps_sq)

    expected = jax.value_and_grad(lambda e: mcr2_loss(ARRAYS[0], Y, n_classes=K, eps_sq=e))(0.5)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), axis_types=(kind,))):
        assert_close(jax.value_and_grad(mean_over_shards)(0.5), expected, 1e-4)


if __name__ == "__main__":
    check_two_devices()
