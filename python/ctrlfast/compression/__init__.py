"""Codes that need no labels, after Hazan and Ma (arXiv 1610.01132), and measures of them."""

from ctrlfast._util import exports as _exports
from ctrlfast.compression._group import GroupCode as GroupCode
from ctrlfast.compression._group import GroupCoder as GroupCoder
from ctrlfast.compression._measures import code_length as code_length
from ctrlfast.compression._measures import empirical_bias as empirical_bias
from ctrlfast.compression._measures import plot_rate_distortion as plot_rate_distortion
from ctrlfast.compression._measures import rate_distortion_curve as rate_distortion_curve
from ctrlfast.compression._measures import reconstruction_loss as reconstruction_loss
from ctrlfast.compression._norms import factorable_bound as factorable_bound
from ctrlfast.compression._norms import factorable_norm as factorable_norm
from ctrlfast.compression._norms import sampling_rademacher_width as sampling_rademacher_width
from ctrlfast.compression._spectral import SpectralAutoencoder as SpectralAutoencoder
from ctrlfast.compression._tensor_power import TensorPowerPCA as TensorPowerPCA

_exports.publish(globals())
