"""CTRL-SG: the sequential game between any two networks, with any Q and C."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from ctrlfast._data import parameters
from ctrlfast._networks.estimator import NetworkEstimator
from ctrlfast._networks.players import ClosedLoop, NetworkGame, Objective, Tensor, training
from ctrlfast._networks.replay import Step, capture


class SequentialGame(NetworkGame):
    """GDMax: the encoder takes one step up Q - C, then the decoder takes many up C."""

    devices_with_graphs = ("cuda",)

    def __init__(self, settings: "CTRLSG", *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.settings = settings
        self.held: tuple[Tensor, ...] = ()
        self.replay: Step | None = None

    def quality(self, loop: ClosedLoop) -> Tensor:
        return self._evaluate("quality", super().quality, loop)

    def consistency(self, loop: ClosedLoop) -> Tensor:
        return self._evaluate("consistency", super().consistency, loop)

    def _evaluate(self, name: str, default: Objective, loop: ClosedLoop) -> Tensor:
        own = getattr(self.settings, name)
        value = default(loop) if own is None else own(loop)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise TypeError(f"{name} must return a tensor of one number, and gave {found}")
        return value

    def encoder_step(self, batch: np.ndarray) -> None:
        loop = self.gather(batch, learning=True)
        utility = self.quality(loop) - self.consistency(loop)
        self.leader.move(self.gradients(utility, self.leader.weights), ascend=True)

    def decoder_phase(self, batch: np.ndarray, steps: int) -> dict[str, float]:
        loop = self.gather(batch, learning=False)
        if steps and self.follower.weights:
            with training(self.decoder):
                step = self._prepare(loop)
                for _ in range(steps):
                    step()
        return self.measure(loop)

    def _decoder_step(self) -> None:
        loop = ClosedLoop(self.encoder, self.decoder, *self.held)
        utility = self.consistency(loop)
        self.follower.move(self.gradients(utility, self.follower.weights), ascend=True)

    def _prepare(self, loop: ClosedLoop) -> Step:
        """The decoder's step on this batch. A graph reads the tensors that it was captured on."""
        batch = (loop.X, loop.y, loop.Z)
        if self.replay is not None:
            for held, new in zip(self.held, batch, strict=True):
                held.copy_(new)
            return self.replay
        if not (self.settings.cuda_graph and self.like.device.type in self.devices_with_graphs):
            self.held = batch
            return self._decoder_step
        self.held = tuple(tensor.clone() for tensor in batch)
        before, nan_flag = self.snapshot(), self.nan_flag.clone()
        self.replay = capture(self._decoder_step)
        self.restore(before)
        self.nan_flag.copy_(nan_flag)
        return self.replay


@parameters.declared
class CTRLSG(NetworkEstimator):
    """Closed-loop transcription as a sequential game between two networks.

    The encoder f moves first and ascends Q - C. The decoder g answers, and ascends C. By default
    this is the instance of Pai et al., section 5.5: two-layer ReLU networks, features of unit
    norm, Q = ΔR(Z | y) and C = -Σⱼ distance(Zⱼ, Ẑⱼ), with Z = f(X) and Ẑ = f(g(Z)).

    Parameters
    ----------
    n_components : int, optional
        The code size d. By default that of ``encoder``, or else min(D, 150).
    encoder, decoder : torch.nn.Module, optional
        Networks from a batch of rows or images to codes of shape (n, d), and back. ``fit``
        trains copies of them.
    quality, consistency : callable, optional
        Functions for Q and C, from a batch to a scalar tensor. The batch has the attributes
        ``X``, ``y`` (class indices), ``Z``, ``X_hat``, ``Z_hat``, ``encoder`` and ``decoder``.
    hidden_size : int, default=150
        The width of the default networks.
    eps_sq : float, default=1.0
        The squared distortion ε², in the default objectives and in ``predict``.
    batch_size : int, default=1000
        The rows in each encoder step.
    epochs : "auto" or int, default="auto"
        Passes of the game over the data. "auto" is enough for 180 steps, and at most 50.
    warmup_epochs : "auto" or int, default="auto"
        Passes before the game, in which the encoder ascends Q alone and the decoder learns
        to reconstruct X. "auto" is enough for 1,500 steps, and at most 500. Pass 0 for the
        paper's algorithm, or for networks that are already trained.
    decoder_steps : int, default=10
        The decoder's steps after each of the encoder's.
    encoder_lr, decoder_lr : float, default=3e-5 and 1e-4
        Adam's learning rates in the game.
    warmup_lr : float, default=1e-3
        The learning rate of both networks when the warm-up starts. It falls to 0.
    device : str or torch.device, optional
        Where to train. By default the GPU that holds X or your modules, or else the CPU.
    cuda_graph : bool, default=True
        On a GPU, capture the decoder's step once and replay it. Python code in the modules
        and in ``consistency`` then runs only during the capture.
    checkpoint : str or path-like, optional
        A file that is written every 30 seconds, and when the fit ends for any reason. If it
        exists, ``fit`` goes on from it, to the result of a fit that was never interrupted.
    backend : {"auto", "native", "reference"}, default="auto"
        As in ``coding_rate``.
    random_state : int, Generator or RandomState, optional
        Seeds the default networks, the batches, and dropout.
    verbose : bool, default=False
        Always show a progress bar. Otherwise it shows on a terminal, once a fit proves
        long.
    classifier : str, default="auto"
        The rule that classifies the codes, as in ``CTRLMSP``.

    Attributes
    ----------
    encoder_, decoder_ : torch.nn.Module
        The trained networks.
    history_ : dict of arrays
        "Q" and "C" on each batch, after its decoder steps. The paper's Assumption 6.3 asks
        that C be level. A loss that is not finite warns, and ends the fit at the step
        before.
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
    >>> model = cf.CTRLSG(4, epochs=2, warmup_epochs=50, random_state=0)
    >>> model.fit(X, y).transform(X).shape
    (60, 4)
    >>> model.score(X, y) > 0.9
    True
    """

    __module__ = "ctrlfast"

    _: KW_ONLY
    quality: Objective | None = parameters.optional(Callable, "a function of a batch")
    consistency: Objective | None = parameters.optional(Callable, "a function of a batch")
    decoder_steps: int = parameters.integer(10, 0)
    cuda_graph: bool = True

    def _needs_classes(self) -> bool:
        return self.quality is None

    def _game(self, *arguments: Any, **options: Any) -> NetworkGame:
        return SequentialGame(self, *arguments, **options)
