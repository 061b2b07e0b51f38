"""The rates and the losses under torch.compile and in CUDA graphs."""

import pytest

import ctrlfast as cf

torch = pytest.importorskip("torch")

from test_torch_operator import RATES, every_rate, inputs  # noqa: E402
from torch._functorch import config as autograd_config  # noqa: E402
from torch._inductor import config as inductor_config  # noqa: E402

from ctrlfast.torch import CTRLLoss, MCR2Loss, TotalCodingRateLoss  # noqa: E402
from loss_oracle import assert_near, differentiate, labels, needs_gpu, unit_rows  # noqa: E402


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # A graph cached on disk would hide a change to the backward pass.
    uncached = autograd_config.patch(enable_autograd_cache=False)
    # Probing each vector instruction set would take most of Inductor's time.
    with uncached, inductor_config.patch({"cpp.vec_isa_ok": False}):
        yield


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_same(function, other, *arrays):
    results = zip(differentiate(function, *arrays), differentiate(other, *arrays), strict=True)
    for ours, theirs in results:
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, 1e-5)


@every_rate
def test_each_rate_compiles_whole(rate):
    def function(Z, W, M, eps_sq):
        return rate(Z, W, M, eps_sq=eps_sq, backend="native") + W.sum() + M.sum()

    assert_same(compiled(function), function, *inputs())


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_losses_compile_whole_with_their_parts(backend):
    y = labels(12, 3)
    mcr2, ctrl = MCR2Loss(eps_sq=0.5, n_classes=3), CTRLLoss(eps_sq=0.3, n_classes=3)
    total = TotalCodingRateLoss(eps_sq=0.2, balance=True)

    def function(Z, W):
        loss, parts = mcr2(Z.T, y, return_parts=True)
        loss = loss + mcr2(W, membership=W[:, :3].abs()) + ctrl(Z.T, W, y) + total(W)
        return loss + parts["compression"]

    assert_same(compiled(function, backend), function, unit_rows(5, 12), unit_rows(12, 5, seed=1))


def test_eps_sq_changes_without_a_recompile():
    loss, Z, y = MCR2Loss(eps_sq=torch.tensor(0.5), n_classes=3), unit_rows(12, 5), labels(12, 3)
    step = compiled(lambda Z: loss(Z, y))
    differentiate(step, Z)
    with torch.compiler.set_stance("fail_on_recompile"):
        loss.eps_sq.fill_(0.25)
        assert_same(step, lambda Z: -cf.rate_reduction(Z, y, eps_sq=0.25), Z)
        loss.eps_sq = torch.tensor(2.0)
        assert_same(step, lambda Z: -cf.rate_reduction(Z, y, eps_sq=2.0), Z)


def test_eps_sq_as_a_number_recompiles_once():
    loss, Z = TotalCodingRateLoss(eps_sq=0.5), unit_rows(12, 5)
    step = compiled(loss)
    for stance, eps_sq in [("default", 0.5), ("default", 0.4), ("fail_on_recompile", 0.3)]:
        loss.eps_sq = eps_sq
        with torch.compiler.set_stance(stance):
            assert_near(step(Z), loss(Z), 1e-6)


