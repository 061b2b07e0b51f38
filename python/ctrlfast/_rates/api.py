"""The public rates. Each is a short description of its terms."""

from typing import Any

import numpy as np

from ctrlfast._arrays import Array, is_tensor, library_of, needs_jax
from ctrlfast._rates import checks, execute, native, terms
from ctrlfast._rates.terms import Request, Result, Wanted


def _sum_to_shape(gradient: Array, shape: tuple[int, ...]) -> Array:
    """The gradient for an input that was broadcast from `shape`."""
    padded = (1,) * (gradient.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(shape)


def _evaluate(request: Request, return_grad: bool) -> Any:
    per_class = request.terms is terms.CLASS_RATES
    paired, soft = request.rows2 is not None, request.membership is not None
    wanted = Wanted(per_class, return_grad, return_grad and paired, return_grad and soft)
    # PyTorch and JAX differentiate their arrays, so each has an operator of its own.
    if is_tensor(request.rows1):
        import ctrlfast._rates.torch.operator as for_torch

        result: Result = for_torch.rates(request, wanted)
    elif needs_jax(request.rows1, request):
        import ctrlfast._rates.jax.operator as for_jax

        result = for_jax.rates(request, wanted)
    else:
        library = library_of(request.rows1)
        checked, is_usual = native.checked(library, request)
        result = (native.rates if is_usual else execute.rates)(library, checked, wanted)
    value = result.values if per_class else result.total
    if type(value) is np.ndarray:
        value = value[()]
    if not return_grad:
        return value
    if soft:
        given: Array = request.membership
        shape = given.shape if hasattr(given, "shape") else np.shape(given)
        return value, (result.gradient1, _sum_to_shape(result.gradient_membership, shape))
    return value, ((result.gradient1, result.gradient2) if paired else result.gradient1)


def coding_rate(
    Z: Array,
    *,
    eps_sq: float | Array,
    mask: Array | None = None,
    normalize: bool = False,
    return_grad: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """The coding rate R(Z) = ½ logdet(I + d/(nε²) ZᵀZ).

    Parameters
    ----------
    Z : array of shape (..., n, d)
        Rows are samples. A NumPy, CuPy, PyTorch or JAX array.
    eps_sq : float or array
        The squared distortion ε², as a number or a one-element array beside ``Z``.
    mask : array of shape (n,) or (..., n), optional
        True or 1 for the rows that count, and False or 0 for those to drop. Then n counts the
        rows that are kept, entry by entry, and an entry with none gives 0. A dropped row may hold
        anything, and its gradient is zero.
    normalize : bool, default=False
        Divide each row by its norm, or by 1e-12 if that is larger. The derivatives are for the
        rows as they were given.
    return_grad : bool, default=False
        Also return the gradient. PyTorch and JAX inputs differentiate by themselves as well.
    precision : {"auto", "float32", "float64"}, default="auto"
        "auto" redoes ill-conditioned float32 terms in float64, which keeps values within 1e-4 and
        gradients within 1e-3. The other two force one type.
    backend : {"auto", "native", "reference"}, default="auto"
        Where the kernels cannot serve the call, "native" raises, and "auto" warns once and uses
        "reference", which is plain array code.

    Returns
    -------
    value : array of shape (...)
        In the array type of ``Z`` and on its device. It is float64 for float64 or integer input,
        otherwise float32. A batch entry with a NaN or Inf in it gives NaN.
    gradient : array of shape (..., n, d)
        Only with ``return_grad``.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> print(f"{cf.coding_rate([[1, 0], [0, 1]], eps_sq=0.5):.4f}")
    1.0986
    >>> padded, mask = [[3, 0], [0, 4], [7, 7]], [True, True, False]
    >>> print(f"{cf.coding_rate(padded, eps_sq=0.5, mask=mask, normalize=True):.4f}")
    1.0986
    """
    settings = 1, eps_sq, precision, backend, normalize
    request = checks.one_input(terms.CODING_RATE, Z, None, None, mask, *settings)
    return _evaluate(request, return_grad)


def class_rates(
    Z: Array,
    y: Array | None = None,
    *,
    eps_sq: float | Array,
    n_classes: int | None = None,
    membership: Array | None = None,
    mask: Array | None = None,
    normalize: bool = False,
    return_grad: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """The coding rate R(Zⱼ) of each class. An absent class gives 0.

    Parameters
    ----------
    Z : array of shape (..., n, d)
        Rows are samples.
    y : array of shape (n,) or (..., n), optional
        Labels 0…k-1, in any order. Strings are numbered in sorted order. The label of a masked
        row may be anything.
    n_classes : int, optional
        k, by default the largest label plus one. Given it, a GPU call never waits for the device.
        It is required under jit, compile and graph capture.
    membership : array of shape (..., n, k), optional
        Non-negative weights in place of ``y``. Then nⱼ = Σᵢ mᵢⱼ, and the class Gram is
        Zᵀdiag(mⱼ)Z.
    eps_sq, mask, normalize, return_grad, precision, backend
        As in ``coding_rate``.

    Returns
    -------
    values : array of shape (..., k)
        The rate of each class.
    gradient : array of shape (..., n, d)
        Only with ``return_grad``: that of the sum over classes. With ``membership`` it is a pair,
        for ``Z`` and for the weights.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> cf.class_rates([[1, 0], [0, 1], [0, 1]], [0, 0, 1], eps_sq=0.5).round(4)
    array([1.0986, 0.8047])
    """
    settings = n_classes, eps_sq, precision, backend, normalize
    request = checks.one_input(terms.CLASS_RATES, Z, y, membership, mask, *settings)
    return _evaluate(request, return_grad)


def rate_reduction(
    Z: Array,
    y: Array | None = None,
    *,
    eps_sq: float | Array,
    n_classes: int | None = None,
    membership: Array | None = None,
    mask: Array | None = None,
    normalize: bool = False,
    return_grad: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """The rate reduction ΔR = R(Z) - Σⱼ (nⱼ/n) R(Zⱼ).

    Parameters
    ----------
    Z, y, n_classes, membership
        The rows and their classes, as in ``class_rates``.
    eps_sq, mask, normalize, return_grad, precision, backend
        As in ``coding_rate``.

    Returns
    -------
    value : array of shape (...)
        ΔR for each batch entry.
    gradient : array of shape (..., n, d)
        Only with ``return_grad``. With ``membership`` it is a pair, for ``Z`` and for the weights.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> print(f"{cf.rate_reduction([[2, 0], [0, 5]], [0, 1], eps_sq=0.5, normalize=True):.4f}")
    0.2939
    """
    settings = n_classes, eps_sq, precision, backend, normalize
    request = checks.one_input(terms.RATE_REDUCTION, Z, y, membership, mask, *settings)
    return _evaluate(request, return_grad)


def rate_distance(
    Z1: Array,
    Z2: Array,
    y1: Array | None = None,
    y2: Array | None = None,
    *,
    eps_sq: float | Array,
    n_classes: int | None = None,
    mask1: Array | bool | None = None,
    mask2: Array | bool | None = None,
    normalize: bool = False,
    return_grad: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """The distance R([Z1; Z2]) - (n₁R(Z1) + n₂R(Z2))/(n₁ + n₂), which is at least 0.

    With labels it is the sum of that over the classes.

    Parameters
    ----------
    Z1, Z2 : arrays of shape (..., n₁, d) and (..., n₂, d)
        Rows are samples.
    y1, y2 : arrays of shape (..., n₁) and (..., n₂), optional
        Labels, as in ``class_rates``. ``y2`` defaults to ``y1``.
    n_classes : int, optional
        As in ``class_rates``.
    mask1, mask2 : arrays of shape (..., n₁) and (..., n₂), or True, optional
        The ``mask`` of ``coding_rate``, for each input. Pass both or neither. ``True`` keeps every
        row of its input.
    eps_sq, normalize, return_grad, precision, backend
        As in ``coding_rate``.

    Returns
    -------
    value : array of shape (...)
        The distance for each batch entry.
    gradients : pair of arrays
        Only with ``return_grad``: for ``Z1`` and for ``Z2``.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> print(f"{cf.rate_distance([[1, 0]], [[0, 1]], eps_sq=0.5):.4f}")
    0.2939
    """
    if y1 is None and y2 is not None:
        raise ValueError("y2 was given without y1; pass labels for both inputs, or for neither")
    labels = y1, y1 if y2 is None else y2
    settings = n_classes, eps_sq, precision, backend, normalize
    request = checks.two_inputs(terms.RATE_DISTANCE, (Z1, Z2), labels, (mask1, mask2), *settings)
    return _evaluate(request, return_grad)


def ctrl_objective(
    Z: Array,
    Z_hat: Array,
    y: Array,
    *,
    eps_sq: float | Array,
    n_classes: int | None = None,
    mask: Array | bool | None = None,
    mask_hat: Array | bool | None = None,
    normalize: bool = False,
    return_grad: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """ΔR(Z) + ΔR(Ẑ) + Σⱼ distance(Zⱼ, Ẑⱼ), from 3k + 2 factorisations.

    Parameters
    ----------
    Z, Z_hat : arrays of shape (..., n, d)
        The features of the same samples, before and after the closed loop.
    y, n_classes
        The classes of both, as in ``class_rates``.
    mask : array of shape (n,) or (..., n), or True, optional
        As in ``coding_rate``. Like ``y``, it serves both inputs. ``True`` keeps every row.
    mask_hat : array of shape (n,) or (..., n), or True, optional
        Another mask for ``Z_hat``. With it, ``mask`` must be given too.
    eps_sq, normalize, return_grad, precision, backend
        As in ``coding_rate``.

    Returns
    -------
    value : array of shape (...)
        The objective for each batch entry.
    gradients : pair of arrays
        Only with ``return_grad``: for ``Z`` and for ``Z_hat``.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> Z = [[1, 0], [0, 1]]
    >>> print(f"{cf.ctrl_objective(Z, Z, [0, 1], eps_sq=0.5):.4f}")
    0.5878
    """
    if y is None:
        raise ValueError("y must hold one label per row; without classes use rate_distance")
    settings = n_classes, eps_sq, precision, backend, normalize
    masks = mask, mask_hat
    request = checks.two_inputs(terms.CTRL_OBJECTIVE, (Z, Z_hat), (y, y), masks, *settings)
    return _evaluate(request, return_grad)


def rate_from_moment(
    S: Array,
    *,
    eps_sq: float | Array,
    return_grad: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """The coding rate ½ logdet(I + (d/ε²) S), from the moment S = ZᵀZ/n.

    Parameters
    ----------
    S : array of shape (..., d, d)
        Only the lower triangle is read. Sum it in float64: what rounding has taken from it cannot
        be won back here.
    eps_sq, return_grad, precision, backend
        As in ``coding_rate``.

    Returns
    -------
    value : array of shape (...)
        The rate for each batch entry.
    gradient : array of shape (..., d, d)
        Only with ``return_grad``. It is symmetric.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> print(f"{cf.rate_from_moment([[0.5, 0], [0, 0.5]], eps_sq=0.5):.4f}")
    1.0986
    """
    if eps_sq is None:
        raise TypeError("eps_sq must be one positive number, not None")
    request = Request(terms.MATRICES, S, eps_sq=eps_sq, precision=precision, backend=backend)
    return _evaluate(request, return_grad)


def logdet(
    A: Array, *, return_grad: bool = False, precision: str = "auto", backend: str = "auto"
) -> Any:
    """The log-determinant of symmetric positive definite matrices.

    Parameters
    ----------
    A : array of shape (..., m, m)
        Only the lower triangle is read.
    return_grad, precision, backend
        As in ``coding_rate``.

    Returns
    -------
    value : array of shape (...)
        An indefinite or non-finite matrix gives NaN. A singular one gives NaN or the finite logdet
        of a rounding error, so NaN is no test of rank.
    gradient : array of shape (..., m, m)
        Only with ``return_grad``. It is A⁻¹.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> print(f"{cf.logdet([[2, 1], [1, 2]]):.4f}")
    1.0986
    """
    request = Request(terms.MATRICES, A, eps_sq=None, precision=precision, backend=backend)
    return _evaluate(request, return_grad)
