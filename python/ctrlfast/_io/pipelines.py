"""The scikit-learn steps of a saved `Pipeline`, which skops reads without running code."""

from typing import Any

import numpy as np

from ctrlfast._util.extras import require


def _skops() -> Any:
    return require("skops.io", "pipeline", "A Pipeline with scikit-learn steps")


def pack_step(name: str, step: Any) -> np.ndarray:
    """A step as bytes. One that `unpack_step` would refuse is refused now."""
    skops = _skops()
    remedy = (
        "Save each ctrlfast step alone with ctrlfast.save, or the whole Pipeline with pickle, "
        "which runs code when it loads"
    )
    try:
        packed = skops.dumps(step)
    except (TypeError, ValueError) as error:
        raise TypeError(f"cannot save the step {name!r} ({error}). {remedy}") from error
    if unknown := skops.get_untrusted_types(data=packed):
        raise TypeError(
            f"the step {name!r} holds {', '.join(unknown)}, which cannot be loaded without "
            f"trusting the file. {remedy}"
        )
    return np.frombuffer(packed, np.uint8)


def unpack_step(name: str, packed: np.ndarray) -> Any:
    skops, data = _skops(), packed.tobytes()
    if unknown := skops.get_untrusted_types(data=data):
        raise ValueError(
            f"the step {name!r} names {', '.join(unknown)}, and only scikit-learn's own are loaded"
        )
    return skops.loads(data)
