"""How every benchmark times a call."""

import statistics
import time
from collections.abc import Callable, Sequence


def synchronised(call: Callable[[], object], device: str) -> Callable[[], object]:
    """`call`, made to return only when the device has finished it."""
    if device == "cpu":
        return call
    import torch

    def call_and_wait() -> None:
        call()
        torch.cuda.synchronize()

    return call_and_wait


def graphed(call: Callable[[], object], repeats: int = 1) -> Callable[[], object]:
    """A replay of `repeats` calls, captured as one CUDA graph."""
    import torch

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            call()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    return graph.replay


def median_seconds(call: Callable[[], object], device: str = "cpu", budget: float = 0.3) -> float:
    """The median of calls repeated for about `budget` seconds, and 3 at least, after a warm-up."""
    call = synchronised(call, device)
    call()
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_turns(
    calls: Sequence[Callable[[], object]], device: str = "cpu", budget: float = 0.1, turns: int = 5
) -> list[float]:
    """Each call's median in its best turn. Turns alternate, so a slow spell spares no one."""
    medians = [[median_seconds(call, device, budget) for call in calls] for _ in range(turns)]
    return [min(column) for column in zip(*medians, strict=True)]
