"""Fitting a spectral autoencoder: y_j = xᵀA_j x, and M = Σ y_j B_j should have x on top.

A and B are (k, D, D) stacks of symmetric matrices. The D²×D² map R = BA is never formed.
"""

from collections.abc import Callable

import numpy as np

from ctrlfast._arrays import Array, namespace, to_host
from ctrlfast._arrays.adam import adam_move
from ctrlfast._stats.rda import logsumexp
from ctrlfast._util.progress import progress

BATCH_SIZE = 64
INVERSE_TEMPERATURE = 10.0
SPECTRAL_SMOOTHING = 0.02
SINGULAR_PAIR_ROUNDS = 20

# From the matrices M and xxᵀ of some rows, to their mean loss and each row's gradient in M.
Loss = Callable[[Array, Array], tuple[Array, Array]]


def outer_products(X: Array) -> Array:
    return X[:, :, None] * X[:, None, :]


def inner_products(left: Array, right: Array) -> Array:
    """⟨left_i, right_j⟩ for two stacks of matrices."""
    return left.reshape(len(left), -1) @ right.reshape(len(right), -1).T


def mix(weights: Array, stack: Array) -> Array:
    """Σ_j weights_ij stack_j."""
    return (weights @ stack.reshape(len(stack), -1)).reshape(len(weights), *stack.shape[1:])


def softmax_loss(M: Array, squares: Array) -> tuple[Array, Array]:
    """log tr exp(βM)/β - xᵀMx. It asks only that x be the top eigenvector."""
    values, vectors = namespace(M).linalg.eigh(M)
    scores = INVERSE_TEMPERATURE * values
    loss = logsumexp(scores).mean() / INVERSE_TEMPERATURE - (M * squares).sum() / len(M)
    return loss, _compose(_softmax(scores), vectors) - squares


def spectral_loss(M: Array, squares: Array) -> tuple[Array, Array]:
    """The paper's ‖M - xxᵀ‖_op, with the gradient of a smoothed maximum."""
    xp = namespace(M)
    values, vectors = xp.linalg.eigh(M - squares)
    weights = _softmax(abs(values) / SPECTRAL_SMOOTHING)
    return abs(values).max(axis=1).mean(), _compose(xp.sign(values) * weights, vectors)


LOSSES: dict[str, Loss] = {"softmax": softmax_loss, "spectral": spectral_loss}


def _softmax(scores: Array) -> Array:
    return namespace(scores).exp(scores - logsumexp(scores))


def _compose(values: Array, vectors: Array) -> Array:
    return (vectors * values[:, None, :]) @ vectors.swapaxes(1, 2)


def solve_factored(
    X: Array, start: Array, loss: Loss, steps: int, rng: np.random.Generator
) -> tuple[Array, Array, np.ndarray]:
    """Adam on A and B together. Returns them, and the loss on each step's batch."""
    xp = namespace(X)
    pair = xp.stack([start, start])
    first, second, history = xp.zeros_like(pair), xp.zeros_like(pair), xp.zeros(steps)
    A, B = pair
    for step in progress(range(steps)):
        batch = rng.choice(len(X), min(BATCH_SIZE, len(X)), replace=False)
        squares = outer_products(X[xp.asarray(batch)])
        codes = inner_products(squares, A)
        history[step], G = loss(mix(codes, B), squares)
        gradient = xp.stack([mix(inner_products(B, G), squares), mix(codes.T, G)]) / len(batch)
        # Adam would blow rounding noise up into an antisymmetric part.
        gradient = (gradient + gradient.swapaxes(2, 3)) / 2
        rate = 0.3 / X.shape[1] * (1 - step / steps)
        pair -= rate * adam_move(first, second, gradient, gradient**2, step + 1)
    return A, B, to_host(history)


def solve_frank_wolfe(
    X: Array, start: Array, tau: float, steps: int, rng: np.random.Generator
) -> tuple[Array, Array, np.ndarray]:
    """Frank-Wolfe on the spectral loss over ‖R‖_S1 ≤ τk. Each step adds a number to the code.

    Returns A and B of the best iterate, and the loss of every iterate from the start on.
    """
    xp = namespace(X)
    radius = tau * len(start)
    squares = outer_products(X)
    # The start has Schatten norm k, which is outside the ball if τ < 1.
    A, B = start, start * min(1.0, tau)
    history: list[float] = []
    for step in progress(range(steps + 1)):
        loss, G = spectral_loss(mix(inner_products(squares, A), B), squares)
        history.append(float(loss))
        if step == 0 or history[-1] < min(history[:-1]):
            best = A, B
        if step < steps:
            P, V = _top_singular_pair(G, squares, rng)
            rate = 1 / (step + 1 + 2 * radius)
            A, B = xp.concatenate([A, V]), xp.concatenate([(1 - rate) * B, -rate * radius * P])
    return *best, np.array(history)


def _top_singular_pair(G: Array, squares: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Of Σ G_i ⊗ x_i x_iᵀ, as two stacks of one matrix."""
    xp = namespace(G)

    def unit(stack: Array) -> Array:
        return stack / xp.maximum(xp.sqrt((stack**2).sum()), np.finfo(np.float64).tiny)

    V = xp.asarray(rng.standard_normal((1, *G.shape[1:])))
    for _ in range(SINGULAR_PAIR_ROUNDS):
        P = unit(mix(inner_products(V, squares), G))
        V = unit(mix(inner_products(P, G), squares))
    return P, V
