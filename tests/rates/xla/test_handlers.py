"""The XLA handlers: their interface, the CUDA one, and the programs that hold a call to them."""

import ctypes
import functools
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from jax_cases import ARRAYS, RATES, K, Y, jax, jit, jnp, squared

import ctrlfast as cf
import padded
from ctrlfast._rates import native
from cuda_devices import pose_as
from places import shim_module
from svd_oracle import assert_close, low_rank, unit_rows

from ctrlfast._rates.jax import ffi  # isort: skip

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    """against_jaxlib.cpp, which compiles only if csrc/xla/abi.h agrees with jaxlib's header."""
    built = tmp_path_factory.mktemp("xla") / "against_jaxlib.so"
    includes = [f"-I{HERE.parents[2] / 'csrc'}", f"-I{jax.ffi.include_dir()}"]
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", "-shared", "-fPIC"]
    subprocess.run([*compiler, *includes, HERE / "against_jaxlib.cpp", "-o", built], check=True)
    return ctypes.CDLL(str(built))


def variable(runtime, name):
    kind = ctypes.c_void_p if name.endswith(("handler", "stream")) else ctypes.c_int
    return kind.in_dll(runtime, name)


@pytest.fixture
def shim(runtime, monkeypatch, request):
    """Send JAX's calls to the CUDA handlers, as built for the host."""
    pose_as("h100", monkeypatch, request)
    kernels = ctypes.CDLL(shim_module().__file__)
    for job in ffi.TARGETS:
        handler = getattr(kernels, f"ctrlfast_{job}_cuda")
        variable(runtime, f"{job}_handler").value = ctypes.cast(handler, ctypes.c_void_p).value
        jax.ffi.register_ffi_target(f"shim_{job}", jax.ffi.pycapsule(getattr(runtime, job)))
        monkeypatch.setitem(ffi.TARGETS, job, f"shim_{job}")
    for name in ("device", "out_of_memory", "blocks_lent", "blocks_returned"):
        variable(runtime, name).value = 0
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu")[0]):
        yield kernels
    jax.clear_caches()


@pytest.fixture(params=["shim", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request):
    if request.param == "shim":
        return request.getfixturevalue("shim")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with a CUDA device")


def test_the_declared_interface_is_that_of_jaxlib(runtime):
    assert variable(runtime, "blocks_lent").value == 0
    assert ffi.HAS_HANDLERS


def every_rate(Z, W, M, eps_sq):
    options = {"eps_sq": eps_sq, "return_grad": True, "backend": "native"}
    return tuple(rate(Z, W, M, **options) for rate in RATES.values())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-10)])
def test_every_rate_on_cuda(cuda, dtype, tolerance):
    with jax.enable_x64(dtype == "float64"), jax.default_matmul_precision("highest"):
        assert_close(jit(every_rate)(*ARRAYS), every_rate(*ARRAYS), tolerance)


def test_masks_normalising_and_a_hessian_product_on_cuda(cuda):
    rows, y, masks = padded.batch("rate_distance", 9, 4)
    options = {"n_classes": padded.K, "eps_sq": padded.EPS_SQ, "normalize": True}

    def gradients(rows):
        masked = {"mask1": masks[0], "mask2": jnp.asarray(masks[1])}
        return cf.rate_distance(*rows, y, **masked, **options, return_grad=True)[1]

    call = ("rate_distance", rows, y, masks, True)
    directions = [np.nan_to_num(V, posinf=0) for V in rows[::-1]]
    found = jit(lambda rows: jax.jvp(gradients, [rows], [directions]))(rows)
    expected = padded.expected(*call)[1], padded.expected_products(*call, directions)
    assert_close(found, expected, 1e-3)


def test_a_scan_of_mapped_half_precision_steps_on_cuda(cuda):
    """Each step's workspace goes back to XLA while its kernels may still be queued."""
    random = np.random.default_rng(0)
    Z = jnp.asarray(unit_rows(random, 3, 2, 150, 70), jnp.bfloat16)
    y = random.integers(K, size=(2, 150))
    options = {"n_classes": K, "eps_sq": 0.5, "return_grad": True, "backend": "native"}
    step = jax.vmap(functools.partial(cf.rate_reduction, **options))
    found = jit(lambda Z, y: jax.lax.map(lambda Z: step(Z, y), Z))(Z, y)
    assert_close(found, cf.rate_reduction(np.asarray(Z, float), y, **options), 1e-3)


