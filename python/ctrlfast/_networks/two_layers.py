"""The default networks: two linear layers with a ReLU between them.

They see the rows centred and scaled to a mean square norm of 1. That leaves the class of functions
as it is. It makes one learning rate suit data in any units, and keeps Adam's steps, which are
alike for all of a row's positive entries, from switching units off for good.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class TwoLayers(nn.Module):
    centre: Tensor
    scale: Tensor
    # `scale` is the rows' root mean square distance from `centre`, times D to this power.
    scale_exponent = 0.0

    def __init__(
        self, sizes: Sequence[int], centre: Tensor, scale: Tensor, generator: torch.Generator
    ) -> None:
        """`sizes` are the widths of the input, the hidden layer and the output.

        `centre` has the shape of one row or image, which the encoder takes and the decoder gives.
        """
        super().__init__()
        self.first = _linear(sizes[0], sizes[1], centre.dtype, generator)
        self.second = _linear(sizes[1], sizes[2], centre.dtype, generator)
        self.register_buffer("centre", centre.clone())
        self.register_buffer("scale", scale.clone())


class Decoder(TwoLayers):
    # Adam moves all D outputs by about one step. In units of a whole row, that noise keeps C from
    # levelling off. In units of one entry, D^(-1/2) of that, the decoder is slow to reach the data.
    scale_exponent = -1 / 4

    def forward(self, Z: Tensor) -> Tensor:
        rows = self.second(self.first(Z).relu())
        return torch.addcmul(self.centre, rows.unflatten(-1, self.centre.shape), self.scale)


class Encoder(TwoLayers):
    """Its features have unit norm."""

    def forward(self, X: Tensor) -> Tensor:
        return self._finish(
            self.first((X - self.centre).div_(self.scale).flatten(-self.centre.ndim))
        )

    def recode(self, decoder: Decoder, Z: Tensor) -> Tensor:
        """f(g(Z)). Two linear layers meet at X̂, and in their product no row has D entries."""
        if min(2 * len(Z), self.first.in_features) <= self.first.out_features:
            return self(decoder(Z))
        weight = self.first.weight @ decoder.second.weight * (decoder.scale / self.scale)
        offset = decoder.centre - self.centre + decoder.second.bias * decoder.scale
        bias = self.first(offset / self.scale)
        return self._finish(nn.functional.linear(decoder.first(Z).relu(), weight, bias))

    @torch.no_grad()
    def shrink(self, share: float) -> None:
        for weight in self.parameters():
            weight.mul_(1 - share)

    @torch.no_grad()
    def regrow(self) -> None:
        """Scale each layer so that its rows have a mean square norm of 2. No feature changes.

        Adam's steps have a fixed length, so this sets how far they turn the weights.
        """
        gain = 1.0
        for layer in (self.first, self.second):
            factor = math.sqrt(2 * layer.out_features) / (float(layer.weight.norm()) or 1)
            gain *= factor
            layer.weight.mul_(factor)
            layer.bias.mul_(gain)

    def _finish(self, hidden: Tensor) -> Tensor:
        return nn.functional.normalize(self.second(hidden.relu()), dim=-1)


def _linear(inputs: int, outputs: int, dtype: torch.dtype, generator: torch.Generator) -> nn.Linear:
    """PyTorch's usual start, from a generator that no other thread draws from."""
    layer = nn.Linear(inputs, outputs, dtype=dtype, device="meta")
    bound = 1 / math.sqrt(inputs)
    for name, shape in (("weight", (outputs, inputs)), ("bias", (outputs,))):
        draws = torch.empty(shape, dtype=torch.float32, device="cpu")
        draws.uniform_(-bound, bound, generator=generator)
        setattr(layer, name, nn.Parameter(draws.to(dtype)))
    return layer
