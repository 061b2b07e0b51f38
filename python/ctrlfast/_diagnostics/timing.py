"""How every benchmark times a call."""

import statistics
import time
import timeit
from collections.abc import Callable, Sequence

# Runs something once, and returns the seconds that it took.
Timer = Callable[[], float]


def wall_timer(call: Callable[[], object]) -> Timer:
    """By the host's clock. `timeit` pauses garbage collection during the call."""
    clock = timeit.Timer(call)
    return lambda: clock.timeit(number=1)


def median(timer: Timer, budget: float, at_least: int = 1) -> float:
    """The median of `timer`, repeated for about `budget` seconds."""
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < at_least or time.perf_counter() < deadline:
        times.append(timer())
    return statistics.median(times)


def best_turns(
    timers: Sequence[Timer], budget: float, turns: int, at_least: int = 1
) -> list[float]:
    """Each timer's median in its best turn. Turns alternate, so a slow spell spares no one."""
    medians = [[median(timer, budget, at_least) for timer in timers] for _ in range(turns)]
    return [min(column) for column in zip(*medians, strict=True)]
