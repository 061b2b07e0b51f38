"""A start near the equilibrium, for the games between networks."""

from collections.abc import Mapping

import numpy as np

from ctrlfast._arrays import Array
from ctrlfast._networks.players import NetworkGame, Player, training
from ctrlfast._networks.two_layers import Encoder

# The default encoder's weight decay per unit of rate, and its cap per step. It can be this strong
# because features of unit norm do not shrink with the weights.
_DECAY, _MOST_DECAY = 25, 0.025


class WarmedUp:
    """`game`, after some rounds in which the players ignore each other.

    An encoder at equilibrium maximises Q (Theorem 7), so it first ascends Q alone. The decoder
    meanwhile learns to reconstruct the rows. That brings C near 0, and it settles what C leaves
    free: any X̂ with the right features would do, and most look like noise. From a random start
    the encoder instead spends its steps on catching out a decoder that lags behind.
    """

    def __init__(
        self, game: NetworkGame, rounds: int, rate: float, decayed: Encoder | None
    ) -> None:
        self.game, self.rounds, self.rate, self.played = game, rounds, rate, 0
        self.decayed = decayed
        # These gradients have another scale than the game's, so Adam's moments are kept apart.
        self.leader, self.follower = (
            Player(player.weights, rate, 0.9) for player in (game.leader, game.follower)
        )
        game.players.update(warm_leader=self.leader, warm_follower=self.follower)

    def encoder_step(self, batch: np.ndarray) -> None:
        game = self.game
        self.played += 1
        if self.played > self.rounds:
            game.encoder_step(batch)
            return
        remaining = 1 - (self.played - 1) / self.rounds
        self.leader.rate = self.follower.rate = self.rate * remaining
        quality = game.quality(game.gather(batch, learning=True))
        self.leader.move(game.gradients(quality, self.leader.weights), ascend=True)
        if self.decayed is not None:
            self.decayed.shrink(min(_DECAY * self.rate, _MOST_DECAY) * remaining)
            if self.played == self.rounds:
                self.decayed.regrow()

    def decoder_phase(self, batch: np.ndarray, steps: int) -> Mapping[str, float]:
        game = self.game
        if self.played > self.rounds:
            return game.decoder_phase(batch, steps)
        loop = game.gather(batch, learning=False)
        if steps:
            with training(game.decoder):
                error = (loop.X_hat - loop.X).square().sum() / len(batch)
            self.follower.move(game.gradients(error, self.follower.weights), ascend=False)
        return game.measure(loop)

    def snapshot(self) -> dict[str, Array]:
        return self.game.snapshot() | {"played": np.array(self.played)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.game.restore(state)
        self.played = int(state["played"])
