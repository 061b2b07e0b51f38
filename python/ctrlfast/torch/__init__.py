"""Coding-rate losses as PyTorch modules."""

from ctrlfast._util.extras import require

require("torch", "torch", "ctrlfast.torch")

from ctrlfast.torch._losses import CTRLLoss, MCR2Loss, TotalCodingRateLoss  # noqa: E402

__all__ = ["CTRLLoss", "MCR2Loss", "TotalCodingRateLoss"]

for _class in (CTRLLoss, MCR2Loss, TotalCodingRateLoss):
    _class.__module__ = __name__
