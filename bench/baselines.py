"""The PyTorch baselines, which `ctrlfast bench` shares."""

from ctrlfast._diagnostics.torch_baselines import (
    METHODS,
    tuned_decoder_step,
    tuned_rate,
    tuned_reduction,
    usual_rate,
    usual_reduction,
)

__all__ = [
    "METHODS",
    "tuned_decoder_step",
    "tuned_rate",
    "tuned_reduction",
    "usual_rate",
    "usual_reduction",
]
