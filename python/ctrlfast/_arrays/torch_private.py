"""Every private name of PyTorch's that ctrlfast uses, each with a public way round.

The public way is slower, and is taken where the name is missing. tests/rates/pytorch tests what
each name does, and removes each in turn.
"""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.optim.adam import adam


def _find(path: str) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return None


class _Probe(torch.autograd.Function):
    """torch.func refuses a Function that has no `setup_context`."""

    forward = staticmethod(lambda ctx: None)


def _refuses_probe() -> bool:
    try:
        _Probe.apply()
    except RuntimeError:
        return True
    return False


_UNUSED = torch.empty(0, device="cpu")


def _unpacked_level() -> int:
    """Outside forward mode there is nothing to unpack, and the tensor itself comes back."""
    return -1 if forward_ad.unpack_dual(_UNUSED).primal is _UNUSED else 0


# Inside torch.func, `requires_grad` tells only of the innermost transform.
is_transformed = _find("_C._are_functorch_transforms_active") or (
    torch.compiler.assume_constant_result(_refuses_probe)
)
# Modes, such as those of make_fx and of fake tensors, that must see every operation. To assume one
# only sends each call through the registered operator.
dispatch_modes = _find("_C._len_torch_dispatch_stack") or (lambda: 1)
# Whether the running backward pass leaves its graph for another. To assume so costs a copy.
keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph") or (lambda: True)
# How often a tensor has been changed in place. Where this is None, inputs are copied or saved.
version: Any = operator.attrgetter("_version") if _find("Tensor._version") else None
# The public call builds a Stream object, which costs as much as a small launch.
raw_stream = _find("_C._cuda_getCurrentRawStream") or (
    lambda device: torch.cuda.current_stream(device).cuda_stream
)
# The type that the bindings may read in C. Where this is None, they ask Python about each tensor.
exchanged_type = Tensor if _find("Tensor.__dlpack_c_exchange_api__") else None
# The level of forward mode, which is -1 outside it.
dual_level: Callable[[], int] = (
    functools.partial(getattr, forward_ad, "_current_level")
    if hasattr(forward_ad, "_current_level")
    else _unpacked_level
)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` outside torch.func, less the Python that finds out whether it is inside."""
    method = (_find("_C._FunctionBase.__dict__") or {}).get("apply")
    return function.apply if method is None else method.__get__(None, function)


# The groups that this process has given to a loss, by name.
GROUPS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def process_group(name: Any) -> Any:
    if resolve := _find("distributed.distributed_c10d._resolve_process_group"):
        return resolve(name)
    world = torch.distributed.group.WORLD
    group = world if world is not None and world.group_name == name else GROUPS.get(name)
    if group is None:
        raise RuntimeError(f"the process group {name!r} is not known; make the loss anew with it")
    return group


def keep_in_order(overload: Any, caller: Callable[..., Any]) -> Callable[..., Any]:
    """Stop a compiler from moving or dropping the calls that `caller` makes of an operator.

    The result takes the place of `caller`. The public way breaks the compiler's graph there.
    """
    try:
        from torch._higher_order_ops import effects

        effects._register_effectful_op(overload, effects._EffectType.ORDERED)
    except (ImportError, AttributeError):
        return torch.compiler.disable(caller)
    return caller


def adam_step(*tensors: Tensor, rate: float) -> None:
    """torch.optim.Adam(fused=True), less its Python, on a weight, its gradient and their state.

    The state is the first moment, the second moment and the number of steps.
    """
    weights, gradients, first, second, steps = ([x] for x in tensors)
    settings: Any = {"lr": rate, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
    settings |= {"amsgrad": False, "maximize": False}
    if fused := getattr(torch, "_fused_adam_", None):
        fused(weights, gradients, first, second, [], [steps[0].add_(1)], **settings)
    else:
        adam(weights, gradients, first, second, [], steps, capturable=steps[0].is_cuda, **settings)
