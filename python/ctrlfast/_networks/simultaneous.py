"""CTRL: the zero-sum game in which both networks move at once."""

import os
from typing import Any

import numpy as np

from ctrlfast._networks.estimator import NetworkEstimator
from ctrlfast._networks.players import ClosedLoop, NetworkGame, Objective, Tensor, nn, training
from ctrlfast._rates.api import ctrl_objective


class SimultaneousGame(NetworkGame):
    """Gradient descent-ascent, with both gradients from one backward pass at one point."""

    # Heavy momentum makes adversaries circle each other.
    momentum = 0.5

    def utility(self, loop: ClosedLoop) -> Tensor:
        return ctrl_objective(loop.Z, loop.Z_hat, loop.y, **self.options)

    def objectives(self) -> dict[str, Objective]:
        return super().objectives() | {"utility": self.utility}

    def encoder_step(self, batch: np.ndarray) -> None:
        with training(self.decoder):
            utility = self.utility(self.gather(batch, learning=True))
        split = len(self.leader.weights)
        gradients = self.gradients(utility, self.leader.weights + self.follower.weights)
        self.leader.move(gradients[:split], ascend=True)
        self.follower.move(gradients[split:], ascend=False)

    def decoder_phase(self, batch: np.ndarray, steps: int) -> dict[str, float]:
        return self.measure(self.gather(batch, learning=False))


class CTRL(NetworkEstimator):
    """Closed-loop transcription as a simultaneous game: Pai et al., definition 10.

    The encoder ascends ΔR(Z | y) + ΔR(Ẑ | y) + Σⱼ distance(Zⱼ, Ẑⱼ), which is `ctrl_objective`,
    and the decoder descends it. Each takes one Adam step per batch.

    Parameters and attributes are those of `CTRLSG`. Beside its "Q" and "C", `history_` holds the
    "utility" above.
    """

    __module__ = "ctrlfast"

    def __init__(
        self,
        n_components: int | None = None,
        *,
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        hidden_size: int = 150,
        eps_sq: float = 1.0,
        batch_size: int = 1000,
        epochs: int | str = "auto",
        warmup_epochs: int | str = "auto",
        encoder_lr: float = 3e-5,
        decoder_lr: float = 1e-4,
        warmup_lr: float = 1e-3,
        device: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        backend: str = "auto",
        random_state: Any = None,
        verbose: bool = False,
        classifier: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.encoder = encoder
        self.decoder = decoder
        self.hidden_size = hidden_size
        self.eps_sq = eps_sq
        self.batch_size = batch_size
        self.epochs = epochs
        self.warmup_epochs = warmup_epochs
        self.encoder_lr = encoder_lr
        self.decoder_lr = decoder_lr
        self.warmup_lr = warmup_lr
        self.device = device
        self.checkpoint = checkpoint
        self.backend = backend
        self.random_state = random_state
        self.verbose = verbose
        self.classifier = classifier

    def _game(self, *arguments: Any, **options: Any) -> NetworkGame:
        return SimultaneousGame(*arguments, **options)
