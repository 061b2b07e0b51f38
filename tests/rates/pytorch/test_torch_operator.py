"""Every rate on tensors: autograd, transforms, the registered operator and other devices."""

import numpy as np
import pytest

import ctrlfast as cf

torch = pytest.importorskip("torch")

import loss_oracle as oracle  # noqa: E402
from ctrlfast import _native  # noqa: E402
from ctrlfast._arrays.torch import TORCH  # noqa: E402
from ctrlfast._rates import execute, native, terms  # noqa: E402
from ctrlfast._rates.torch import arguments, operator, passes  # noqa: E402
from loss_oracle import DEVICES, assert_agrees, assert_near, differentiate, randn  # noqa: E402

Y = torch.tensor([2, 0, 2, 2, 0, 3, 2])
K = 4

# Each takes rows Z and W, weights M, and options; `eps_sq` is among the options.
RATES = {
    "coding_rate": lambda Z, W, M, **o: cf.coding_rate(Z, **o),
    "class_rates": lambda Z, W, M, **o: cf.class_rates(Z, Y.to(Z.device), n_classes=K, **o),
    "soft_class_rates": lambda Z, W, M, **o: cf.class_rates(Z, membership=M, **o),
    "rate_reduction": lambda Z, W, M, **o: cf.rate_reduction(Z, Y, n_classes=K, **o),
    "soft_reduction": lambda Z, W, M, **o: cf.rate_reduction(Z, membership=M, **o),
    "rate_distance": lambda Z, W, M, **o: cf.rate_distance(Z, W[..., :4, :], **o),
    "ctrl_objective": lambda Z, W, M, **o: cf.ctrl_objective(Z, W, Y, n_classes=K, **o),
    "rate_from_moment": lambda Z, W, M, **o: cf.rate_from_moment(Z.mT @ Z, **o),
    "logdet": lambda Z, W, M, eps_sq, **o: cf.logdet(eps_sq * Z.mT @ Z, **o),
}
every_rate = pytest.mark.parametrize("rate", RATES.values(), ids=RATES)


def inputs(device="cpu", dtype=torch.float64):
    arrays = randn(2, 7, 3), randn(2, 7, 3, seed=1), randn(7, 2, seed=2).sigmoid()
    return [x.to(device, dtype).requires_grad_() for x in (*arrays, torch.tensor(0.7))]


def scalar_function(rate):
    """An uneven sum of the rate, which depends on all four inputs."""

    def function(Z, W, M, eps_sq):
        value = rate(Z, W, M, eps_sq=eps_sq, backend="native")
        return (value**2).sum() + W.sum() + M.sum()

    return function


@every_rate
@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("device", DEVICES)
def test_gradcheck_for_rows_weights_and_eps_sq(rate, backend, device):
    def function(Z, W, M, eps_sq):
        return rate(Z, W, M, eps_sq=eps_sq, backend=backend)

    assert torch.autograd.gradcheck(function, inputs(device), fast_mode=backend == "reference")


