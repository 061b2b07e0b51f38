"""Codes that need no labels, after Hazan and Ma (arXiv 1610.01132), and measures of them."""

from ctrlfast.compression._group import GroupCode, GroupCoder
from ctrlfast.compression._measures import (
    code_length,
    empirical_bias,
    plot_rate_distortion,
    rate_distortion_curve,
    reconstruction_loss,
)
from ctrlfast.compression._norms import factorable_bound, factorable_norm, sampling_rademacher_width
from ctrlfast.compression._spectral import SpectralAutoencoder
from ctrlfast.compression._tensor_power import TensorPowerPCA

__all__ = [
    "GroupCode",
    "GroupCoder",
    "SpectralAutoencoder",
    "TensorPowerPCA",
    "code_length",
    "empirical_bias",
    "factorable_bound",
    "factorable_norm",
    "plot_rate_distortion",
    "rate_distortion_curve",
    "reconstruction_loss",
    "sampling_rademacher_width",
]

for _class in (GroupCode, GroupCoder, SpectralAutoencoder, TensorPowerPCA):
    _class.__module__ = __name__
