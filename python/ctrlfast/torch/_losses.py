"""The loss modules. Each holds its settings as attributes, which may be changed between steps."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ctrlfast._arrays.torch import TORCH
from ctrlfast._rates import checks, losses
from ctrlfast._rates.terms import TOTAL_ALONE, Request, Terms, Wanted
from ctrlfast._rates.torch import operator


@functools.lru_cache(256, typed=True)
def _known_terms(build: Callable[..., Terms], *weights: float) -> Terms:
    return build(*weights)


def _terms(build: Callable[..., Terms], *weights: float) -> Terms:
    """`build(*weights)`, once for each set of weights."""
    if not torch.compiler.is_compiling():
        try:
            return _known_terms(build, *weights)
        except TypeError:
            pass  # A weight that has no hash is named below.
    return build(*weights)


class _Loss(torch.nn.Module):
    def __init__(
        self,
        eps_sq: float | Tensor,
        n_classes: int | None,
        group: "torch.distributed.ProcessGroup | None",
        precision: str,
        backend: str,
    ) -> None:
        super().__init__()
        checks.check_options(precision, backend)
        if not isinstance(eps_sq, Tensor):
            eps_sq = checks.check_eps_sq(TORCH, eps_sq, None)
        self.eps_sq = eps_sq
        self.n_classes = None if n_classes is None else checks.check_class_count(n_classes)
        self.precision = precision
        self.backend = backend
        # The name, unlike the group, survives deepcopy and can be an argument of an operator.
        self._group_name = None
        if group is not None:
            from ctrlfast.torch import _distributed

            self._group_name = _distributed.name_of(group)

    def _evaluate(
        self,
        terms: Terms,
        Z: Tensor,
        Z_hat: Tensor | None = None,
        y: Tensor | None = None,
        membership: Tensor | None = None,
        with_parts: bool = False,
    ) -> tuple[Tensor, Any, Any, Tensor | int]:
        """The mean loss, the terms' values, the classes' shares, and the number of rows.

        The values and the shares may be None unless `with_parts` is set.
        """
        if not isinstance(Z, Tensor):
            raise TypeError(f"Z is a {type(Z).__name__}, not a tensor; pass torch.as_tensor(Z)")
        request = Request(
            terms=terms,
            rows1=Z,
            rows2=Z_hat,
            labels1=y,
            labels2=None if Z_hat is None else y,
            membership=membership,
            n_classes=self.n_classes,
            eps_sq=self.eps_sq,
            precision=self.precision,
            backend=self.backend,
        )
        values = shares = None
        if self._group_name is not None:
            from ctrlfast.torch import _distributed

            total, values, shares, n = _distributed.rates(request, self._group_name)
        elif with_parts:
            request = checks.check(TORCH, request)
            total, values, *_ = operator.rates(request, Wanted(values=True))
            n = Z.shape[-2]
            shares = operator.class_sizes(request) / n
        else:
            total, n = operator.rates(request, TOTAL_ALONE).total, Z.shape[-2]
        return total.mean() if total.ndim else total, values, shares, n

    def extra_repr(self) -> str:
        shown = {k: v for k, v in vars(self).items() if not k.startswith("_") and k != "training"}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())


class MCR2Loss(_Loss):
    """Maximal coding rate reduction, to be minimised: -R(Z) + Σⱼ πⱼ R(Zⱼ) by default.

    Args:
        eps_sq: The squared distortion ε². A one-element tensor may change between steps with no
            recompile, and gets a gradient if it requires one.
        n_classes: By default the largest label plus one. It is required under compile and graph
            capture, and spares a wait for the device.
        expansion_weight: Multiplies R(Z).
        expansion_scale: Multiplies α inside R(Z), and not inside the class rates.
        compression_weight: Multiplies Σⱼ πⱼ R(Zⱼ).
        group: A `torch.distributed` process group. The loss is then that of the rows of all its
            ranks, and each rank's gradient is scaled for the averaging that DDP does.
        precision: As in `ctrlfast.coding_rate`.
        backend: As in `ctrlfast.coding_rate`.
    """

    def __init__(
        self,
        *,
        eps_sq: float | Tensor,
        n_classes: int | None = None,
        expansion_weight: float = 1.0,
        expansion_scale: float = 1.0,
        compression_weight: float = 1.0,
        group: "torch.distributed.ProcessGroup | None" = None,
        precision: str = "auto",
        backend: str = "auto",
    ) -> None:
        super().__init__(eps_sq, n_classes, group, precision, backend)
        self.expansion_weight = expansion_weight
        self.expansion_scale = expansion_scale
        self.compression_weight = compression_weight

    def forward(
        self,
        Z: Tensor,
        y: Tensor | None = None,
        *,
        membership: Tensor | None = None,
        return_parts: bool = False,
    ) -> Any:
        """The loss of rows Z (..., n, d), averaged over the leading axes.

        Classes come from labels `y` or soft weights `membership`, as in `ctrlfast.class_rates`.
        With `return_parts` the result is `(loss, parts)`, where `parts` is a dict of detached
        tensors from the same factorisations: "rate", "class_rates" and "compression".
        """
        weights = self.expansion_weight, self.expansion_scale, self.compression_weight
        if (y is None) == (membership is None):
            checks.require_classes(y, membership)
        terms = _terms(losses.mcr2_terms, *weights)
        loss, values, shares, _ = self._evaluate(terms, Z, None, y, membership, return_parts)
        return (loss, losses.mcr2_parts(values, shares)) if return_parts else loss


class TotalCodingRateLoss(_Loss):
    """-R(Z), which keeps features from collapsing.

    Args:
        weight: Multiplies the loss.
        balance: Also multiply it by (d + n)/(dn), where n counts the rows of all ranks.

    Other arguments are as in `MCR2Loss`.
    """

    def __init__(
        self,
        *,
        eps_sq: float | Tensor,
        weight: float = 1.0,
        balance: bool = False,
        group: "torch.distributed.ProcessGroup | None" = None,
        precision: str = "auto",
        backend: str = "auto",
    ) -> None:
        super().__init__(eps_sq, None, group, precision, backend)
        self.weight = weight
        self.balance = balance

    def forward(self, Z: Tensor, *, return_parts: bool = False) -> Any:
        """The loss of Z (..., n, d), averaged over the leading axes, such as views.

        The one part is "rate".
        """
        terms = _terms(losses.total_coding_rate_terms, self.weight)
        loss, values, _, n = self._evaluate(terms, Z, with_parts=return_parts)
        if self.balance:
            loss = loss * (1 / n + 1 / Z.shape[-1])
        return (loss, {"rate": values[..., 0]}) if return_parts else loss


class CTRLLoss(_Loss):
    """The encoder's loss in closed-loop transcription: -(ΔR(Z) + ΔR(Ẑ) + Σⱼ distance(Zⱼ, Ẑⱼ)).

    The decoder minimises its negative.

    Args:
        reduction_weight: Multiplies ΔR(Z).
        reduction_hat_weight: Multiplies ΔR(Ẑ).
        distance_weight: Multiplies the sum of the distances.

    Other arguments are as in `MCR2Loss`.
    """

    def __init__(
        self,
        *,
        eps_sq: float | Tensor,
        n_classes: int | None = None,
        reduction_weight: float = 1.0,
        reduction_hat_weight: float = 1.0,
        distance_weight: float = 1.0,
        group: "torch.distributed.ProcessGroup | None" = None,
        precision: str = "auto",
        backend: str = "auto",
    ) -> None:
        super().__init__(eps_sq, n_classes, group, precision, backend)
        self.reduction_weight = reduction_weight
        self.reduction_hat_weight = reduction_hat_weight
        self.distance_weight = distance_weight

    def forward(
        self, Z: Tensor, Z_hat: Tensor, y: Tensor | None = None, *, return_parts: bool = False
    ) -> Any:
        """The loss of Z and Ẑ, both (..., n, d), averaged over the leading axes.

        Without `y` all rows are of one class, and only the distance remains. The parts are "rate",
        "class_rates" and "reduction", the same three ending in "_hat", and "distance".
        """
        weights = self.reduction_weight, self.reduction_hat_weight, self.distance_weight
        if y is None:
            checks.require_pairs(TORCH, Z, Z_hat, y)
        terms = _terms(losses.ctrl_terms, *weights)
        loss, values, shares, _ = self._evaluate(terms, Z, Z_hat, y, None, return_parts)
        return (loss, losses.ctrl_parts(values, shares)) if return_parts else loss