def test_the_number_of_rows_changes_without_a_recompile():
    loss = MCR2Loss(eps_sq=0.5, n_classes=3)
    step = compiled(loss, dynamic=True)
    step(unit_rows(12, 5), labels(12, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        for n in (4, 9, 20):
            Z, y = unit_rows(n, 5), labels(n, 3)
            assert_near(step(Z, y), loss(Z, y), 1e-6)


def test_rows_that_the_data_picks_compile_whole():
    mcr2, ctrl = MCR2Loss(eps_sq=0.5, n_classes=3), CTRLLoss(eps_sq=0.3)
    total, y = TotalCodingRateLoss(eps_sq=0.2, balance=True), labels(12, 3)

    def function(Z, keep):
        rows, others = Z[keep], Z[~keep]
        loss, parts = mcr2(rows, y[keep.clone()], return_parts=True)
        loss = loss + parts["compression"] + total(rows) + ctrl(rows, Z.flip(1)[keep.clone()])
        loss = loss + mcr2(rows, membership=Z[keep.clone()][:, :3].abs())
        loss = loss + cf.class_rates(rows, y[keep], n_classes=3, eps_sq=1).square().sum()
        loss = loss + cf.class_rates(rows, membership=(rows @ rows.T).abs(), eps_sq=1).sum()
        loss = loss + cf.rate_distance(rows, others, eps_sq=1)
        return loss + cf.rate_from_moment(rows @ rows.T, eps_sq=1)

    step, Z, keep = compiled(function), unit_rows(12, 5), y > 0
    assert_same(lambda Z: step(Z, keep), lambda Z: function(Z, keep), Z)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(lambda Z: step(Z, ~keep), lambda Z: function(Z, ~keep), Z)
        with pytest.raises(ValueError, match="at least one row"):
            step(Z.requires_grad_(), y > 5)


def test_a_constant_may_change_before_a_compiled_backward():
    def function(Z, queue, y):
        return cf.rate_distance(Z, queue, eps_sq=1) + MCR2Loss(eps_sq=1, n_classes=3)(Z, y)

    Z, queue, y = unit_rows(12, 5).requires_grad_(), unit_rows(9, 5), labels(12, 3)
    (expected,) = torch.autograd.grad(function(Z, queue, y), Z)
    loss = compiled(function)(Z, queue, y)
    queue.zero_()
    y.zero_()
    assert_near(torch.autograd.grad(loss, Z)[0], expected, 1e-6)


def test_half_precision_gradients_under_compiled_autocast():
    def function(Z):
        with torch.autocast("cpu", torch.bfloat16):
            return cf.coding_rate(Z, eps_sq=0.5)

    assert_same(compiled(function), function, unit_rows(12, 5).bfloat16())


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_a_full_graph_needs_n_classes_and_a_broken_one_does_not():
    loss, Z, y = MCR2Loss(eps_sq=0.5), unit_rows(12, 5), labels(12, 3)
    with pytest.raises(Exception, match="pass n_classes"):
        compiled(loss)(Z, y)
    torch.compiler.reset()
    assert_near(torch.compile(loss, backend="aot_eager")(Z, y), loss(Z, y), 1e-6)


def test_a_compiled_second_derivative_is_refused():
    function = compiled(lambda Z: cf.coding_rate(Z, eps_sq=0.5, return_grad=True))
    Z = unit_rows(12, 5).requires_grad_()
    (gradient,) = torch.autograd.grad(function(Z)[0], Z, create_graph=True)
    assert_near(gradient, function(Z)[1], 1e-7)
    with pytest.raises(RuntimeError, match="double backward"):
        (gradient.norm() + Z.sum()).backward()


@pytest.mark.parametrize("name", ["rate_reduction", "soft_reduction", "rate_from_moment"])
def test_a_returned_gradient_is_differentiated_in_compiled_code(name):
    def function(Z, W, M, eps_sq):
        value, gradients = RATES[name](Z, W, M, eps_sq=eps_sq, return_grad=True)
        return value + gradients[0].square().sum() + W.sum() + M.sum()

    assert_same(compiled(function), function, *inputs())


def test_compiled_transforms_are_right():
    rate, Z = TotalCodingRateLoss(eps_sq=0.5), unit_rows(2, 12, 5)
    gradients = compiled(torch.vmap(torch.func.grad(rate)))(Z)
    assert_near(gradients, -cf.coding_rate(Z, eps_sq=0.5, return_grad=True)[1], 1e-6)
    _, tangent = compiled(lambda Z, V: torch.func.jvp(rate, (Z,), (V,)))(Z, Z.flip(0))
    assert_near(tangent, (gradients * Z.flip(0)).sum() / 2, 1e-5)


@pytest.mark.gpu
@needs_gpu
def test_a_cuda_graph_replays_with_new_labels_and_an_absent_class():
    Z, y = unit_rows(200, 32).cuda().requires_grad_(), labels(200, 5).cuda()
    loss = MCR2Loss(eps_sq=torch.tensor(0.5).cuda(), n_classes=5, backend="native")

    def step():
        value, parts = loss(Z, y, return_parts=True)
        return value.detach(), parts["class_rates"], *torch.autograd.grad(value, Z)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        captured = step()

    Z.detach().copy_(unit_rows(200, 32, seed=1))
    y.copy_(labels(200, 4, seed=1))
    loss.eps_sq.fill_(0.25)
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        eager = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert captured[1][4] == 0
    for ours, theirs in zip(captured, eager, strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.gpu
@needs_gpu
def test_work_goes_on_the_current_stream():
    source, stream = unit_rows(200, 32).cuda(), torch.cuda.Stream()
    Z, expected = torch.zeros_like(source), cf.coding_rate(source, eps_sq=0.5)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        value = cf.coding_rate(Z.copy_(source), eps_sq=0.5, backend="native")
    stream.synchronize()
    assert torch.equal(value, expected)


@pytest.mark.parametrize(
    ("first_family", "eps_sq", "rate"),
    [
        ([1.0, 0.0, 0.0, 1.0], 0.5, lambda A: cf.coding_rate(A, eps_sq=0.5)),
        ([0.0] * 4, 0.5, lambda A: cf.rate_from_moment(A, eps_sq=0.5)),
        ([0.0] * 4, None, cf.logdet),
    ],
)
@pytest.mark.parametrize("with_gradient", [False, True])
def test_calls_that_the_first_release_exported_still_run(first_family, eps_sq, rate, with_gradient):
    A = torch.tensor([[2.0, 1.0], [1.0, 3.0]], requires_grad=True)
    settings = first_family + [0.0] * 16, 1, "auto", "auto", [False, with_gradient, False, False]
    value = torch.ops.ctrlfast.rates(A, *[None] * 6, eps_sq, *settings)[0]
    torch.testing.assert_close(value, rate(A))
    torch.testing.assert_close(torch.autograd.grad(value, A), torch.autograd.grad(rate(A), A))
