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

    The encoder ascends ΔR(Z | y) + ΔR(Ẑ | y) + Σⱼ distance(Zⱼ, Ẑⱼ), which is ``ctrl_objective``,
    and the decoder descends it. Each takes one Adam step per batch.

    Parameters
    ----------
    n_components, encoder, decoder, hidden_size
        The networks, as in ``CTRLSG``.
    batch_size, epochs, warmup_epochs, encoder_lr, decoder_lr, warmup_lr
        The schedule, as in ``CTRLSG``.
    eps_sq, device, checkpoint, backend, random_state, verbose, classifier
        As in ``CTRLSG``.

    Attributes
    ----------
    encoder_, decoder_ : torch.nn.Module
        The trained networks.
    history_ : dict of arrays
        On each batch, the "utility" above, and the "Q" and "C" of ``CTRLSG``.
    warmup_steps_ : int
        How many entries at the start of ``history_`` belong to the warm-up.
    class_moments_ : array of shape (k, d, d)
        The second moment of the codes of each class.
    classes_ : array of shape (k,)
        The sorted labels.
    held_out_scores_ : array of shape (m,)
        ``score_samples`` of some training rows, left out of the classifier but not of the networks.
    choice_, classifier_ : dict
        As in ``CTRLMSP``.
    n_components_ : int
        The code size d.
    image_shape_ : tuple
        The shape of one image, or () if the networks take rows.

    Examples
    --------
    >>> import ctrlfast as cf
    >>> X, y = cf.datasets.make_subspaces(30, 10, [2, 2], alpha=1, random_state=0)
    >>> model = cf.CTRL(4, epochs=2, warmup_epochs=50, random_state=0)
    >>> model.fit(X, y).transform(X).shape
    (60, 4)
    >>> model.score(X, y) > 0.9
    True
    """

    __module__ = "ctrlfast"

    def _game(self, *arguments: Any, **options: Any) -> NetworkGame:
        return SimultaneousGame(*arguments, **options)
