"""A strict stand-in for CuPy 13 over NumPy, so that device paths are tested without a GPU.

It refuses what CuPy refuses: implicit copies to the host, NumPy operands, string and object
arrays, and the functions and keywords that CuPy lacks. It is stricter in one way: NumPy's own
functions do not dispatch to it. It shows nothing about streams, speed or cuSOLVER's rounding.
"""

import functools
import importlib
import operator
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

# Every name below exists in CuPy 13.6.
CONSTANTS = """e inf nan newaxis pi bool_ int8 int16 int32 int64 intp uint8 uint16 uint32 uint64
    float16 float32 float64 floating integer number dtype finfo iinfo issubdtype promote_types
    isscalar"""
UFUNCS = """abs absolute add arccos arcsin arctan2 ceil copysign cos divide equal exp expm1 floor
    floor_divide fmax fmin greater greater_equal hypot isfinite isinf isnan less less_equal log
    log10 log1p log2 logaddexp logical_and logical_not logical_or maximum minimum mod multiply
    negative not_equal power reciprocal rint sign sin sqrt square subtract tanh"""
FUNCTIONS = """all allclose amax amin any arange argmax argmin argpartition argsort argwhere
    array_equal array_split ascontiguousarray asfortranarray atleast_1d atleast_2d average bincount
    broadcast_arrays broadcast_to can_cast clip column_stack concatenate copy copyto count_nonzero
    cumprod cumsum diag diag_indices diagonal diff dot einsum empty empty_like expand_dims eye
    fill_diagonal flatnonzero flip full full_like histogram hstack identity isclose isin ix_ kron
    linspace matmul max may_share_memory mean median min moveaxis nan_to_num nanmax nanmean nanmin
    nansum ndim nonzero ones ones_like outer pad partition percentile prod quantile ravel repeat
    reshape result_type roll round searchsorted shape shares_memory size sort split squeeze stack
    std sum swapaxes take take_along_axis tensordot tile trace transpose tril tril_indices triu
    triu_indices unique var vdot vstack where zeros zeros_like"""
LINALG = "det eigh eigvalsh lstsq matrix_power matrix_rank norm pinv qr slogdet svd"
METHODS = """all any argmax argmin argsort astype clip copy cumsum diagonal dot fill flatten max
    mean min nonzero prod ravel repeat reshape round sort squeeze std sum swapaxes take trace
    transpose var view"""
MISSING_KEYWORDS = {"where", "initial", "hermitian", "rtol", "stable", "device", "upper", "like"}


class Device:
    def __init__(self, device=0):
        self.id = int(getattr(device, "id", device or 0))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        return None

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __hash__(self):
        return self.id

    def synchronize(self):
        return None


class ndarray:
    """A host array that only the functions of the stand-in can read."""

    __module__ = "cupy"
    __array_ufunc__ = None
    __hash__ = None
    device = Device()

    def __init__(self, host):
        if host.dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {host.dtype}")
        self._host = host

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def get(self, stream=None, order="C"):
        return self._host.copy(order)

    @property
    def data(self):
        return SimpleNamespace(ptr=self._host.ctypes.data)

    @property
    def T(self):
        return ndarray(self._host.T)

    def __getitem__(self, index):
        return _wrap(self._host[_index(index)])

    def __setitem__(self, index, value):
        self._host[_index(index)] = _unwrap(value)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __repr__(self):
        return f"cupy.{self._host!r}"


def _wrap(value):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value))
    if isinstance(value, tuple):
        return tuple(_wrap(item) for item in value)
    if isinstance(value, list):
        return [_wrap(item) for item in value]
    return value


