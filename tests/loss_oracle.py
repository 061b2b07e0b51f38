"""The rates from float64 singular values, differentiated by PyTorch, and ways to compare."""

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with CUDA")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]


def rate(Z, eps_sq):
    n, d = Z.shape[-2:]
    return torch.log1p(d / (max(n, 1) * eps_sq) * torch.linalg.svdvals(Z) ** 2).sum(-1) / 2


def class_rates(Z, y, k, eps_sq):
    return torch.stack([rate(Z[..., y.cpu() == j, :], eps_sq) for j in range(k)], -1)


def compression(Z, y, k, eps_sq):
    return (class_rates(Z, y, k, eps_sq) * y.cpu().bincount(minlength=k)).sum(-1) / len(y)


def reduction(Z, y, k, eps_sq):
    return rate(Z, eps_sq) - compression(Z, y, k, eps_sq)


def distance(Z, Z_hat, y, k, eps_sq):
    joint = class_rates(torch.cat([Z, Z_hat], -2), torch.cat([y, y]), k, eps_sq)
    apart = class_rates(Z, y, k, eps_sq) + class_rates(Z_hat, y, k, eps_sq)
    return (joint - apart / 2).sum(-1)


def soft_class_rates(Z, membership, eps_sq):
    """Singular values of √m·Z have no derivative at m = 0, so this one uses determinants."""
    d = Z.shape[-1]
    moments = torch.einsum("...ia,...ij,...ib->...jab", Z, membership, Z)
    moments = moments / membership.sum(-2)[..., None, None]
    return torch.logdet(torch.eye(d, dtype=Z.dtype) + d / eps_sq * moments) / 2


def soft_compression(Z, membership, eps_sq):
    return (soft_class_rates(Z, membership, eps_sq) * membership.mean(-2)).sum(-1)


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def unit_rows(*shape, seed=0, dtype=torch.float32):
    return torch.nn.functional.normalize(randn(*shape, seed=seed, dtype=dtype), dim=-1)


def labels(n, k, seed=0):
    return torch.randint(k, (n,), generator=torch.Generator().manual_seed(seed))


def differentiate(function, *inputs):
    """The value, then the gradient of a fixed uneven sum of it for each input."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    value = function(*inputs)
    cotangent = torch.linspace(0.5, 2, value.numel()).reshape(value.shape).to(value)
    return value.detach(), *torch.autograd.grad(value, inputs, cotangent)


def assert_near(actual, expected, tolerance):
    """A relative error in the Frobenius norm, which NaN fails."""
    actual, expected = (
        torch.as_tensor(x, dtype=torch.float64).detach().cpu() for x in (actual, expected)
    )
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm()


def assert_agrees(function, oracle, *inputs):
    """`function` holds the precision contract against `oracle` on the same rounded inputs."""
    value, *gradients = differentiate(function, *inputs)
    expected, *expected_gradients = differentiate(oracle, *(x.cpu().double() for x in inputs))
    is_double = inputs[0].dtype == torch.float64
    assert value.dtype == (torch.float64 if is_double else torch.float32)
    assert value.device == inputs[0].device
    assert_near(value, expected, 1e-9 if is_double else 1e-4)
    for x, gradient, wanted in zip(inputs, gradients, expected_gradients, strict=True):
        assert gradient.dtype == x.dtype
        assert_near(gradient, wanted, 1e-9 if is_double else 1e-3 + torch.finfo(x.dtype).eps / 2)
    return value
