"""A training step captured once as a CUDA graph, and then replayed."""

import warnings
from collections.abc import Callable

import torch

Step = Callable[[], None]

_REMEDY = "Pass cuda_graph=False to run it step by step"


def capture(step: Step) -> Step:
    """A replay of `step` on the current GPU, or `step` itself if it waits for the device.

    `step` must read and write the same tensors every time. It is run a few times first, and the
    caller undoes what that changes.
    """
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            # Libraries make their handles, workspaces and choices of kernel on first use.
            step()
            step()
            obstacle = _synchronisation_in(step)
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    if obstacle is not None:
        warnings.warn(
            f"the decoder step waits for the GPU ({obstacle}), so it cannot be replayed as a CUDA "
            f"graph. {_REMEDY} without this warning",
            RuntimeWarning,
            stacklevel=2,
        )
        return step

    graph = torch.cuda.CUDAGraph()
    try:
        # Other threads, such as a data loader's, stay free to call CUDA meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    except RuntimeError as error:
        error.add_note(f"The decoder step could not be captured as a CUDA graph. {_REMEDY}.")
        raise
    return graph.replay


def _synchronisation_in(step: Step) -> str | None:
    """Find out before a capture, since one that fails leaves PyTorch's streams in disorder."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        return str(error)
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return None
