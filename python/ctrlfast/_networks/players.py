"""Networks as players: their closed loop, their moves and their state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ctrlfast._arrays import Array
from ctrlfast._data.rows import take_rows
from ctrlfast._games.loop import Game
from ctrlfast._networks.tensors import as_tensor, restored, storable
from ctrlfast._networks.two_layers import Decoder, Encoder
from ctrlfast._rates.api import rate_distance, rate_reduction


def _call(network: nn.Module, rows: Tensor) -> Tensor:
    """A user's module gets a copy: it may work in place, on rows that the objectives still need."""
    return network(rows if type(network) in (Encoder, Decoder) else rows.clone())


class ClosedLoop:
    """One batch on its way round the loop. `X_hat` and `Z_hat` are computed when first read."""

    def __init__(
        self, encoder: nn.Module, decoder: nn.Module, X: Tensor, y: Tensor, Z: Tensor
    ) -> None:
        self.encoder, self.decoder, self.X, self.y, self.Z = encoder, decoder, X, y, Z

    @cached_property
    def X_hat(self) -> Tensor:
        return _call(self.decoder, self.Z)

    @cached_property
    def Z_hat(self) -> Tensor:
        f, g = self.encoder, self.decoder
        if type(f) is Encoder and type(g) is Decoder:
            return f.recode(g, self.Z)
        return _call(f, self.X_hat)


Objective = Callable[[ClosedLoop], Tensor]


class Player:
    """Adam on some weights. Its state exists from the start and never moves, as a graph needs."""

    def __init__(self, weights: Sequence[Tensor], rate: float, momentum: float) -> None:
        self.weights, self.rate, self.momentum = list(weights), float(rate), momentum
        self.first = [torch.zeros_like(weight) for weight in weights]
        self.second = [torch.zeros_like(weight) for weight in weights]
        self.steps = [weight.new_zeros((), dtype=torch.float32) for weight in weights]

    def move(self, gradients: Sequence[Tensor], *, ascend: bool) -> None:
        # The fused kernel walks raw memory, so each gradient must be laid out like its weight.
        gradients = [
            gradient
            if gradient.stride() == weight.stride()
            else torch.empty_like(weight).copy_(gradient)
            for gradient, weight in zip(gradients, self.weights, strict=True)
        ]
        with torch.no_grad():
            adam(
                self.weights, gradients, self.first, self.second, [], self.steps,
                fused=True, amsgrad=False, beta1=self.momentum, beta2=0.999, lr=self.rate,
                weight_decay=0.0, eps=1e-8, maximize=ascend,
            )  # fmt: skip


class NetworkGame(Game):
    """Two networks over one data set. Between moves they are in evaluation mode.

    A subclass defines the moves, `encoder_step` and `decoder_phase`.

    A weight that both networks hold belongs to the encoder.
    """

    momentum = 0.9

    def __init__(
        self,
        encoder: nn.Module,
        decoder: nn.Module,
        X: Array,
        labels: np.ndarray,
        like: Tensor,
        rates: tuple[float, float],
        shape: tuple[int, ...] = (-1,),
        **options: Any,
    ) -> None:
        """The encoder takes each row of X in this `shape`, with the dtype and device of `like`.

        `options` are for every coding rate.
        """
        self.encoder, self.decoder, self.X, self.labels = encoder, decoder, X, labels
        self.shape, self.like, self.options = shape, like, options
        self.networks = nn.ModuleDict({"encoder": encoder, "decoder": decoder}).eval()
        own = [weight for weight in encoder.parameters() if weight.requires_grad]
        taken = set(own)
        rest = [w for w in decoder.parameters() if w.requires_grad and w not in taken]
        self.leader = Player(own, rates[0], self.momentum)
        self.follower = Player(rest, rates[1], self.momentum)
        self.players = {"leader": self.leader, "follower": self.follower}
        # What a checkpoint keeps of how the fit began.
        self.origin: dict[str, Array] = {}
        # Zero until a loss is not finite, then NaN. It stays on the device, so no step waits.
        self.nan_flag = like.new_zeros((), dtype=torch.float32)

    def quality(self, loop: ClosedLoop) -> Tensor:
        """The Q of CTRL-MSP."""
        return rate_reduction(loop.Z, loop.y, **self.options)

    def consistency(self, loop: ClosedLoop) -> Tensor:
        """The C of CTRL-MSP."""
        return -rate_distance(loop.Z, loop.Z_hat, loop.y, **self.options)

    def objectives(self) -> dict[str, Objective]:
        """What the history holds."""
        return {"Q": self.quality, "C": self.consistency}

    def gather(self, batch: np.ndarray, *, learning: bool) -> ClosedLoop:
        """A batch and its features. Only real rows ever meet the encoder in training mode."""
        X = as_tensor(take_rows(self.X, batch), self.like).unflatten(1, self.shape)
        y = torch.as_tensor(self.labels[batch], dtype=torch.int64, device=X.device)
        with training(self.encoder, learning), torch.set_grad_enabled(learning):
            Z = _call(self.encoder, X)
        return ClosedLoop(self.encoder, self.decoder, X, y, Z)

    def gradients(self, utility: Tensor, weights: list[Tensor]) -> Sequence[Tensor]:
        self.nan_flag += utility.detach().reshape(()) * 0
        if not weights:
            return []
        if not utility.requires_grad:
            raise ValueError(
                "a player's objective does not depend on its weights: compute the quality from "
                "batch.Z, and the consistency from batch.X_hat or batch.Z_hat, with PyTorch"
            )
        return torch.autograd.grad(utility, weights, materialize_grads=True)

    def measure(self, loop: ClosedLoop) -> dict[str, float]:
        """Each objective of the pair as it stands, or NaN if a loss or a weight was not finite."""
        loop = ClosedLoop(self.encoder, self.decoder, loop.X, loop.y, loop.Z)
        with torch.no_grad():
            weights = self.leader.weights + self.follower.weights
            nan_flag = sum(((weight * 0).sum() for weight in weights), self.nan_flag)
            return {name: float(of(loop) + nan_flag) for name, of in self.objectives().items()}

    def snapshot(self) -> dict[str, Array]:
        state = {name: storable(tensor) for name, tensor in self._tensors()}
        for index, generator in enumerate(generators(self.like.device)):
            state[f"generator.{index}"] = generator.get_state()
        return state | self.origin

    def restore(self, state: Mapping[str, Array]) -> None:
        self.nan_flag.zero_()
        for name, tensor in self._tensors():
            tensor.detach().copy_(restored(state[name]))
        for index, generator in enumerate(generators(self.like.device)):
            # A checkpoint that was written on a CPU holds no state for a GPU's generator.
            if f"generator.{index}" in state:
                generator.set_state(restored(state[f"generator.{index}"]))

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.networks.named_parameters()
        yield from self.networks.named_buffers()
        for role, player in self.players.items():
            for index, tensor in enumerate(player.first + player.second + player.steps):
                yield f"{role}.{index}", tensor


@contextmanager
def training(network: nn.Module, mode: bool = True) -> Iterator[None]:
    network.train(mode)
    try:
        yield
    finally:
        network.eval()


def generators(device: torch.device) -> list[torch.Generator]:
    """The generators that dropout and its like draw from."""
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]
