"""Coding-rate losses for JAX. The rates, such as `ctrlfast.coding_rate`, take its arrays too."""

from ctrlfast._util.extras import require

require("jax", "jax", "ctrlfast.jax")

from ctrlfast.jax._losses import ctrl_loss, mcr2_loss, total_coding_rate_loss  # noqa: E402

__all__ = ["ctrl_loss", "mcr2_loss", "total_coding_rate_loss"]
