"""Rates and gradients from float64 singular values, and the contract that they are held to."""

import numpy as np


def unit_rows(rng, *shape, dtype=np.float32):
    Z = rng.standard_normal(shape)
    return (Z / np.linalg.norm(Z, axis=-1, keepdims=True)).astype(dtype)


def low_rank(rng, n, d, rank, norm, dtype=np.float32):
    Z = rng.standard_normal((n, rank)) @ rng.standard_normal((rank, d))
    return (norm * Z / np.linalg.norm(Z, axis=-1, keepdims=True)).astype(dtype)


def rate(Z, eps_sq):
    n, d = Z.shape[-2:]
    U, s, Vt = np.linalg.svd(Z.astype(np.float64), full_matrices=False)
    alpha = d / (max(n, 1) * eps_sq)
    slopes = alpha * s / (1 + alpha * s**2)
    return np.log1p(alpha * s**2).sum(-1) / 2, (U * slopes[..., None, :]) @ Vt


def class_rates(Z, y, k, eps_sq, weights=None):
    """Each class's rate, and the gradient of their weighted sum."""
    values, gradient = np.zeros((*Z.shape[:-2], k)), np.zeros(Z.shape)
    for j in np.unique(y):
        values[..., j], part = rate(Z[..., y == j, :], eps_sq)
        gradient[..., y == j, :] = part if weights is None else weights[j] * part
    return values, gradient


def reduction(Z, y, k, eps_sq):
    shares = np.bincount(y, minlength=k) / len(y)
    (whole, gradient), (parts, by_class) = rate(Z, eps_sq), class_rates(Z, y, k, eps_sq, shares)
    return whole - parts @ shares, gradient - by_class


def distance(Z1, Z2, y1, y2, k, eps_sq):
    joint, both = class_rates(np.concatenate([Z1, Z2], -2), np.concatenate([y1, y2]), k, eps_sq)
    sizes = np.maximum(np.bincount(y1, minlength=k) + np.bincount(y2, minlength=k), 1)
    value, gradients = joint.sum(-1), np.split(both, [len(y1)], axis=-2)
    for Z, y, gradient in zip((Z1, Z2), (y1, y2), gradients, strict=True):
        shares = np.bincount(y, minlength=k) / sizes
        parts, by_class = class_rates(Z, y, k, eps_sq, shares)
        value = value - parts @ shares
        gradient -= by_class
    return value, tuple(gradients)


def objective(Z, Z_hat, y, k, eps_sq):
    value, (first, second) = distance(Z, Z_hat, y, y, k, eps_sq)
    (a, by_first), (b, by_second) = reduction(Z, y, k, eps_sq), reduction(Z_hat, y, k, eps_sq)
    return value + a + b, (first + by_first, second + by_second)


def assert_close(actual, expected, tolerance, floor=0.0):
    """A relative error in the Frobenius norm, which NaN fails. `floor` adds to the scale."""
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance, floor)
        return
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    error = np.linalg.norm((actual - expected).ravel())
    assert error <= tolerance * (np.linalg.norm(expected.ravel()) + floor)


def assert_contract(actual, expected, floor=0.0):
    """(value, gradient) hold the precision contract. A difference of terms needs a `floor`."""
    is_double = actual[0].dtype == np.float64
    assert_close(actual[0], expected[0], 1e-9 if is_double else 1e-4, floor)
    assert_close(actual[1], expected[1], 1e-11 if is_double else 1e-3, floor)


def trained_like(rng, n, d, classes):
    """Unit rows near a subspace per class, as MCR² training leaves them."""
    y = np.arange(n) % classes
    bases = np.linalg.qr(rng.standard_normal((d, d)))[0][: d // classes * classes]
    Z = np.einsum("ir,ird->id", unit_rows(rng, n, d // classes), bases.reshape(classes, -1, d)[y])
    Z += 0.02 * unit_rows(rng, n, d)
    return (Z / np.linalg.norm(Z, axis=1, keepdims=True)).astype(np.float32), y
