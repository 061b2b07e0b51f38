"""`mask=` and `normalize=True` in JAX, the Hessian's handler, and weights that keep changing."""

import functools

import numpy as np
import pytest
from jax_cases import jax, jit, jnp

import ctrlfast as cf
import padded
from padded import EPS_SQ, K
from svd_oracle import assert_close

from ctrlfast.jax import _losses, ctrl_loss, mcr2_loss, total_coding_rate_loss  # isort: skip

ROWS, Y, MASKS = padded.batch("ctrl_objective", 7, 3, np.float64)
# With NaN in the masked rows.
DIRECTIONS = [Z[..., ::-1] for Z in ROWS]
M = np.where(MASKS[0][..., None], np.random.default_rng(0).random((4, 7, 2)), np.nan)


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True), np.errstate(invalid="ignore"):
        yield


def objective(Z, W, y=Y, masks=MASKS, **options):
    options = {"n_classes": K, "eps_sq": EPS_SQ, "normalize": True} | options
    return cf.ctrl_objective(Z, W, y, mask=masks[0], mask_hat=masks[1], **options)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_every_mode_to_second_order_under_vmap(backend):
    @jax.vmap
    def derivatives(rows, directions, y, masks):
        def value(rows):
            return objective(*rows, y, masks, backend=backend)

        def slope(rows):
            return jax.jvp(value, [rows], [directions])[1]

        forward = jax.jvp(jax.grad(value), [rows], [directions])
        backward = jax.vjp(jax.grad(value), rows)[1](directions)[0]
        return value(rows), *map(tuple, (*forward, backward, jax.grad(slope)(rows)))

    masks = [MASKS[0], MASKS[1].astype(np.int32)]
    step = jit(derivatives).lower(ROWS, DIRECTIONS, Y, masks)
    assert "cholesky" not in step.as_text()
    assert ("ctrlfast_hessian_products" in step.as_text()) == (backend == "native")
    value, gradients, *products = step.compile()(ROWS, DIRECTIONS, Y, masks)
    call = "ctrl_objective", ROWS, Y, MASKS, True
    assert_close((value, gradients), padded.expected(*call), 1e-9)
    assert_close(products, (padded.expected_products(*call, DIRECTIONS),) * 3, 1e-7)


CALLS = {
    "hard": lambda Z, M, **o: cf.class_rates(Z, Y, n_classes=K, mask=MASKS[0], **o),
    "soft": lambda Z, M, **o: cf.class_rates(Z, membership=M, mask=MASKS[0], **o),
}


@pytest.mark.parametrize(
    ("name", "normalize"), [("hard", False), ("hard", True), ("soft", True)], ids=str
)
def test_second_derivatives_in_eps_sq(name, normalize):
    def loss(Z, M, eps_sq):
        value, gradients = CALLS[name](Z, M, eps_sq=eps_sq, normalize=normalize, return_grad=True)
        return (value**2).sum() + (jax.tree.leaves(gradients)[0] ** 2).sum()

    point, moves = (ROWS[0], M, np.array(0.7)), (DIRECTIONS[0], M[..., ::-1], np.array(1.0))
    gradients = jit(jax.grad(loss, (0, 1, 2)))(*point)
    for i, (gradient, move) in enumerate(zip(gradients, moves, strict=True)):
        ends = [[*point[:i], point[i] + h * move, *point[i + 1 :]] for h in (1e-6, -1e-6)]
        slope = (loss(*ends[0]) - loss(*ends[1])) / 2e-6
        assert_close(np.vdot(gradient, np.where(np.isfinite(move), move, 0)), slope, 1e-6)


def test_a_third_derivative():
    def second(t):
        def rate(t):
            Z = ROWS[0] + t * DIRECTIONS[0]
            return cf.rate_reduction(Z, Y, mask=MASKS[0], normalize=True, eps_sq=EPS_SQ).sum()

        return jax.jacfwd(jax.jacfwd(rate))(t)

    both = jit(lambda t: jax.jvp(second, [t], [1.0]))
    assert_close(both(0.0)[1], (both(1e-5)[0] - both(-1e-5)[0]) / 2e-5, 1e-6)


