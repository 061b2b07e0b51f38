"""The games between PyTorch networks."""

from ctrlfast._util.extras import require

require("torch", "torch", "A game between networks (CTRLSG, CTRL)")
