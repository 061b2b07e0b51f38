"""The package's timing, for plain calls that queue their GPU work through PyTorch."""

from collections.abc import Callable, Sequence

from ctrlfast._diagnostics import timing
from ctrlfast._diagnostics.frameworks import framework


def _warmed(call: Callable[[], object], device: str) -> timing.Timer:
    timer = framework("NumPy" if device == "cpu" else "PyTorch", device).eager_timer(call)
    timer()
    return timer


def replay_seconds(call: Callable[[], object], budget: float = 0.3) -> float:
    """The median time of `call` replayed as a CUDA graph."""
    torch = framework("PyTorch", "cuda")
    return timing.median(torch.replay_timer(torch.capture(call)[0]), budget, at_least=3)


def median_seconds(call: Callable[[], object], device: str = "cpu", budget: float = 0.3) -> float:
    """The median of calls repeated for about `budget` seconds, and 3 at least, after a warm-up."""
    return timing.median(_warmed(call, device), budget, at_least=3)


def in_turns(
    calls: Sequence[Callable[[], object]], device: str = "cpu", budget: float = 0.1, turns: int = 5
) -> list[float]:
    """Each call's median in its best turn. Turns alternate, so a slow spell spares no one."""
    return timing.best_turns([_warmed(call, device) for call in calls], budget, turns, at_least=3)
