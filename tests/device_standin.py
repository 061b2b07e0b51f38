"""A strict stand-in for CuPy over NumPy, so that device paths are tested without a GPU.

It refuses what CuPy refuses: implicit copies to the host, NumPy operands, string and object
arrays, and the functions and keywords that CuPy lacks. It is stricter in one way: NumPy's own
functions do not dispatch to it. It shows nothing about streams, speed or cuSOLVER's rounding.
"""

import functools
import importlib.util
import inspect
import operator
import re
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest

# test_device_standin.py holds these names and parameters against CuPy's own.
CONSTANTS = """e inf nan newaxis pi bool_ int8 int16 int32 int64 intp uint8 uint16 uint32 uint64
    float16 float32 float64 floating integer number dtype finfo iinfo issubdtype promote_types
    isscalar"""
UFUNCS = """abs absolute add arccos arcsin arctan2 ceil copysign cos divide equal exp exp2 expm1
    floor floor_divide fmax fmin frexp greater greater_equal hypot isfinite isinf isnan ldexp less
    less_equal log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum
    minimum mod multiply negative not_equal power reciprocal rint sign signbit sin sqrt square
    subtract tanh"""
# The parameters that CuPy and NumPy share, in CuPy's order. A question mark is a default value.
UFUNC_PARAMETERS = "*args,out?,casting?,dtype?"
FUNCTIONS = """
    all(a,axis?,out?,keepdims?) allclose(a,b,rtol?,atol?,equal_nan?) amax(a,axis?,out?,keepdims?)
    amin(a,axis?,out?,keepdims?) any(a,axis?,out?,keepdims?) append(arr,values,axis?)
    arange(start,stop?,step?,dtype?) argmax(a,axis?,*,out?,keepdims?)
    argmin(a,axis?,*,out?,keepdims?) argpartition(a,kth,axis?) argsort(a,axis?,kind?) argwhere(a)
    array_equal(a1,a2,equal_nan?) array_split(ary,indices_or_sections,axis?)
    ascontiguousarray(a,dtype?) asfortranarray(a,dtype?) atleast_1d(*args) atleast_2d(*args)
    average(a,axis?,weights?,returned?,*,keepdims?) bincount(x,weights?,minlength?)
    broadcast_arrays(*args) broadcast_to(array,shape) can_cast(from_,to,casting?)
    clip(a,a_min,a_max,out?) column_stack(tup) concatenate(tup,axis?,out?,*,dtype?,casting?)
    copy(a,order?) copyto(dst,src,casting?,where?) count_nonzero(a,axis?)
    cov(a,y?,rowvar?,bias?,ddof?,fweights?,aweights?,*,dtype?) cumprod(a,axis?,dtype?,out?)
    cumsum(a,axis?,dtype?,out?) diag(v,k?) diag_indices(n,ndim?) diagonal(a,offset?,axis1?,axis2?)
    diff(a,n?,axis?,prepend?,append?) digitize(x,bins,right?) dot(a,b,out?)
    einsum(*args,dtype?,optimize?) empty(shape,dtype?,order?)
    empty_like(prototype,dtype?,order?,subok?,shape?) expand_dims(a,axis) eye(N,M?,k?,dtype?,order?)
    fill_diagonal(a,val,wrap?) flatnonzero(a) flip(a,axis?) full(shape,fill_value,dtype?,order?)
    full_like(a,fill_value,dtype?,order?,subok?,shape?) histogram(x,bins?,range?,density?,weights?)
    hstack(tup,*,dtype?,casting?) identity(n,dtype?) inner(a,b) interp(x,xp,fp,left?,right?,period?)
    isclose(a,b,rtol?,atol?,equal_nan?) isin(element,test_elements,assume_unique?,invert?)
    ix_(*args) kron(a,b) lexsort(keys) linspace(start,stop,num?,endpoint?,retstep?,dtype?,axis?)
    matmul(*args,casting?,dtype?,out?) max(a,axis?,out?,keepdims?) may_share_memory(a,b,max_work?)
    mean(a,axis?,dtype?,out?,keepdims?) median(a,axis?,out?,overwrite_input?,keepdims?)
    meshgrid(*args) min(a,axis?,out?,keepdims?) moveaxis(a,source,destination)
    nan_to_num(x,copy?,nan?,posinf?,neginf?) nanargmax(a,axis?,dtype?,out?,keepdims?)
    nanargmin(a,axis?,dtype?,out?,keepdims?) nanmax(a,axis?,out?,keepdims?)
    nanmean(a,axis?,dtype?,out?,keepdims?) nanmin(a,axis?,out?,keepdims?)
    nansum(a,axis?,dtype?,out?,keepdims?) ndim(a) nonzero(a) ones(shape,dtype?,order?)
    ones_like(a,dtype?,order?,subok?,shape?) outer(a,b,out?)
    pad(array,pad_width,mode?,*,constant_values?) partition(a,kth,axis?)
    percentile(a,q,axis?,out?,overwrite_input?,method?,keepdims?)
    prod(a,axis?,dtype?,out?,keepdims?) ptp(a,axis?,out?,keepdims?)
    put_along_axis(arr,indices,values,axis)
    quantile(a,q,axis?,out?,overwrite_input?,method?,keepdims?) ravel(a,order?)
    repeat(a,repeats,axis?) reshape(a,newshape,order?) result_type(*args) roll(a,shift,axis?)
    round(a,decimals?,out?) searchsorted(a,v,side?,sorter?) setdiff1d(ar1,ar2,assume_unique?)
    shape(a) shares_memory(a,b,max_work?) size(a,axis?) sort(a,axis?,kind?)
    split(ary,indices_or_sections,axis?) squeeze(a,axis?) stack(tup,axis?,out?,*,dtype?,casting?)
    std(a,axis?,dtype?,out?,ddof?,keepdims?) sum(a,axis?,dtype?,out?,keepdims?)
    swapaxes(a,axis1,axis2) take(a,indices,axis?,out?) take_along_axis(a,indices,axis)
    tensordot(a,b,axes?) tile(A,reps) trace(a,offset?,axis1?,axis2?,dtype?,out?) transpose(a,axes?)
    tril(m,k?) tril_indices(n,k?,m?) triu(m,k?) triu_indices(n,k?,m?)
    unique(ar,return_index?,return_inverse?,return_counts?,axis?,*,equal_nan?)
    unravel_index(indices,dims,order?) var(a,axis?,dtype?,out?,ddof?,keepdims?) vdot(a,b)
    vstack(tup,*,dtype?,casting?) where(condition,x?,y?) zeros(shape,dtype?,order?)
    zeros_like(a,dtype?,order?,subok?,shape?)"""