def test_collapsed_rows_and_a_bad_label_on_cuda(cuda):
    Z = np.stack([low_rank(np.random.default_rng(0), 7, 40, 1, 1e3)] * 2)
    rate = functools.partial(cf.class_rates, n_classes=K, eps_sq=0.01, backend="native")
    good, bad = jit(rate)(Z, np.stack([Y, Y + 1]))
    assert_close(good, rate(Z[0].astype(float), Y), 1e-4)
    assert np.isnan(bad).all()


def test_the_cuda_handler_uses_the_device_stream_and_memory_of_xla(shim, runtime):
    def step():
        return cf.rate_reduction(jnp.asarray(ARRAYS[0]), Y, eps_sq=0.5).block_until_ready()

    variable(runtime, "stream").value = 0x1230
    assert_close(step(), cf.rate_reduction(ARRAYS[0], Y, eps_sq=0.5), 1e-4)
    shim.shim_last_stream.restype = ctypes.c_void_p
    assert shim.shim_last_stream() == 0x1230
    assert [variable(runtime, f"blocks_{end}").value for end in ("lent", "returned")] == [1, 1]
    variable(runtime, "out_of_memory").value = 1
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="no device memory"):
        step()
    variable(runtime, "device").value = 5
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="device"):
        step()


def first_form(**changes):
    """A rate reduction, spelt as the programs that have been exported spell it."""
    families = np.zeros(20)
    families[[0, 3, 9, 11]] = 1, 1, -1, 1
    attributes = {
        "operands": "eps_sq labels1 rows1 ballast",
        "results": "total gradient1",
        "precision": np.int64(0),
        "classes": np.int64(K),
        "families": families,
    }
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((2,), (2, 7, 3))]
    call = jax.ffi.ffi_call("ctrlfast_rates_v1", results)
    return jax.block_until_ready(call(np.float32(0.5), Y, ARRAYS[0], Y, **attributes | changes))


def test_the_first_form_of_a_call_keeps_working():
    assert_close(first_form(), cf.rate_reduction(ARRAYS[0], Y, eps_sq=0.5, return_grad=True), 1e-4)
    for name, change in [
        ("results", {"results": "total hessian"}),
        ("values", {"results": "total values"}),
        ("labels1", {"operands": "labels1 other rows1 ballast"}),
        ("rows2", {"families": np.ones(20)}),
        ("precision", {"precision": np.int64(3)}),
    ]:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"no valid `{name}`"):
            first_form(**change)


def test_tiny_rows_are_not_flushed_to_zero():
    Z = np.float32(1e-21) * ARRAYS[0].astype(np.float32)
    expected = cf.coding_rate(Z, eps_sq=2.0**-100)
    assert_close(cf.coding_rate(jnp.asarray(Z), eps_sq=2.0**-100), expected, 1e-4)


def test_export_with_symbolic_sizes_and_its_gradient():
    def loss(Z, y, M):
        hard = cf.rate_reduction(Z, y, n_classes=K, eps_sq=0.5)
        return (hard[:, None] * cf.class_rates(Z, membership=M, eps_sq=0.5)).sum()

    Z, y, M = map(jnp.asarray, (ARRAYS[0], Y, ARRAYS[2]))
    types = jax.export.symbolic_args_specs((Z, y, M), ("b, n, d", "n", "n, k"))
    exported = jax.export.export(jax.jit(loss), platforms=["cpu", "cuda"])(*types)
    loaded = jax.export.deserialize(exported.serialize(vjp_order=1))
    found = jit(jax.value_and_grad(loaded.call, (0, 2)))(Z, y, M)
    assert_close(found, jit(jax.value_and_grad(loss, (0, 2)))(Z, y, M), 1e-5)


@pytest.mark.filterwarnings("ignore:the kernels run on")
def test_export_for_a_platform_without_kernels_is_refused():
    rate = jax.jit(functools.partial(cf.coding_rate, eps_sq=0.5))
    with pytest.raises((NotImplementedError, ValueError), match=r"callback|tpu"):
        jax.export.export(rate, platforms=["tpu"])(jnp.ones((7, 3)))


