"""The loss modules. Each holds its settings as attributes, which may be changed between steps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ctrlfast._arrays.torch import TORCH
from ctrlfast._rates import checks, losses, native
from ctrlfast._rates.terms import CTRL_OBJECTIVE, TOTAL_ALONE, Request, Terms, Wanted
from ctrlfast._rates.torch import operator
from ctrlfast._rates.torch.curvature import OPERATIONS


@functools.lru_cache(256, typed=True)
def _known_terms(build: Callable[..., Terms], factor: float, *weights: float) -> Terms:
    return build(*weights).times(factor)


def _terms(build: Callable[..., Terms], factor: float, weights: Sequence[float]) -> Terms:
    """`build(*weights)` times `factor`, once for each set of them."""
    if not torch.compiler.is_compiling():
        try:
            return _known_terms(build, factor, *weights)
        except TypeError:
            pass  # A weight that has no hash is named below.
    return build(*weights).times(factor)


class _Loss(torch.nn.Module):
    # For losses that were pickled before there was such a setting.
    normalize = False

    def __init__(
        self,
        eps_sq: float | Tensor,
        n_classes: int | None,
        normalize: bool,
        group: "torch.distributed.ProcessGroup | None",
        precision: str,
        backend: str,
    ) -> None:
        super().__init__()
        checks.check_options(precision, backend, normalize)
        if not isinstance(eps_sq, Tensor):
            eps_sq = checks.check_eps_sq(TORCH, eps_sq, None)
        self.eps_sq = eps_sq
        self.n_classes = None if n_classes is None else checks.check_class_count(n_classes)
        self.normalize = normalize
        self.precision = precision
        self.backend = backend
        # The name, unlike the group, survives deepcopy and can be an argument of an operator.
        self._group_name = None
        if group is not None:
            from ctrlfast.torch import _distributed

            self._group_name = _distributed.name_of(group)

    def _evaluate(
        self,
        build: Callable[..., Terms],
        weights: Sequence[float],
        inputs: Sequence[Any],
        masks: tuple[Any, Any],
        with_parts: bool,
        balance: bool = False,
    ) -> tuple[Tensor, Any, Any]:
        """The mean loss and, at least `with_parts`, the terms' values and the classes' shares.

        `inputs` are the fields of the request from `rows1` to `membership`.
        """
        Z, factor = inputs[0], None
        if not isinstance(Z, Tensor):
            raise TypeError(f"Z is a {type(Z).__name__}, not a tensor; pass torch.as_tensor(Z)")
        if (Z.ndim > 2 or balance) and TORCH.is_eager() and not Z.is_nested:
            is_whole = self._group_name is None and masks[0] is None
            factor = losses.mean_factor(Z.shape, balance) if is_whole or not balance else None
        settings = self.n_classes, self.eps_sq, self.precision, self.backend, self.normalize
        fields: Any = _terms(build, factor or 1.0, weights), *inputs, *settings, *masks
        request: Request = Request(*fields)
        values = shares = None
        if self._group_name is not None:
            from ctrlfast.torch import _distributed

            total, values, shares, n = _distributed.rates(request, self._group_name)
        elif with_parts or (balance and request.mask1 is not None):
            is_eager = TORCH.is_eager()
            request = (
                native.checked(TORCH, request)[0] if is_eager else checks.check(TORCH, request)
            )
            total, values, *_ = operator.rates(request, Wanted(values=True))
            shares, n = losses.class_shares(TORCH, OPERATIONS, request)
        else:
            total, n = operator.rates(request, TOTAL_ALONE).total, Z.shape[-2]
        if total.ndim or balance:
            total = losses.mean_loss(total, factor, (n, Z.shape[-1]) if balance else None)
        return total, values, shares

    def extra_repr(self) -> str:
        shown = {k: v for k, v in vars(self).items() if not k.startswith("_") and k != "training"}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())


class MCR2Loss(_Loss):
    """Maximal coding rate reduction, to be minimised: -R(Z) + Σⱼ πⱼ R(Zⱼ) by default.

    Parameters
    ----------
    eps_sq : float or Tensor
        The squared distortion ε². A one-element tensor may change between steps with no recompile,
        and gets a gradient if it requires one.
    n_classes : int, optional
        By default the largest label plus one. It is required under compile and graph capture, and
        spares a wait for the device.
    expansion_weight : float, default=1.0
        Multiplies R(Z).
    expansion_scale : float, default=1.0
        Multiplies α inside R(Z), and not inside the class rates.
    compression_weight : float, default=1.0
        Multiplies Σⱼ πⱼ R(Zⱼ).
    normalize : bool, default=False
        Scale each row to unit length inside the kernels, in place of ``F.normalize``.
    group : torch.distributed.ProcessGroup, optional
        The loss is then that of the rows of all its ranks, and each rank's gradient is scaled for
        the averaging that DDP does.
    precision, backend : str, default="auto"
        As in ``ctrlfast.coding_rate``.

    Examples
    --------
    >>> import torch
    >>> from ctrlfast.torch import MCR2Loss
    >>> Z = torch.tensor([[2.0, 0.0], [0.0, 5.0]], requires_grad=True)
    >>> loss = MCR2Loss(eps_sq=0.5, normalize=True)(Z, torch.tensor([0, 1]))
    >>> loss.backward()
    >>> print(f"{loss:.4f}")
    -0.2939
    """

    def __init__(
        self,
        *,
        eps_sq: float | Tensor,
        n_classes: int | None = None,
        expansion_weight: float = 1.0,
        expansion_scale: float = 1.0,
        compression_weight: float = 1.0,
        normalize: bool = False,
        group: "torch.distributed.ProcessGroup | None" = None,
        precision: str = "auto",
        backend: str = "auto",
    ) -> None:
        super().__init__(eps_sq, n_classes, normalize, group, precision, backend)
        self.expansion_weight = expansion_weight
        self.expansion_scale = expansion_scale
        self.compression_weight = compression_weight

    def forward(
        self,
        Z: Tensor,
        y: Tensor | None = None,
        *,
        membership: Tensor | None = None,
        mask: Tensor | None = None,
        return_parts: bool = False,
    ) -> Any:
        """The loss, averaged over the leading axes.

        Parameters
        ----------
        Z : Tensor of shape (..., n, d)
            Rows are samples.
        y, membership : Tensor, optional
            Labels or soft weights, as in ``ctrlfast.class_rates``.
        mask : Tensor of shape (n,) or (..., n), optional
            True for the rows that count, as in ``ctrlfast.coding_rate``.
        return_parts : bool, default=False
            Also return the parts of the loss.

        Returns
        -------
        loss : Tensor of shape ()
            The mean over the leading axes.
        parts : dict
            Only with ``return_parts``. Detached tensors from the same factorisations: "rate",
            "class_rates" and "compression".
        """
        weights = self.expansion_weight, self.compression_weight, self.expansion_scale
        if (y is None) == (membership is None):
            checks.require_classes(y, membership)
        inputs, masks = (Z, None, y, None, membership), (mask, None)
        loss, *parts = self._evaluate(losses.mcr2_terms, weights, inputs, masks, return_parts)
        return (loss, losses.mcr2_parts(*parts)) if return_parts else loss


class TotalCodingRateLoss(_Loss):
    """-R(Z), which keeps features from collapsing.

    Parameters
    ----------
    weight : float, default=1.0
        Multiplies the loss.
    balance : bool, default=False
        Also multiply each entry's rate by (d + n)/(dn), where n counts the rows that are not
        masked, on all ranks.
    eps_sq, normalize, group, precision, backend
        As in ``MCR2Loss``.

    Examples
    --------
    >>> import torch
    >>> from ctrlfast.torch import TotalCodingRateLoss
    >>> tokens = torch.tensor([[[3.0, 0.0], [0.0, 4.0], [7.0, 7.0]]])
    >>> attention_mask = torch.tensor([[1, 1, 0]])
    >>> loss = TotalCodingRateLoss(eps_sq=0.5, normalize=True)
    >>> print(f"{loss(tokens, mask=attention_mask):.4f}")
    -1.0986
    """

    def __init__(
        self,
        *,
        eps_sq: float | Tensor,
        weight: float = 1.0,
        balance: bool = False,
        normalize: bool = False,
        group: "torch.distributed.ProcessGroup | None" = None,
        precision: str = "auto",
        backend: str = "auto",
    ) -> None:
        super().__init__(eps_sq, None, normalize, group, precision, backend)
        self.weight = weight
        self.balance = balance

    def forward(self, Z: Tensor, *, mask: Tensor | None = None, return_parts: bool = False) -> Any:
        """The loss, averaged over the leading axes, such as views or sentences.

        Parameters
        ----------
        Z, mask, return_parts
            As in ``MCR2Loss.forward``.

        Returns
        -------
        loss : Tensor of shape ()
            The mean over the leading axes.
        parts : dict
            Only with ``return_parts``. The one part is "rate".
        """
        build, inputs = losses.total_coding_rate_terms, (Z, None, None, None, None)
        loss, values, _ = self._evaluate(
            build, [self.weight], inputs, (mask, None), return_parts, self.balance
        )
        return (loss, {"rate": values[..., 0]}) if return_parts else loss


class CTRLLoss(_Loss):
    """The encoder's loss in closed-loop transcription: -(ΔR(Z) + ΔR(Ẑ) + Σⱼ distance(Zⱼ, Ẑⱼ)).

    The decoder minimises its negative.

    Parameters
    ----------
    reduction_weight : float, default=1.0
        Multiplies ΔR(Z).
    reduction_hat_weight : float, default=1.0
        Multiplies ΔR(Ẑ).
    distance_weight : float, default=1.0
        Multiplies the sum of the distances.
    eps_sq, n_classes, normalize, group, precision, backend
        As in ``MCR2Loss``.

    Examples
    --------
    >>> import torch
    >>> from ctrlfast.torch import CTRLLoss
    >>> Z = torch.eye(2)
    >>> print(f"{CTRLLoss(eps_sq=0.5)(Z, Z, torch.tensor([0, 1])):.4f}")
    -0.5878
    """

    def __init__(
        self,
        *,
        eps_sq: float | Tensor,
        n_classes: int | None = None,
        reduction_weight: float = 1.0,
        reduction_hat_weight: float = 1.0,
        distance_weight: float = 1.0,
        normalize: bool = False,
        group: "torch.distributed.ProcessGroup | None" = None,
        precision: str = "auto",
        backend: str = "auto",
    ) -> None:
        super().__init__(eps_sq, n_classes, normalize, group, precision, backend)
        self.reduction_weight = reduction_weight
        self.reduction_hat_weight = reduction_hat_weight
        self.distance_weight = distance_weight

    def forward(
        self,
        Z: Tensor,
        Z_hat: Tensor,
        y: Tensor | None = None,
        *,
        mask: Tensor | bool | None = None,
        mask_hat: Tensor | bool | None = None,
        return_parts: bool = False,
    ) -> Any:
        """The loss, averaged over the leading axes.

        Parameters
        ----------
        Z, Z_hat, y, mask, mask_hat
            As in ``ctrlfast.ctrl_objective``. Without ``y`` all rows are of one class, and only
            the distance remains.
        return_parts : bool, default=False
            Also return the parts of the loss.

        Returns
        -------
        loss : Tensor of shape ()
            The mean over the leading axes.
        parts : dict
            Only with ``return_parts``. They are "rate", "class_rates" and "reduction", the same
            three ending in "_hat", and "distance".
        """
        weights = self.reduction_weight, self.reduction_hat_weight, self.distance_weight
        if y is None:
            checks.require_pairs(TORCH, Z, Z_hat, y)
        inputs, masks = (Z, Z_hat, y, y, None), (mask, mask_hat)
        if mask is not None or mask_hat is not None:
            masks = checks.pair_masks(CTRL_OBJECTIVE, *masks)
        loss, *parts = self._evaluate(losses.ctrl_terms, weights, inputs, masks, return_parts)
        return (loss, losses.ctrl_parts(*parts)) if return_parts else loss
