"""How every benchmark times a call."""

import statistics
import time
from collections.abc import Callable, Sequence

# Runs something once, and returns the seconds that it took.
Lap = Callable[[], float]


def on_the_clock(call: Callable[[], object]) -> Lap:
    def lap() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return lap


def median(lap: Lap, budget: float, at_least: int = 1) -> float:
    """The median of laps repeated for about `budget` seconds."""
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < at_least or time.perf_counter() < deadline:
        times.append(lap())
    return statistics.median(times)


def best_turns(laps: Sequence[Lap], budget: float, turns: int, at_least: int = 1) -> list[float]:
    """Each lap's median in its best turn. Turns alternate, so a slow spell spares no one."""
    medians = [[median(lap, budget, at_least) for lap in laps] for _ in range(turns)]
    return [min(column) for column in zip(*medians, strict=True)]
