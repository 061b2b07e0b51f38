"""The generative models that the paper compares with, played on ctrlfast's game loop.

Every network has two layers and a ReLU. Each model trains by Adam with a rate that falls to zero.
"""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot, softplus

from ctrlfast._games.loop import Schedule, play
from ctrlfast._networks.players import NetworkGame, Player

LATENT, CODE, HIDDEN, BATCH = 40, 10, 150, 100


class Recipe(NamedTuple):
    rate: float
    penalty: float = 0.0  # on the discriminator's gradient at real rows
    epochs: int = 300


def two_layers(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs))


class Model(NetworkGame):
    """A model of labelled float32 rows. In a GAN, the discriminator takes the encoder's place."""

    def __init__(self, X: np.ndarray, y: np.ndarray, recipe: Recipe) -> None:
        self.k, self.recipe = int(y.max()) + 1, recipe
        encoder, decoder = self.build(X.shape[1])
        super().__init__(encoder, decoder, X, y, torch.empty(0), (recipe.rate, recipe.rate))
        self.schedule = Schedule(len(X), BATCH, recipe.epochs, 1, torch.initial_seed())
        self.losses: dict[str, float] = {}

    @classmethod
    def trained(cls, X: np.ndarray, y: np.ndarray, recipe: Recipe, seed: int) -> "Model":
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            model = cls(X, y, recipe)
            play(model, model.schedule)
        return model

    @abstractmethod
    def build(self, D: int) -> tuple[nn.Module, nn.Module]: ...

    @abstractmethod
    def round(self, X: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Move both players on one batch, and return their losses."""

    @abstractmethod
    def imitate(self, X: Tensor, y: Tensor) -> Tensor:
        """One row for each of X: its autoencoding, or a sample of its class."""

    def labelled(self, rows: Tensor, y: Tensor) -> Tensor:
        return torch.cat([rows, one_hot(y, self.k)], dim=1)

    def descend(self, *moves: tuple[Player, Tensor]) -> None:
        """Each player steps down its loss. All gradients are taken before anyone moves."""
        gradients = [
            torch.autograd.grad(loss, player.weights, retain_graph=True, materialize_grads=True)
            for player, loss in moves
        ]
        for (player, _), gradient in zip(moves, gradients, strict=True):
            player.rate = self.recipe.rate * (1 - float(player.steps[0]) / self.schedule.rounds)
            player.move(gradient, ascend=False)

    def encoder_step(self, batch: np.ndarray) -> None:
        losses = self.round(torch.from_numpy(self.X[batch]), torch.from_numpy(self.labels[batch]))
        self.losses = {name: loss.item() for name, loss in losses.items()}

    def decoder_phase(self, batch: np.ndarray, steps: int) -> dict[str, float]:
        return self.losses


class ConditionalVAE(Model):
    """Sohn et al. (2015), with a Gaussian likelihood of variance 1."""

    learns_noise: ClassVar[bool] = False

    def build(self, D: int) -> tuple[nn.Module, nn.Module]:
        decoder = two_layers(LATENT + self.k, D)
        decoder.log_noise = nn.Parameter(torch.zeros(()), requires_grad=self.learns_noise)
        return two_layers(D + self.k, 2 * LATENT), decoder

    def round(self, X: Tensor, y: Tensor) -> dict[str, Tensor]:
        mean, log_variance = self.encoder(self.labelled(X, y)).chunk(2, dim=1)
        codes = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        error, log_noise = X - self.decoder(self.labelled(codes, y)), self.decoder.log_noise
        misfit = (error**2 / log_noise.exp() + log_noise).sum()
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum()
        loss = (misfit + divergence) / (2 * len(X))
        self.descend((self.leader, loss), (self.follower, loss))
        return {"loss": loss}

    def imitate(self, X: Tensor, y: Tensor) -> Tensor:
        return self.decoder(self.labelled(self.encoder(self.labelled(X, y))[:, :LATENT], y))


class CalibratedVAE(ConditionalVAE):
    """The same, with the likelihood's variance learnt."""

    learns_noise = True


class GAN(Model):
    """The paper's definition 9: no labels, and both players move at once on one zero-sum utility.

    The distance between f(X) and f(g(Z)) is the logistic estimate of the Jensen-Shannon divergence.
    """

    momentum = 0.5

    def build(self, D: int) -> tuple[nn.Module, nn.Module]:
        return two_layers(D, 1), two_layers(LATENT, D)

    def judge(self, rows: Tensor, y: Tensor) -> Tensor:
        """The log-odds that each row is real."""
        return self.encoder(rows)[:, 0]

    def misjudgement(self, X: Tensor, fake_odds: Tensor, y: Tensor) -> Tensor:
        """The discriminator's loss, with the recipe's penalty."""
        X = X.detach().requires_grad_()
        odds = self.judge(X, y)
        loss = softplus(-odds).mean() + softplus(fake_odds).mean()
        if self.recipe.penalty:
            [slope] = torch.autograd.grad(odds.sum(), X, create_graph=True)
            loss = loss + self.recipe.penalty * slope.square().sum(1).mean() / 2
        return loss

    def round(self, X: Tensor, y: Tensor) -> dict[str, Tensor]:
        loss = self.misjudgement(X, self.judge(self.imitate(X, y), y), y)
        self.descend((self.leader, loss), (self.follower, -loss))
        return {"discriminator": loss}

    def imitate(self, X: Tensor, y: Tensor) -> Tensor:
        return self.decoder(torch.randn(len(y), LATENT))


class ConditionalGAN(GAN):
    """Mirza and Osindero (2014): both networks see the label. The generator's loss is -log D."""

    def build(self, D: int) -> tuple[nn.Module, nn.Module]:
        return two_layers(D + self.k, 1), two_layers(LATENT + self.k, D)

    def judge(self, rows: Tensor, y: Tensor) -> Tensor:
        return self.encoder(self.labelled(rows, y))[:, 0]

    def round(self, X: Tensor, y: Tensor) -> dict[str, Tensor]:
        fake = self.imitate(X, y)
        caught = self.misjudgement(X, self.judge(fake.detach(), y), y)
        self.descend((self.leader, caught))
        exposed = softplus(-self.judge(fake, y)).mean()
        self.descend((self.follower, exposed))
        return {"discriminator": caught, "generator": exposed}

    def imitate(self, X: Tensor, y: Tensor) -> Tensor:
        return self.decoder(self.labelled(torch.randn(len(y), LATENT), y))


class InfoGAN(GAN):
    """Chen et al. (2016): the discriminator also recovers the class and a continuous code.

    Its class head learns from the real labels too, so that it knows as much as the other models.
    """

    code_weight: ClassVar[float] = 0.1

    def build(self, D: int) -> tuple[nn.Module, nn.Module]:
        return two_layers(D, 1 + self.k + CODE), two_layers(LATENT + CODE + self.k, D)

    def generate(self, y: Tensor) -> tuple[Tensor, Tensor]:
        code = 2 * torch.rand(len(y), CODE) - 1
        source = torch.cat([torch.randn(len(y), LATENT), code], dim=1)
        return self.decoder(self.labelled(source, y)), code

    def read(self, fake: Tensor, y: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
        """The log-odds that each row is real, and the loss in recovering what it was made from."""
        odds, classes, guess = self.encoder(fake).split([1, self.k, CODE], dim=1)
        return odds, cross_entropy(classes, y) + self.code_weight * (guess - code).square().mean()

    def round(self, X: Tensor, y: Tensor) -> dict[str, Tensor]:
        fake, code = self.generate(y)
        odds, forgotten = self.read(fake.detach(), y, code)
        mistaken = cross_entropy(self.encoder(X)[:, 1 : 1 + self.k], y)
        caught = self.misjudgement(X, odds, y) + forgotten + mistaken
        self.descend((self.leader, caught))
        odds, forgotten = self.read(fake, y, code)
        exposed = softplus(-odds).mean() + forgotten
        self.descend((self.follower, exposed))
        return {"discriminator": caught, "generator": exposed}

    def imitate(self, X: Tensor, y: Tensor) -> Tensor:
        return self.generate(y)[0]
