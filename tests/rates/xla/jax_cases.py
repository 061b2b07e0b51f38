"""Every rate as a function of the same four arrays. Without JAX, this skips its importer."""

import functools
import os

import numpy as np
import pytest

import ctrlfast as cf

# On a GPU, JAX would take most of the memory from the other libraries' tests.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")
jnp = jax.numpy

# The arrays are tiny, and compiling is most of these tests' time.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

Y = np.array([2, 0, 2, 2, 0, 3, 2])
K = 4
_rng = np.random.default_rng(0)
ARRAYS = *_rng.normal(size=(2, 2, 7, 3)), _rng.uniform(size=(7, 2)), np.array(0.7)
DIRECTIONS = [_rng.normal(size=x.shape) for x in ARRAYS]

RATES = {
    "coding_rate": lambda Z, W, M, **o: cf.coding_rate(Z, **o),
    "class_rates": lambda Z, W, M, **o: cf.class_rates(Z, Y, **o),
    "soft_class_rates": lambda Z, W, M, **o: cf.class_rates(Z, membership=M, **o),
    "rate_reduction": lambda Z, W, M, **o: cf.rate_reduction(Z, Y, n_classes=K, **o),
    "soft_reduction": lambda Z, W, M, **o: cf.rate_reduction(Z, membership=M, **o),
    "rate_distance": lambda Z, W, M, **o: cf.rate_distance(Z, W[..., :4, :], **o),
    "ctrl_objective": lambda Z, W, M, **o: cf.ctrl_objective(Z, W, Y, n_classes=K, **o),
    "rate_from_moment": lambda Z, W, M, **o: cf.rate_from_moment(Z.mT @ Z, **o),
    "logdet": lambda Z, W, M, eps_sq, **o: cf.logdet(eps_sq * Z.mT @ Z, **o),
}


def squared(rate, backend):
    return lambda Z, W, M, eps_sq: (rate(Z, W, M, eps_sq=eps_sq, backend=backend) ** 2).sum()
