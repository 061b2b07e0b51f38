"""CTRL: the zero-sum game in which both networks move at once."""

from typing import Any

import numpy as np

from ctrlfast._networks.estimator import NetworkEstimator
from ctrlfast._networks.players import ClosedLoop, NetworkGame, Objective, Tensor, training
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

    def _game(self, *arguments: Any, **options: Any) -> NetworkGame:
        return SimultaneousGame(*arguments, **options)
