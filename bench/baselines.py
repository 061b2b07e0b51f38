"""What ctrlfast is measured against, in PyTorch.

"usual" is what papers ship: `logdet` with autograd, one call per class. "tuned" is the best that
the framework gives: the smaller Gram side, equal classes already sorted, batched Cholesky and the
analytic gradient, by whichever of `METHODS` is fastest on the shape.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

METHODS = ("cholesky_solve", "triangular_solves", "cholesky_inverse", "triangular_inverse")


def usual_rate(Z: Tensor, eps_sq: float) -> Tensor:
    n, d = Z.shape[-2:]
    identity = torch.eye(d, dtype=Z.dtype, device=Z.device)
    return torch.logdet(identity + d / (n * eps_sq) * Z.mT @ Z) / 2


def usual_reduction(Z: Tensor, y: Tensor, n_classes: int, eps_sq: float) -> Tensor:
    value = usual_rate(Z, eps_sq)
    for j in range(n_classes):
        rows = Z[y == j]
        if len(rows):
            value = value - len(rows) / len(Z) * usual_rate(rows, eps_sq)
    return value


def with_autograd(loss: Callable[[Tensor], Tensor], Z: Tensor) -> tuple[Tensor, Tensor]:
    """A loss's value and gradient."""
    Z = Z.detach().requires_grad_()
    value = loss(Z)
    return value.detach(), torch.autograd.grad(value.sum(), Z)[0]


class _Factor:
    """Solves with I + αG for a batch of Grams G."""

    def __init__(self, shifted: Tensor, method: str, identity: Tensor) -> None:
        self.lower = torch.linalg.cholesky_ex(shifted).L
        self.method, self.identity = method, identity

    def value(self) -> Tensor:
        return self.lower.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    def inverse(self) -> Tensor:
        if self.method == "cholesky_inverse":
            return torch.cholesky_inverse(self.lower)
        if self.method == "cholesky_solve":
            return torch.cholesky_solve(self.identity, self.lower)
        half = torch.linalg.solve_triangular(self.lower, self.identity, upper=False)
        return half.mT @ half

    def solve(self, B: Tensor) -> Tensor:
        if self.method == "cholesky_solve":
            return torch.cholesky_solve(B, self.lower)
        half = torch.linalg.solve_triangular(self.lower, B, upper=False)
        return torch.linalg.solve_triangular(self.lower.mT, half, upper=True)


def _gram_factor(
    Z: Tensor, eps_sq: float, method: str, identity: Tensor
) -> tuple[_Factor, Tensor, float]:
    _, n, d = Z.shape
    alpha, wide = d / (n * eps_sq), Z if n < d else Z.mT
    return (
        _Factor(torch.baddbmm(identity, wide, wide.mT, alpha=alpha), method, identity),
        wide,
        alpha,
    )


def _identity(order: int, like: Tensor) -> Tensor:
    return torch.eye(order, dtype=like.dtype, device=like.device)


def tuned_rate(
    Z: Tensor, eps_sq: float, method: str, weight: float = 1.0
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """For inputs shaped like Z (batch, n, d): their rates, and `weight` times the gradients."""
    _, n, d = Z.shape
    identity = _identity(min(n, d), Z)

    def run(Z: Tensor) -> tuple[Tensor, Tensor]:
        factor, wide, alpha = _gram_factor(Z, eps_sq, method, identity)
        if method.endswith("inverse"):
            inverse = factor.inverse().mul_(alpha * weight)
            return factor.value(), inverse @ Z if n < d else Z @ inverse
        solved = factor.solve(wide).mul_(alpha * weight)
        return factor.value(), solved if n < d else solved.mT

    return run


def tuned_reduction(
    Z: Tensor, n_classes: int, eps_sq: float, method: str
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """ΔR and its gradient, for inputs shaped like Z (n, d) with equal, sorted classes."""
    (n, d), k = Z.shape, n_classes
    if n // k < d:
        pooled = tuned_rate(Z[None], eps_sq, method)
        classes = tuned_rate(Z.view(k, -1, d), eps_sq, method, -1 / k)

        def apart(Z: Tensor) -> tuple[Tensor, Tensor]:
            (whole, gradient), (parts, by_class) = pooled(Z[None]), classes(Z.view(k, -1, d))
            return whole[0] - parts.mean(), gradient[0].add_(by_class.reshape(n, d))

        return apart

    identity, alpha = _identity(d, Z), d / (n * eps_sq)

    def folded(Z: Tensor) -> tuple[Tensor, Tensor]:
        blocks = Z.view(k, -1, d)
        shifted = torch.baddbmm(identity, blocks.mT, blocks, alpha=alpha * k)
        factor = _Factor(torch.cat([shifted.mean(0, keepdim=True), shifted]), method, identity)
        values, inverses = factor.value(), factor.inverse()
        operators = (inverses[0] - inverses[1:]).mul_(alpha)
        return values[0] - values[1:].mean(), (blocks @ operators).view(n, d)

    return folded


def tuned_ragged_reduction(
    Z: Tensor, sizes: list[int], eps_sq: float, method: str
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """`tuned_reduction` for sorted classes of any sizes. Neighbours of one size go as a batch."""
    n, d = Z.shape
    if len(set(sizes)) == 1:
        return tuned_reduction(Z, len(sizes), eps_sq, method)
    pooled, groups, start = tuned_rate(Z[None], eps_sq, method), [], 0
    for size, same in itertools.groupby(sizes):
        rows = slice(start, start := start + size * len(list(same)))
        groups.append(
            (rows, size, tuned_rate(Z[rows].view(-1, size, d), eps_sq, method, -size / n))
        )

    def run(Z: Tensor) -> tuple[Tensor, Tensor]:
        (value,), (gradient,) = pooled(Z[None])
        for rows, size, rate in groups:
            parts, by_class = rate(Z[rows].view(-1, size, d))
            value = value.sub(parts.sum(), alpha=size / n)
            gradient[rows] += by_class.reshape(-1, d)
        return value, gradient

    return run


def tuned_decoder_step(
    codes: Tensor,
    n_classes: int,
    encoder: Tensor,
    decoder: Tensor,
    *,
    eps_sq: float,
    rate: float,
    method: str = "triangular_inverse",
) -> Callable[[], None]:
    """One Adam step on `decoder`, in place, per call. Classes are equal and sorted."""
    (n, d), k = codes.shape, n_classes
    blocks = codes.view(k, n // k, d)
    joint = tuned_rate(torch.cat([blocks, blocks], 1), eps_sq, method)
    alone = tuned_rate(blocks, eps_sq, method)
    first, second = torch.zeros_like(decoder), torch.zeros_like(decoder)
    count = torch.zeros((), device=decoder.device)

    def step() -> None:
        loop = (codes @ (encoder @ decoder).T).view(k, -1, d)
        pull = joint(torch.cat([blocks, loop], 1))[1][:, n // k :].sub(alone(loop)[1], alpha=0.5)
        gradient = encoder.T @ (pull.reshape(n, d).T @ codes)
        count.add_(1)
        # The operator under torch.optim.Adam(fused=True), without the optimiser's Python.
        torch._fused_adam_(
            [decoder], [gradient], [first], [second], [], [count],
            lr=rate, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=1e-8,
            amsgrad=False, maximize=False,
        )  # fmt: skip

    return step