@every_rate
def test_tensors_give_what_numpy_gives(rate):
    Z, W, M, _ = (x.detach() for x in inputs())
    value, gradient = rate(Z, W, M, eps_sq=0.7, return_grad=True, backend="native")
    leaves = gradient if isinstance(gradient, tuple) else (gradient,)
    assert all(type(x) is torch.Tensor and not x.requires_grad for x in (value, *leaves))
    if rate is RATES["class_rates"]:
        expected, gradient = cf.class_rates(Z.numpy(), Y.numpy(), eps_sq=0.7, return_grad=True)
    else:
        expected, gradient = rate(Z.numpy(), W.numpy(), M.numpy(), eps_sq=0.7, return_grad=True)
    assert_near(value, expected, 1e-12)
    for ours, theirs in zip(leaves, gradient if len(leaves) > 1 else [gradient], strict=True):
        assert_near(ours, theirs, 1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_kernels_read_the_callers_memory_and_run_once(dtype, monkeypatch):
    calls, real = [], _native.rates
    monkeypatch.setattr(_native, "rates", lambda *a: calls.append(a[2]) or real(*a))
    # Without `view`, the gate has no way to make a copy.
    monkeypatch.setattr(TORCH, "view", None)
    Z = randn(9, 14, dtype=dtype).T[::2].requires_grad_()
    value = cf.rate_reduction(Z, Y, eps_sq=0.5)
    (2 * value).backward()
    (request,) = calls
    assert request.rows1 is Z
    assert request.labels1 is Y
    assert_near(value, oracle.reduction(Z.double(), Y, K, 0.5), 1e-4)
    assert Z.grad.dtype == dtype


def test_no_gradient_is_computed_where_none_can_be_used(monkeypatch):
    asked, real = [], native.rates
    monkeypatch.setattr(native, "rates", lambda *a: asked.append(a[2]) or real(*a))
    Z, W, *_ = inputs()
    with torch.no_grad():
        cf.rate_distance(Z, W, eps_sq=0.5)
    with torch.inference_mode():
        cf.rate_distance(Z, W, eps_sq=0.5)
    cf.rate_distance(Z.detach(), W, eps_sq=0.5)
    assert asked == [terms.Wanted(), terms.Wanted(), terms.Wanted(gradient2=True)]


def test_a_result_can_be_changed_in_place_and_differentiated_twice_over():
    Z = inputs()[0]
    loss = cf.coding_rate(Z[0], eps_sq=0.5)
    loss *= 3
    loss.backward(retain_graph=True)
    loss.backward()
    assert_near(Z.grad[0], 6 * cf.coding_rate(Z[0], eps_sq=0.5, return_grad=True)[1], 1e-14)


def test_class_rates_take_labels_for_each_entry():
    y = torch.stack([Y, Y.flip(0)]).int()
    assert_agrees(
        lambda Z: cf.class_rates(Z, y, eps_sq=0.5),
        lambda Z: torch.stack([oracle.class_rates(Z[i], y[i], K, 0.5) for i in range(2)]),
        inputs()[0],
    )


@pytest.mark.parametrize(
    "y",
    [Y.tolist(), Y.flip(0).numpy()[::-1], Y.to(torch.uint8), Y.half(), list("cacc" + "adc")],
    ids=["list", "reversed", "uint8", "float", "strings"],
)
def test_labels_may_come_in_any_form(y):
    Z = inputs()[0]
    assert_near(cf.rate_reduction(Z, y, eps_sq=0.5), oracle.reduction(Z, Y, K, 0.5), 1e-9)


def test_unusual_tensors_give_the_usual_result():
    Z, W, *_ = (x.detach() for x in inputs())
    negated = torch.complex(Z, Z.mT.mT).conj().imag
    S = torch.complex(Z.mT @ Z, -Z.mT @ Z).conj().imag
    assert negated.is_neg()
    assert_near(cf.logdet(S), torch.logdet(Z.mT @ Z), 1e-9)
    gradient = cf.coding_rate(negated, eps_sq=0.5, return_grad=True)[1]
    assert_near(gradient, -cf.coding_rate(Z, eps_sq=0.5, return_grad=True)[1], 1e-14)
    whole = (3 * W).long()
    assert_near(cf.coding_rate(whole, eps_sq=0.5), oracle.rate(whole.double(), 0.5), 1e-9)
    assert cf.coding_rate(Z[:0], eps_sq=0.5).shape == (0,)
    assert cf.class_rates(Z.to("meta"), Y, n_classes=K, eps_sq=0.5).shape == (2, K)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda Z: cf.coding_rate(Z.to_sparse(), eps_sq=1), TypeError, "Z must be a dense"),
        (lambda Z: cf.coding_rate(Z.cfloat(), eps_sq=1), TypeError, "Z must hold real"),
        (lambda Z: cf.coding_rate(Z, eps_sq=torch.tensor(-1.0)), ValueError, "eps_sq must be pos"),
        (lambda Z: cf.coding_rate(Z, eps_sq=torch.ones(2)), TypeError, "eps_sq must be one"),
        (lambda Z: cf.rate_distance(Z, np.ones((2, 7, 3)), eps_sq=1), TypeError, "Z2 is a ndarray"),
        (lambda Z: cf.rate_distance(Z, Z.to("meta"), eps_sq=1), ValueError, "Z2 is on meta"),
        (lambda Z: cf.class_rates(Z, Y, n_classes=2, eps_sq=1), ValueError, "label"),
        (lambda Z: cf.class_rates(Z, Y + 0.5, eps_sq=1), ValueError, "label"),
        (lambda Z: cf.class_rates(Z, membership=-Z.abs(), eps_sq=1), ValueError, "membership"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(inputs()[0])


@every_rate
def test_func_grad_and_vmap_agree_with_autograd(rate):
    function, arrays = scalar_function(rate), [x.detach() for x in inputs()]
    gradient_of = torch.func.grad(function, (0, 1, 2, 3))
    for mapped in ({0, 1, 2}, {1, 2}, {3}):
        scaled = [1.5 * x if i in mapped else x for i, x in enumerate(arrays)]
        pairs = list(enumerate(zip(arrays, scaled, strict=True)))
        stacked = [torch.stack(pair, -1) if i in mapped else pair[0] for i, pair in pairs]
        axes = tuple(-1 if i in mapped else None for i in range(4))
        value, *expected = differentiate(lambda *x: 2 * function(*x), *scaled)
        assert_near(torch.vmap(function, axes)(*stacked)[1], value / 2, 1e-12)
        for ours, theirs in zip(torch.vmap(gradient_of, axes)(*stacked), expected, strict=True):
            assert_near(ours[1], theirs, 1e-10)


def test_vmap_over_labels_and_autograd_around_vmap():
    y = torch.stack([Y, Y.flip(0), Y % 2])
    assert_agrees(
        lambda Z: torch.vmap(lambda y: cf.class_rates(Z, y, n_classes=K, eps_sq=0.5))(y),
        lambda Z: torch.stack([oracle.class_rates(Z, row, K, 0.5) for row in y]),
        inputs()[0],
    )


@pytest.mark.parametrize("name", ["class_rates", "soft_class_rates"])
def test_jacobians_of_class_rates(name):
    Z, W, M, _ = (x.detach() for x in inputs())

    def function(Z):
        return RATES[name](Z, W, M, eps_sq=0.5)

    expected = torch.autograd.functional.jacobian(function, Z)
    assert_near(torch.func.jacrev(function)(Z), expected, 1e-12)
    assert_near(torch.autograd.functional.jacobian(function, Z, vectorize=True), expected, 1e-12)


class Apple(torch.Tensor):
    """A tensor on a device that, like Apple's, has no kernels and no float64."""

    is_mps = True

    def __new__(cls, data):
        assert data.dtype != torch.float64
        tensor = cls._make_wrapper_subclass(cls, data.shape, dtype=data.dtype, device="meta")
        tensor.host = data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, inputs, named):
        if function is torch.ops.ctrlfast.rates.default:
            return operator._compute(*inputs)
        named = dict(named)
        to_host = named.pop("device", None) == torch.device("cpu")
        result = function(*(x.host if isinstance(x, cls) else x for x in inputs), **named)
        return result if to_host else cls(result)


