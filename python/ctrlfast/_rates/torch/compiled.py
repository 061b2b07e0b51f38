"""What only compiled code needs. Importing this loads the compiler, which is slow."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from ctrlfast._arrays.torch import TORCH

# By name, since a class cannot be an argument in a graph.
from ctrlfast._rates.torch.arguments import FUNCTIONS


def eps_sq_argument(eps_sq: float, like: torch.Tensor) -> float | torch.Tensor:
    """A number that has been seen to change becomes a tensor, or each value would recompile."""
    return eps_sq if has_static_value(eps_sq) else TORCH.empty((), like).fill_(1) * eps_sq


@torch.compiler.allow_in_graph
def apply(name: str, *arguments: Any) -> Any:
    """Dynamo would break its graph at a Function with rules for vmap and forward mode."""
    return FUNCTIONS[name].apply(*arguments)