LINALG = """
    cholesky(a) det(a) eigh(a,UPLO?) eigvalsh(a,UPLO?) inv(a) lstsq(a,b,rcond?) matrix_power(M,n)
    matrix_rank(M,tol?) norm(x,ord?,axis?,keepdims?) pinv(a,rcond?) qr(a,mode?) slogdet(a)
    solve(a,b) svd(a,full_matrices?,compute_uv?)"""
METHODS = """
    all(axis?,out?,keepdims?) any(axis?,out?,keepdims?) argmax(axis?,*,out?,keepdims?)
    argmin(axis?,*,out?,keepdims?) argsort(axis?,kind?) astype(dtype,order?,casting?,subok?,copy?)
    clip(min?,max?,out?) copy(order?) cumsum(axis?,dtype?,out?) diagonal(offset?,axis1?,axis2?)
    dot(b,out?) fill(value) flatten(order?) max(axis?,out?,keepdims?)
    mean(axis?,dtype?,out?,keepdims?) min(axis?,out?,keepdims?) nonzero()
    prod(axis?,dtype?,out?,keepdims?) ravel(order?) repeat(repeats,axis?) reshape(*args,order?)
    round(decimals?,out?) sort(axis?,kind?) squeeze(axis?) std(axis?,dtype?,out?,ddof?,keepdims?)
    sum(axis?,dtype?,out?,keepdims?) swapaxes(axis1,axis2) take(indices,axis?,out?)
    trace(offset?,axis1?,axis2?,dtype?,out?) transpose(*args) var(axis?,dtype?,out?,ddof?,keepdims?)
    view(dtype?,type?)"""