def test_a_device_without_kernels_or_float64_keeps_the_contract():
    Z = 1000 * randn(20, 2) @ randn(2, 8, seed=1)
    with pytest.raises(RuntimeError, match=r"backend='native'.*no kernels"):
        cf.coding_rate(Apple(Z), eps_sq=0.5, backend="native")
    execute._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="no kernels"):
        value = cf.coding_rate(rows := Apple(Z).requires_grad_(), eps_sq=0.5)
    value.backward(Apple(torch.tensor(0.5)))
    expected = differentiate(lambda Z: oracle.rate(Z, 0.5), Z.double())
    assert_near(value.host, expected[0], 1e-4)
    assert_near(rows.grad.host, expected[1], 1e-3)


def test_tracing_records_the_operator():
    from torch.fx.experimental.proxy_tensor import make_fx

    Z, W, *_ = (x.detach() for x in inputs())
    traced = make_fx(lambda Z: cf.coding_rate(Z, eps_sq=0.5))(Z)
    assert_near(traced(W), oracle.rate(W, 0.5), 1e-9)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["labels", "pair", "soft"])
def test_opcheck(case, device):
    Z, W, M, eps_sq = inputs(device, torch.float32)
    y, M, eps_sq = Y.to(device), M.detach().repeat(2, 1, 1).requires_grad_(), eps_sq.detach()
    request = terms.Request(
        *{
            "labels": (terms.CLASS_RATES, Z, None, y, None, None, K, 0.5),
            "pair": (terms.CTRL_OBJECTIVE, Z, W, y, y, None, K, eps_sq),
            "soft": (terms.RATE_REDUCTION, Z, None, None, None, M, 2, 0.5),
        }[case],
        "auto",
        "native",
    )
    wanted = passes.with_gradients(request, terms.Wanted(values=case == "labels"))
    results = torch.library.opcheck(torch.ops.ctrlfast.rates, arguments.flatten(request, wanted))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("eps_sq", [None, 0.5, torch.tensor(0.5)])
def test_the_operator_that_the_second_release_exported_for_matrices(eps_sq):
    def earlier(S):
        as_tensor = isinstance(eps_sq, torch.Tensor)
        pair = (eps_sq, None) if as_tensor else (None, eps_sq)
        value, gradient = torch.ops.ctrlfast.factors(S, *pair, "auto", "native", True)
        assert torch.ops.ctrlfast.factors(S, *pair, "auto", "native", False)[1] is None
        return value + gradient.square().sum()

    def plain(S):
        shifted = S if eps_sq is None else torch.eye(3) + 6 * S
        slope, scale = (1, 1) if eps_sq is None else (3, 0.5)
        return scale * shifted.logdet() + (slope * shifted.inverse()).square().sum()

    Z = inputs()[0]
    assert_agrees(earlier, plain, Z.mT @ Z)