def _unwrap(value, host_allowed=False):
    if isinstance(value, ndarray):
        return value._host
    if isinstance(value, np.ndarray) and not host_allowed:
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, list | tuple):
        items = [_unwrap(item, host_allowed) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _index(index):
    """CuPy takes index arrays from either side."""
    if isinstance(index, tuple):
        return tuple(_index(item) for item in index)
    if isinstance(index, slice):
        bounds = (index.start, index.stop, index.step)
        return slice(*(None if bound is None else int(bound) for bound in bounds))
    return _unwrap(index, host_allowed=True)


def _lift(function, name):
    def lifted(*args, **kwargs):
        missing = MISSING_KEYWORDS.intersection(kwargs) - ({"rtol"} if "close" in name else set())
        if missing:
            raise TypeError(f"{name}() got an unexpected keyword argument {missing.pop()!r}")
        if name == "repeat" and isinstance(args[1], ndarray):
            raise ValueError("cupy.ndarray cannot be specified as `repeats` argument")
        if name == "searchsorted" and not isinstance(args[1], ndarray):
            raise NotImplementedError("Only int or ndarray are supported for v")
        operands = _unwrap(args)
        with np.errstate(all="ignore"):
            result = function(*operands, **{key: _unwrap(v) for key, v in kwargs.items()})
        if kwargs.get("out") is not None:
            return kwargs["out"]
        if args and isinstance(args[0], ndarray) and result is operands[0]:
            return args[0]
        return _wrap(np.bool_(result) if name in ("allclose", "array_equal") else result)

    return lifted


def _operator(function):
    def checked(*operands):
        if any(isinstance(operand, list | tuple) for operand in operands):
            raise TypeError("Unsupported type: a list or tuple is not an operand")
        return function(*operands)

    return _lift(checked, function.__name__)


def _nan_on_failure(function):
    """cuSOLVER's status is not read by default: a failed factorisation raises nothing."""

    def quiet(a, *rest):
        try:
            return function(a, *rest)
        except np.linalg.LinAlgError:
            if a.ndim > 2:
                return np.stack([quiet(*operands) for operands in zip(a, *rest, strict=True)])
            return np.full_like(rest[0] if rest else a, np.nan)

    return quiet


def _array(obj, dtype=None, copy=True, order="K"):
    return ndarray(np.array(_unwrap(obj, host_allowed=True), dtype, order=order))


def _asarray(a, dtype=None, order=None):
    if not isinstance(a, ndarray):
        return _array(a, dtype, order=order or "K")
    host = np.asarray(a._host, dtype, order)
    return a if host is a._host else ndarray(host)


def _complete_ndarray():
    for name in ["shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes", "flags"]:
        setattr(ndarray, name, property(operator.attrgetter(f"_host.{name}")))
    for name in METHODS.split():
        setattr(ndarray, name, _lift(getattr(np.ndarray, name), name))
    on_host = "item tolist __len__ __bool__ __int__ __float__ __format__"
    for name in [*on_host.split(), "__dlpack__", "__dlpack_device__"]:
        setattr(ndarray, name, functools.partialmethod(_call_on_host, name))
    binary = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"]
    names = [prefix + name for name in [*binary, "xor"] for prefix in ("", "r", "i")]
    for name in [*names, "neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"]:
        setattr(ndarray, f"__{name}__", _operator(getattr(np.ndarray, f"__{name}__")))


def _call_on_host(array, name, *args, **kwargs):
    return getattr(array._host, name)(*args, **kwargs)


def _build_module():
    module = ModuleType("cupy")
    vars(module).update({name: getattr(np, name) for name in CONSTANTS.split()})
    vars(module).update({name: _lift(getattr(np, name), name) for name in FUNCTIONS.split()})
    vars(module).update({name: _lift(getattr(np, name), name) for name in UFUNCS.split()})
    module.add.at = _lift(np.add.at, "at")
    module.ndarray, module.array, module.asarray = ndarray, _array, _asarray
    module.asnumpy = lambda a: a.get() if isinstance(a, ndarray) else np.asarray(a)
    module.from_dlpack = lambda a: ndarray(np.from_dlpack(a))
    module.get_array_module = lambda *arrays: (
        module if any(isinstance(a, ndarray) for a in arrays) else np
    )
    module.linalg = SimpleNamespace(
        LinAlgError=np.linalg.LinAlgError,
        **{name: _lift(getattr(np.linalg, name), name) for name in LINALG.split()},
        **{
            name: _lift(_nan_on_failure(getattr(np.linalg, name)), name)
            for name in ("cholesky", "inv", "solve")
        },
    )
    stream = SimpleNamespace(ptr=0, synchronize=lambda: None)
    module.cuda = SimpleNamespace(Device=Device, get_current_stream=lambda device_id=-1: stream)
    return module


_complete_ndarray()
STANDIN = _build_module()


@functools.cache
def real_cupy():
    """CuPy itself, where it is installed and has a device; otherwise None."""
    try:
        module = importlib.import_module("cupy")
    except ImportError:
        return None
    return module if module.cuda.is_available() else None


@pytest.fixture
def cupy(monkeypatch):
    """CuPy where a device exists; otherwise the stand-in, importable as `cupy` in this test."""
    if real_cupy() is None:
        monkeypatch.setitem(sys.modules, "cupy", STANDIN)
    return sys.modules["cupy"]
