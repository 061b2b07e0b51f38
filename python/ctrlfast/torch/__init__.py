"""Coding-rate losses as PyTorch modules."""

from ctrlfast._extras import require

require("torch", "torch", "ctrlfast.torch")
