"""Whether a checkpoint is of this fit.

Data, settings and shapes go into a digest. Code cannot: its bytes change with harmless edits, and
miss what it closes over. So the user's code must instead repeat the checkpoint's last objectives.
"""

import hashlib
import numbers
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ctrlfast._arrays import Array, float_type, to_host
from ctrlfast._data.rows import dense_blocks
from ctrlfast._games.loop import Checkpoint, History
from ctrlfast._networks.players import NetworkGame
from ctrlfast._networks.tensors import restored, storable

# A checkpoint stays valid when these change. The start of a fit matters only as a seed's number.
_FREE = {"epochs", "device", "cuda_graph", "checkpoint", "verbose", "random_state", "classifier"}
# How far rounding may move an objective, over its largest size. GPUs convolve in TF32.
_ON_CPUS, _WITH_A_GPU = 1e-4, 1e-2
# An objective that draws random numbers may lie this many deviations from the mean of its draws.
_DRAWS, _DEVIATIONS = 16, 8


def checkpoint_of(estimator: Any, game: NetworkGame) -> Checkpoint:
    """The checkpoint of a game that has not begun, which notes its buffers' first values."""
    params = estimator.get_params(deep=False)
    identity = _identity(type(estimator).__name__, params, game)
    if not any(map(callable, params.values())):
        return Checkpoint(estimator.checkpoint, identity)
    own = tuple(f"{role}." for role in game.networks if params[role] is not None)
    game.origin = {
        f"first.{name}": _digest(buffer)
        for name, buffer in game.networks.named_buffers()
        if name.startswith(own)
    }
    return Checkpoint(estimator.checkpoint, identity, mismatch=partial(_mismatch, game))


def _identity(kind: str, params: dict[str, Any], game: NetworkGame) -> str:
    """Files of every release hold this digest, so what goes into it must never change."""
    settings = {name: _describe(value) for name, value in params.items() if name not in _FREE}
    shapes = [
        (name, tuple(tensor.shape), tensor.dtype, tensor.requires_grad)
        for network in (game.encoder, game.decoder)
        for name, tensor in (*network.named_parameters(), *network.named_buffers())
    ]
    seed = params["random_state"]
    seed = int(seed) if isinstance(seed, numbers.Integral) else None
    digest = hashlib.sha256(repr((kind, settings, shapes, seed)).encode())
    digest.update(game.labels.astype(np.int64).data)
    for block in dense_blocks(game.X):
        digest.update(np.ascontiguousarray(to_host(block), float_type(game.X)).data)
    return digest.hexdigest()


def _describe(value: Any) -> Any:
    """A setting in terms that another process would repeat: no address, and no initial weight."""
    if isinstance(value, nn.Module):
        return [(type(part).__qualname__, part.extra_repr()) for part in value.modules()]
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    return float(value) if isinstance(value, numbers.Real) else value


def _digest(tensor: Tensor) -> np.ndarray:
    values = np.ascontiguousarray(to_host(storable(tensor)))
    return np.frombuffer(hashlib.sha256(values.tobytes()).digest(), np.uint8)


def _mismatch(
    game: NetworkGame, state: Mapping[str, Array], history: History, batch: np.ndarray
) -> str | None:
    for name, tensor in _constants(game, state):
        if not np.array_equal(_digest(tensor), _digest(restored(state[name]))):
            return f"other frozen weights ({name})"
    game.origin = {name: state[name] for name in game.origin if name in state}
    # The decoder's steps move a shared buffer after the codes of their round were taken.
    shared = set(game.encoder.buffers()) & set(game.decoder.buffers())
    if shared or not len(history["Q"]):
        return None
    game.restore(state)
    draws = [game.measure(game.gather(batch, learning=False)) for _ in range(2)]
    if draws[0] != draws[1]:
        draws += [game.measure(game.gather(batch, learning=False)) for _ in range(_DRAWS - 2)]
    rounding = _WITH_A_GPU if game.like.is_cuda or "generator.1" in state else _ON_CPUS
    rounding = max(rounding, 4 * torch.finfo(game.like.dtype).eps)
    for name, saved in history.items():
        found = np.array([draw[name] for draw in draws])
        allowed = rounding * abs(saved).max() + _DEVIATIONS * found.std()
        if not abs(found.mean() - saved[-1]) <= allowed:
            return (
                f"other objectives or networks: on its last batch {name} was {saved[-1]:.6g}, "
                f"and is now {found.mean():.6g}"
            )
    return None


def _constants(game: NetworkGame, state: Mapping[str, Array]) -> Iterator[tuple[str, Tensor]]:
    """The weights that need no gradient, and the buffers that the saved fit never changed."""
    for name, weight in game.networks.named_parameters():
        if not weight.requires_grad:
            yield name, weight
    for name, buffer in game.networks.named_buffers():
        first = state.get(f"first.{name}")
        if first is not None and np.array_equal(first, _digest(restored(state[name]))):
            yield name, buffer
