"""What ctrlfast is measured against, in PyTorch.

"usual" is what papers ship: `logdet` with autograd, one call per class. "tuned" is the best that
the framework gives: the smaller Gram side, classes already sorted, batched Cholesky and the
analytic gradient, by whichever of `METHODS` is fastest on the shape.

A whole step also normalises. With u = z/‖z‖ and g the gradient at u, that at z is (g − (u·g)u)/‖z‖.
Tuned folds the lengths into its small matrices where it can, and keeps its scratch between calls.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ctrlfast._arrays.torch_private import adam_step
from ctrlfast._diagnostics.cases import DECODER_RATE, Case, equal_runs

METHODS = ("cholesky_solve", "triangular_solves", "cholesky_inverse", "triangular_inverse")
# On a GPU the other two may wait for the device, which a graph cannot hold.
CAPTURABLE = ("triangular_solves", "triangular_inverse")
# The least length that a row is divided by, as in `torch.nn.functional.normalize`.
_TINY = 1e-12

ValueAndGradient = Callable[[Tensor], tuple[Tensor, Tensor]]


def usual_rate(Z: Tensor, eps_sq: float) -> Tensor:
    n, d = Z.shape[-2:]
    identity = torch.eye(d, dtype=Z.dtype, device=Z.device)
    return torch.logdet(identity + d / (n * eps_sq) * Z.mT @ Z) / 2


def usual_reduction(Z: Tensor, y: Tensor, n_classes: int, eps_sq: float) -> Tensor:
    value = usual_rate(Z, eps_sq)
    for j in range(n_classes):
        rows = Z[..., y == j, :]
        if rows.shape[-2]:
            value = value - rows.shape[-2] / len(y) * usual_rate(rows, eps_sq)
    return value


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


def _identity(order: int, like: Tensor) -> Tensor:
    return torch.eye(order, dtype=like.dtype, device=like.device)


def tuned_rate(Z: Tensor, eps_sq: float, method: str, weight: float = 1.0) -> ValueAndGradient:
    """For inputs shaped like Z (batch, n, d): their rates, and `weight` times the gradients."""
    _, n, d = Z.shape
    identity, alpha = _identity(min(n, d), Z), d / (n * eps_sq)

    def run(Z: Tensor) -> tuple[Tensor, Tensor]:
        wide = Z if n < d else Z.mT
        factor = _Factor(torch.baddbmm(identity, wide, wide.mT, alpha=alpha), method, identity)
        if method.endswith("inverse"):
            inverse = factor.inverse().mul_(alpha * weight)
            return factor.value(), inverse @ Z if n < d else Z @ inverse
        solved = factor.solve(wide).mul_(alpha * weight)
        return factor.value(), solved if n < d else solved.mT

    return run


def _equal_classes(Z: Tensor, k: int, eps_sq: float, method: str) -> ValueAndGradient:
    """`tuned_reduction` for k classes of one size, which is at least d."""
    batch, n, d = Z.shape
    identity, alpha = _identity(d, Z), d / (n * eps_sq)

    def folded(Z: Tensor) -> tuple[Tensor, Tensor]:
        blocks = Z.view(batch * k, -1, d)
        shifted = torch.baddbmm(identity, blocks.mT, blocks, alpha=alpha * k).view(batch, k, d, d)
        factor = _Factor(torch.cat([shifted.mean(1, keepdim=True), shifted], 1), method, identity)
        values, inverses = factor.value(), factor.inverse()
        operators = (inverses[:, :1] - inverses[:, 1:]).mul_(alpha).flatten(0, 1)
        return values[:, 0] - values[:, 1:].mean(1), blocks.bmm(operators).view(batch, n, d)

    return folded


def tuned_reduction(
    Z: Tensor, sizes: Sequence[int], eps_sq: float, method: str
) -> ValueAndGradient:
    """ΔR and its gradient, for inputs shaped like Z (batch, n, d) with sorted classes.

    Neighbours of one size go as a batch. Where no class has fewer than d rows, the pooled Gram is
    the sum of theirs, and the pooled inverse folds into theirs.
    """
    batch, n, d = Z.shape
    runs = equal_runs(sizes)
    counts = [(rows.stop - rows.start) // size for rows, size in runs]
    shares = Z.new_tensor(sizes) / n
    if len(runs) == 1 and sizes[0] >= d:
        return _equal_classes(Z, len(sizes), eps_sq, method)
    if min(sizes) < d:
        pooled, weights = tuned_rate(Z, eps_sq, method), (-shares).split(counts)
        rates = [
            tuned_rate(Z[:, rows].reshape(-1, size, d), eps_sq, method, -size / n)
            for rows, size in runs
        ]

        def apart(Z: Tensor) -> tuple[Tensor, Tensor]:
            value, gradient = pooled(Z)
            for (rows, size), rate, own in zip(runs, rates, weights, strict=True):
                # One run covers all rows, and slicing would only slow the baseline.
                block, out = (Z[:, rows], gradient[:, rows]) if runs[1:] else (Z, gradient)
                parts, by_class = rate(block.reshape(-1, size, d))
                value.addmv_(parts.view(batch, -1), own)
                out.add_(by_class.reshape(batch, -1, d))
            return value, gradient

        return apart

    identity, alpha = _identity(d, Z), d / (n * eps_sq)
    scales = (d / eps_sq / Z.new_tensor([n, *sizes]))[:, None, None]

    def folded(Z: Tensor) -> tuple[Tensor, Tensor]:
        blocks = [Z[:, rows].unflatten(1, (-1, size)) for rows, size in runs]
        grams = torch.cat([block.mT @ block for block in blocks], 1)
        grams = torch.cat([grams.sum(1, keepdim=True), grams], 1)
        factor = _Factor(torch.addcmul(identity, scales, grams), method, identity)
        values, inverses = factor.value(), factor.inverse()
        operators = (inverses[:, :1] - inverses[:, 1:]).mul_(alpha).split(counts, 1)
        gradient = torch.empty_like(Z)
        for (rows, _), block, operator in zip(runs, blocks, operators, strict=True):
            if batch == 1:
                torch.bmm(block[0], operator[0], out=gradient[0, rows].view_as(block[0]))
            else:
                gradient[:, rows] = (block @ operator).flatten(1, 2)
        return values[:, 0] - values[:, 1:] @ shares, gradient

    return folded


def _normalized_wide_rate(Z: Tensor, eps_sq: float, method: str) -> ValueAndGradient:
    """For n < d. The squared lengths S are the Gram's diagonal, so the rows need no other pass.

    With K = (S + αZZᵀ)⁻¹, the gradient is (αK + diag(Kᵢᵢ − 1/Sᵢᵢ)) Z.
    """
    _, n, d = Z.shape
    identity, alpha = _identity(n, Z), d / (n * eps_sq)

    def run(Z: Tensor) -> tuple[Tensor, Tensor]:
        gram = Z.bmm(Z.mT)
        diagonal = gram.diagonal(dim1=1, dim2=2)
        inverse_squares = diagonal.clamp_min(_TINY**2).reciprocal_()
        diagonal.mul_(1 + 1 / alpha).clamp_min_(_TINY**2 / alpha)
        factor = _Factor(gram, method, identity)  # of K⁻¹/α
        operator = factor.inverse()
        operator.diagonal(dim1=1, dim2=2).mul_(1 + 1 / alpha).sub_(inverse_squares)
        value = factor.value().add_(inverse_squares.mul_(alpha).log_().sum(1), alpha=0.5)
        return value, operator.bmm(Z)

    return run


def _normalized_tall_rate(Z: Tensor, eps_sq: float, method: str) -> ValueAndGradient:
    """For n ≥ d. With W = Z/‖z‖² and G = αW(I + αWᵀZ)⁻¹, the gradient is G − (z·g)W."""
    _, n, d = Z.shape
    identity, alpha = _identity(d, Z), d / (n * eps_sq)
    W, scratch = torch.empty_like(Z), torch.empty_like(Z)

    def run(Z: Tensor) -> tuple[Tensor, Tensor]:
        torch.mul(Z, _lengths(Z).pow_(-2), out=W)
        factor = _Factor(torch.baddbmm(identity, W.mT, Z, alpha=alpha), method, identity)
        if method.endswith("inverse"):
            gradient = W.bmm(factor.inverse().mul_(alpha))
        else:
            gradient = factor.solve(W.mT).mul_(alpha).mT
        along = torch.mul(Z, gradient, out=scratch).sum(-1, keepdim=True)
        return factor.value(), gradient.addcmul_(W, along, value=-1)

    return run


def _normalized(step: ValueAndGradient, like: Tensor) -> ValueAndGradient:
    U, scratch = torch.empty_like(like), torch.empty_like(like)

    def run(Z: Tensor) -> tuple[Tensor, Tensor]:
        inverse_lengths = _lengths(Z).reciprocal_()
        value, gradient = step(torch.mul(Z, inverse_lengths, out=U))
        along = torch.mul(U, gradient, out=scratch).sum(-1, keepdim=True)
        return value, gradient.addcmul_(U, along, value=-1).mul_(inverse_lengths)

    return run


def _lengths(Z: Tensor) -> Tensor:
    return torch.linalg.vector_norm(Z, dim=-1, keepdim=True).clamp_min_(_TINY)


def tuned(Z: Tensor, case: Case, method: str) -> ValueAndGradient:
    """The rate or the rate reduction of this case, for inputs like Z."""
    if case.sizes:
        step = tuned_reduction(Z, case.sizes, case.eps_sq, method)
        return _normalized(step, Z) if case.normalize else step
    normalized = _normalized_wide_rate if case.n < case.d else _normalized_tall_rate
    return (normalized if case.normalize else tuned_rate)(Z, case.eps_sq, method)


def tuned_decoder_step(
    codes: Tensor, encoder: Tensor, decoder: Tensor, case: Case, method: str
) -> Callable[[int], list[Tensor]]:
    """A function that takes Adam steps on `decoder`, in place. Classes are equal and sorted."""
    (n, d), k, eps_sq = codes.shape, len(case.sizes), case.eps_sq
    blocks = codes.view(k, n // k, d)
    joint = tuned_rate(torch.cat([blocks, blocks], 1), eps_sq, method)
    alone = tuned_rate(blocks, eps_sq, method)
    first, second = torch.zeros_like(decoder), torch.zeros_like(decoder)
    count = torch.zeros((), device=decoder.device)

    def take(steps: int) -> list[Tensor]:
        for _ in range(steps):
            loop = (codes @ (encoder @ decoder).T).view(k, -1, d)
            slope = joint(torch.cat([blocks, loop], 1))[1][:, n // k :]
            gradient = encoder.T @ (slope.sub(alone(loop)[1], alpha=0.5).reshape(n, d).T @ codes)
            adam_step(decoder, gradient, first, second, count, rate=DECODER_RATE)
        return [decoder]

    return take
