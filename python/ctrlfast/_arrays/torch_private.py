"""Every private name of PyTorch's that ctrlfast uses. tests/rates/pytorch tests each one."""

import operator
from collections.abc import Callable
from typing import Any

import torch

# Inside torch.func, `requires_grad` tells only of the innermost transform.
is_transformed = torch._C._are_functorch_transforms_active
# Modes, such as those of make_fx and of fake tensors, that must see every operation.
dispatch_modes = torch._C._len_torch_dispatch_stack
# Whether the running backward pass leaves its graph for another.
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
# How often a tensor has been changed in place.
version = operator.attrgetter("_version")
# Of the module `forward_ad`: -1 outside forward mode.
DUAL_LEVEL = "_current_level"


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` outside torch.func, less the Python that finds out whether it is inside."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def raw_stream(device: int) -> int:
    """The public call builds a Stream object, which costs as much as a small launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def process_group(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def keep_in_order(overload: Any) -> None:
    """Stop a compiler from moving or dropping calls of a registered operator."""
    from torch._higher_order_ops import effects

    effects._register_effectful_op(overload, effects._EffectType.ORDERED)