def test_the_losses_and_their_parts():
    options = {"eps_sq": EPS_SQ, "mask": MASKS[0], "normalize": True, "return_parts": True}

    @jit
    def losses(Z, W):
        return (
            total_coding_rate_loss(Z, balance=True, **options),
            mcr2_loss(Z, Y, **options),
            ctrl_loss(Z, W, Y, mask_hat=MASKS[1], **options),
        )

    def expected(name, *sources):
        return padded.expected(
            name, [ROWS[s] for s in sources], Y, [MASKS[s] for s in sources], True
        )[0]

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        total, mcr2, ctrl = losses(*ROWS)
    rates, reductions = expected("coding_rate", 0), expected("rate_reduction", 0)
    assert_close(total[0], -(rates * (1 / MASKS[0].sum(-1).clip(1) + 1 / 3)).mean(), 1e-9)
    assert_close((mcr2[0], mcr2[1]["compression"]), (-reductions.mean(), rates - reductions), 1e-9)
    assert_close(ctrl[0], -expected("ctrl_objective", 0, 1).mean(), 1e-9)
    assert_close(ctrl[1]["reduction_hat"], expected("rate_reduction", 1), 1e-9)
    assert_close(ctrl[1]["distance"], expected("rate_distance", 0, 1), 1e-9)


def test_the_gradient_of_a_loss_is_the_kernels_own_buffer():
    def loss(Z, mask):
        return total_coding_rate_loss(Z, mask=mask, normalize=True, eps_sq=EPS_SQ)

    program = jit(jax.value_and_grad(loss)).lower(ROWS[0], MASKS[0]).compile().as_text()
    made = [line for line in program.splitlines() if " = f64[4,7,3]" in line]
    assert made
    assert all("parameter(" in line or "get-tuple-element(" in line for line in made), made


def test_an_exported_penalty_with_symbolic_sizes():
    def penalty(Z, mask):
        gradient = cf.coding_rate(Z, mask=mask, normalize=True, eps_sq=EPS_SQ, return_grad=True)[1]
        return (gradient**2).sum()

    arrays = jnp.asarray(ROWS[0]), jnp.asarray(MASKS[0])
    types = jax.export.symbolic_args_specs(arrays, ("b, n, d", "b, n"))
    exported = jax.export.export(jax.jit(penalty), platforms=["cpu", "cuda"])(*types)
    loaded = jax.export.deserialize(exported.serialize(vjp_order=1))
    assert_close(jit(jax.grad(loaded.call))(*arrays), jit(jax.grad(penalty))(*arrays), 1e-12)


def test_bad_masks_and_masked_labels_outside_jit():
    Z, y, mask = map(jnp.asarray, (ROWS[0], Y, MASKS[0]))
    expected = cf.class_rates(ROWS[0], Y, mask=MASKS[0], eps_sq=1)
    assert_close(cf.class_rates(Z, y, mask=mask, eps_sq=1), expected, 1e-9)
    with jax.disable_jit():
        assert_close(cf.class_rates(Z, y, mask=mask, eps_sq=1), expected, 1e-9)
    with pytest.raises(ValueError, match="pass n_classes"):
        jit(lambda mask: cf.class_rates(Z, y, mask=mask, eps_sq=1))(mask)
    with pytest.raises(TypeError, match="mask must hold booleans"):
        cf.coding_rate(Z, mask=mask.astype(jnp.bfloat16), eps_sq=1)
    with pytest.raises(ValueError, match="other than 0 and 1"):
        cf.coding_rate(Z, mask=2 * mask, eps_sq=1)


@pytest.mark.parametrize(
    ("loss", "inputs", "names"),
    [
        (mcr2_loss, (Y,), ("expansion_weight", "expansion_scale", "compression_weight")),
        (
            ctrl_loss,
            (DIRECTIONS[0], Y),
            ("reduction_weight", "reduction_hat_weight", "distance_weight"),
        ),
        (total_coding_rate_loss, (), ("weight",)),
    ],
)
def test_weights_on_a_schedule_compile_nothing_outside_jit(loss, inputs, names, monkeypatch):
    def step(Z, time):
        weights = {name: time + i for i, name in enumerate(names)}
        call = functools.partial(loss, mask=MASKS[0], eps_sq=0.5, return_parts=True, **weights)
        return jax.tree.leaves(jax.value_and_grad(call, has_aux=True)(Z, *inputs))

    monkeypatch.setattr(_losses, "_MOST_PROGRAMS", 0)
    Z, compiled = jnp.asarray(ROWS[0]), []
    step(Z, 0.31)
    listener = lambda event, *_, **__: compiled.append(event)  # noqa: E731
    jax.monitoring.register_event_duration_secs_listener(listener)
    found = step(Z, 0.47)
    jax.monitoring.unregister_event_duration_listener(listener)
    assert not [event for event in compiled if "backend_compile" in event]
    whole = jit(lambda Z: step(Z, 0.47)).lower(Z)
    assert whole.as_text().count("custom_call") == 1
    assert_close(found, tuple(whole.compile()(Z)), 1e-12)
