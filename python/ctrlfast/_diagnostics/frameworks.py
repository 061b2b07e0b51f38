"""How each array library takes inputs, compiles or captures a call, and is timed."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ctrlfast._arrays import Array, to_host
from ctrlfast._diagnostics.isolation import Failure, Unavailable, Worker
from ctrlfast._diagnostics.timing import Timer, wall_timer
from ctrlfast._rates import native

T = TypeVar("T")

# Twice the largest L2 cache of any GPU so far.
_EVICTING_BYTES = 256 << 20


class Framework:
    """NumPy, and what the others have in common with it."""

    module = "numpy"
    has_graphs = False
    # With graphs: makes the stream of the captures current. Allocators keep freed blocks by stream.
    side_stream: Any

    def __init__(self, device: str) -> None:
        self.device = device
        self.xp = importlib.import_module(self.module)

    def put(self, x: np.ndarray) -> Any:
        return x

    def compile(self, function: Callable[..., T]) -> Callable[..., T]:
        return function

    def wait(self, outputs: object = None) -> None:
        """Return when the device has made `outputs`."""

    def capture(self, call: Callable[[], T]) -> tuple[Callable[[], object], T]:
        """Record `call` as a CUDA graph. Returns the replay, and the outputs that it writes."""
        raise NotImplementedError

    def events(self) -> tuple[Any, Any, Callable[[Any, Any], float]]:
        """Two CUDA events, and a function that gives the milliseconds between them."""
        raise NotImplementedError

    @functools.cached_property
    def _large_array(self) -> Array:
        return self.put(np.ones(_EVICTING_BYTES // 4, np.float32))

    def evict(self) -> Array:
        """Queue a read that pushes everything else out of a GPU's L2 cache."""
        return self._large_array.sum()

    def eager_timer(self, call: Callable[[], object]) -> Timer:
        """By the host's clock, from the call until its results are there."""
        if self.device == "cpu":
            return wall_timer(call)
        timer = wall_timer(lambda: self.wait(call()))

        def cold_timer() -> float:
            self.wait(self.evict())
            return timer()

        return cold_timer

    def replay_timer(self, replay: Callable[[], object]) -> Timer:
        """By the device's clock. The host queues the replay while the eviction still runs."""

        def cold_timer() -> float:
            start, end, milliseconds = self.events()
            self.evict()
            start.record()
            replay()
            end.record()
            end.synchronize()
            return milliseconds(start, end) / 1e3

        return cold_timer


class CuPyFramework(Framework):
    module = "cupy"
    has_graphs = True

    @functools.cached_property
    def side_stream(self) -> Any:
        return self.xp.cuda.Stream(non_blocking=True)

    def put(self, x: np.ndarray) -> Any:
        return self.xp.asarray(x)

    def wait(self, outputs: object = None) -> None:
        self.xp.cuda.Device().synchronize()

    def capture(self, call: Callable[[], T]) -> tuple[Callable[[], object], T]:
        call()
        self.wait()
        with self.side_stream as stream:
            stream.begin_capture()
            try:
                outputs = call()
            finally:
                graph = stream.end_capture()
        # The graph holds bare addresses, so the replay keeps their owners alive.
        owners = call, outputs
        return lambda: (graph.launch(), owners), outputs

    def events(self) -> tuple[Any, Any, Callable[[Any, Any], float]]:
        return self.xp.cuda.Event(), self.xp.cuda.Event(), self.xp.cuda.get_elapsed_time


class TorchFramework(Framework):
    module = "torch"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.has_graphs = device == "cuda"
        if device == "cuda" and not self.xp.cuda.is_available():
            raise Unavailable("this PyTorch sees no GPU")

    @functools.cached_property
    def side_stream(self) -> Any:
        return self.xp.cuda.stream(self.xp.cuda.Stream())

    def put(self, x: np.ndarray) -> Any:
        return self.xp.from_numpy(x).to(self.device)

    def wait(self, outputs: object = None) -> None:
        if self.device == "cuda":
            self.xp.cuda.synchronize()

    def capture(self, call: Callable[[], T]) -> tuple[Callable[[], object], T]:
        graph = self.xp.cuda.CUDAGraph()
        self.wait()
        # If a capture fails, `cuda.graph` stays on its stream. The outer block leaves it.
        with self.side_stream:
            for _ in range(3):
                call()
            with self.xp.cuda.graph(graph, stream=self.xp.cuda.current_stream()):
                outputs = call()
        self.wait()
        owners = call, outputs
        return lambda: (graph.replay(), owners), outputs

    def events(self) -> tuple[Any, Any, Callable[[Any, Any], float]]:
        event = self.xp.cuda.Event
        return event(enable_timing=True), event(enable_timing=True), event.elapsed_time


class JaxFramework(Framework):
    module = "jax"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        try:
            self._place = self.xp.devices(device)[0]
        except RuntimeError:
            raise Unavailable(f"this JAX has no {device} device") from None
        # No TF32, which is also PyTorch's default.
        self.xp.config.update("jax_default_matmul_precision", "highest")

    def put(self, x: np.ndarray) -> Any:
        return self.xp.device_put(x, self._place)

    def compile(self, function: Callable[..., T]) -> Callable[..., T]:
        return self.xp.jit(function)

    def wait(self, outputs: object = None) -> None:
        self.xp.block_until_ready(outputs)

    def eager_timer(self, call: Callable[[], object]) -> Timer:
        if self.device == "cuda":
            return super().eager_timer(call)
        # JAX is asynchronous on a CPU too. Its outputs come from one executable, all at once.
        return wall_timer(lambda: call()[0].block_until_ready())  # type: ignore[index]


FRAMEWORKS = {
    "NumPy": Framework,
    "CuPy": CuPyFramework,
    "PyTorch": TorchFramework,
    "JAX": JaxFramework,
}


def present(device: str) -> list[str]:
    """The installed libraries that have arrays on this kind of device. None is imported."""
    names = ["NumPy" if device == "cpu" else "CuPy", "PyTorch", "JAX"]
    return [name for name in names if importlib.util.find_spec(FRAMEWORKS[name].module)]


@functools.cache
def _opened(name: str, device: str) -> Framework:
    return FRAMEWORKS[name](device)


def framework(name: str, device: str, dtype: str = "float32") -> Framework:
    opened = _opened(name, device)
    if name == "JAX":
        opened.xp.config.update("jax_enable_x64", dtype == "float64")
    return opened


def missing_gpu() -> str | None:
    """Why the CUDA kernels cannot run here, if they cannot."""
    no_arrays = "none of CuPy, PyTorch and JAX is installed to hold arrays"
    return native.missing_cuda() or (None if present("cuda") else no_arrays)


def require_gpu(what: str) -> None:
    if reason := missing_gpu():
        raise RuntimeError(f"{what} needs a GPU, but {reason}")


def _try_the_gpu(name: str) -> None:
    to_host(framework(name, "cuda").put(np.ones(1, np.float32)))


def first_on_gpu(worker: Worker) -> str:
    """The first library that can put an array on the GPU. An installed one may be for CPUs only."""
    reasons = []
    for name in present("cuda"):
        try:
            worker.run(_try_the_gpu, name)
        except (Failure, Unavailable) as reason:
            reasons.append(f"{name}: {reason}")
        else:
            return name
    raise Unavailable(f"no array library can use the GPU ({'; '.join(reasons)})")