class Device:
    mem_info = (80 * 10**9, 80 * 10**9)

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
        if host.dtype.kind not in "biufc" and host.dtype.name != "bfloat16":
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


def signature_of(parameters):
    """The signature that a list such as "a,axis?,*,out?" stands for."""
    made, kind = [], inspect.Parameter.POSITIONAL_OR_KEYWORD
    for word in filter(None, parameters.split(",")):
        if word.startswith("*"):
            kind = inspect.Parameter.KEYWORD_ONLY
            made += (
                [inspect.Parameter(word[1:], inspect.Parameter.VAR_POSITIONAL)] if word[1:] else []
            )
        else:
            default = None if word.endswith("?") else inspect.Parameter.empty
            made.append(inspect.Parameter(word.rstrip("?"), kind, default=default))
    return inspect.Signature(made)


def entries(table):
    """The names of a table, each with its parameters."""
    return re.findall(r"(\w+)\((.*?)\)", table)


def _lift(function, name, parameters="*args"):
    signature = signature_of(parameters)

    @functools.cache
    def check_call(n_positional, *keywords):
        try:
            signature.bind(*range(n_positional), **dict.fromkeys(keywords))
        except TypeError as error:
            raise TypeError(f"CuPy's {name}() cannot be called so: {error}") from None

    def lifted(*args, **kwargs):
        check_call(len(args), *kwargs)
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
    for name, parameters in entries(METHODS):
        setattr(ndarray, name, _lift(getattr(np.ndarray, name), name, f"self,{parameters}"))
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
    module = importlib.util.module_from_spec(ModuleSpec("cupy", None))
    vars(module).update({name: getattr(np, name) for name in CONSTANTS.split()})
    for name, parameters in entries(FUNCTIONS) + [(u, UFUNC_PARAMETERS) for u in UFUNCS.split()]:
        setattr(module, name, _lift(getattr(np, name), name, parameters))
    module.add.at = _lift(np.add.at, "at")
    module.ndarray, module.array, module.asarray = ndarray, _array, _asarray
    module.asnumpy = lambda a: a.get() if isinstance(a, ndarray) else np.asarray(a)
    module.from_dlpack = lambda a: ndarray(np.from_dlpack(a))
    module.get_array_module = lambda *arrays: (
        module if any(isinstance(a, ndarray) for a in arrays) else np
    )
    module.linalg = SimpleNamespace(LinAlgError=np.linalg.LinAlgError)
    for name, parameters in entries(LINALG):
        function = getattr(np.linalg, name)
        if name in ("cholesky", "inv", "solve"):
            function = _nan_on_failure(function)
        setattr(module.linalg, name, _lift(function, name, parameters))
    pool = SimpleNamespace(free_bytes=lambda: 0, used_bytes=lambda: 0, get_limit=lambda: 0)
    module.get_default_memory_pool = lambda: pool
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


# The mark lets `-m gpu` select every test that takes the fixture.
@pytest.fixture(params=[pytest.param("cupy", marks=pytest.mark.gpu)])
def cupy(monkeypatch):
    """CuPy where a device exists; otherwise the stand-in, importable as `cupy` in this test."""
    if real_cupy() is None:
        monkeypatch.setitem(sys.modules, "cupy", STANDIN)
    return sys.modules["cupy"]