def test_another_process_runs_an_export_and_reads_the_persistent_cache(tmp_path):
    """Also that it needs only `import ctrlfast.jax`."""
    Z = ARRAYS[0].astype(np.float32)
    rate = jax.jit(functools.partial(cf.coding_rate, eps_sq=0.5))
    (tmp_path / "rate").write_bytes(jax.export.export(rate)(Z).serialize())
    program = """if True:
        import pathlib, jax, numpy as np, ctrlfast.jax
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        rate = jax.export.deserialize(bytearray(pathlib.Path("rate").read_bytes()))
        for _ in range(2):
            jax.clear_caches()
            np.save("found", jax.jit(rate.call)(np.load("Z.npy")))
        assert "/jax/compilation_cache/cache_hits" in events, events
    """
    np.save(tmp_path / "Z.npy", Z)
    env = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=env, check=True)
    assert_close(np.load(tmp_path / "found.npy"), cf.coding_rate(Z, eps_sq=0.5), 1e-4)


def test_a_build_without_handlers_calls_the_kernels_through_numpy(monkeypatch):
    def loss(*arrays):
        options = {"mask": Y != 3, "normalize": True, "eps_sq": 0.5, "return_grad": True}
        penalty = (cf.coding_rate(arrays[0], **options)[1] ** 2).sum()
        return penalty + sum(
            squared(RATES[x], "native")(*arrays) for x in ("class_rates", "logdet")
        )

    expected = jit(jax.value_and_grad(loss))(*ARRAYS)
    monkeypatch.setattr(ffi, "HAS_HANDLERS", False)
    step = jit(jax.value_and_grad(lambda *arrays: loss(*arrays)))
    assert "@ctrlfast_" not in step.lower(*ARRAYS).as_text()
    assert_close(step(*ARRAYS), expected, 1e-5)


@pytest.mark.parametrize("version", [(0, 2), (0, 99), (1, 0), None], ids=str)
def test_a_jaxlib_that_may_refuse_the_handlers_never_sees_them(version, tmp_path, monkeypatch):
    if version is not None:
        header = tmp_path / "xla/ffi/api/c_api.h"
        header.parent.mkdir(parents=True)
        header.write_text(
            "#define XLA_FFI_API_MAJOR {}\n#define XLA_FFI_API_MINOR {}".format(*version)
        )
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    monkeypatch.delattr(jax.ffi, "register_ffi_target")
    assert not ffi._register()


def test_export_has_a_public_way_round_the_list_of_stable_targets(monkeypatch):
    from jax._src.export import _export

    name = "_CUSTOM_CALL_TARGETS_GUARANTEED_STABLE"
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_: None)
    monkeypatch.delattr(_export, name)
    assert ffi._register()
    monkeypatch.setattr(_export, name, set(), raising=False)
    Z, rate = jnp.asarray(ARRAYS[0]), jax.jit(functools.partial(cf.coding_rate, eps_sq=0.5))
    with pytest.raises(ValueError, match=ffi.TARGETS["rates"]):
        jax.export.export(rate)(Z)
    waived = [jax.export.DisabledSafetyCheck.custom_call(ffi.TARGETS["rates"])]
    assert_close(jax.export.export(rate, disabled_checks=waived)(Z).call(Z), rate(Z), 1e-6)


def test_the_platform_of_the_program_decides_and_not_the_default_one(monkeypatch):
    """JAX has a GPU, which this build cannot use."""
    Z = jax.device_put(ARRAYS[0][:, :6], jax.devices("cpu")[0])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(native, "missing_cuda", lambda: "this build has no CUDA")
    rate = functools.partial(cf.coding_rate, eps_sq=0.5, backend="native")
    for function in (rate, jit(rate)):
        assert_close(function(Z), rate(np.asarray(Z)), 1e-5)
    with pytest.raises(RuntimeError, match="this build has no CUDA"):
        jax.export.export(jax.jit(rate), platforms=["cuda"])(Z)
    with pytest.raises(ValueError, match="label outside"):
        cf.class_rates(Z, Y[:6], n_classes=2, eps_sq=0.5)
