"""Progress bars."""

from typing import Any

from tqdm.auto import tqdm

_DELAY_SECONDS = 2


def progress(steps: Any = None, verbose: bool = False, unit: str = "step", **options: Any) -> tqdm:
    """Without `verbose`, the bar shows only on a terminal, and only once the work proves long."""
    quiet = {"disable": None, "delay": _DELAY_SECONDS, "leave": False}
    return tqdm(steps, unit=unit, **options, **({} if verbose else quiet))
