"""The pair of networks that a fit starts from, or that a file holds.

`model` is the estimator. Its `encoder` and `decoder` are the user's, or None for the default.
"""

import copy
import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ctrlfast._arrays import Array, float_type, on_device, to_host
from ctrlfast._data.rows import dense_blocks, take_rows
from ctrlfast._networks.tensors import as_tensor, restored, storable
from ctrlfast._networks.two_layers import Decoder, Encoder, TwoLayers
from ctrlfast._util.memory import check_memory

ROLES = {"encoder": Encoder, "decoder": Decoder}
_DEFAULT_COMPONENTS = 150


def first_float(*networks: nn.Module | None) -> Tensor | None:
    """A weight or buffer that shows the networks' type and device, if they hold one."""
    held = (itertools.chain(f.parameters(), f.buffers()) for f in networks if f is not None)
    return next((x for x in itertools.chain(*held) if x.is_floating_point()), None)


def input_shape(model: Any) -> tuple[int, ...]:
    """The shape in which the networks see a row: that of an image, or (D,)."""
    return model.image_shape_ or (model.n_features_in_,)


def choose_device(model: Any, X: Any) -> torch.device:
    """The device that was asked for; else the GPU of X, or of the user's networks."""
    asked, held = model.device, [X, first_float(model.encoder), first_float(model.decoder)]
    found = [x.device for x in held if isinstance(x, Tensor) and not x.is_cpu]
    if asked is None:
        asked = f"cuda:{X.device.id}" if on_device(X) else next(iter(found), "cpu")
    try:
        return torch.empty(0, device=asked).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"PyTorch cannot use the device {asked!r} ({error}): pass device='cpu'"
        ) from error


def build(
    model: Any, X: Array, device: torch.device, seed: int
) -> tuple[nn.Module, nn.Module, Tensor]:
    """An encoder and a decoder to train on X, and an empty batch of codes in their type."""
    given, shape, hidden = (model.encoder, model.decoder), input_shape(model), model.hidden_size
    # Copied together, so that weights which they share stay shared.
    encoder, decoder = copy.deepcopy(given)
    types = [x.dtype for x in map(first_float, given) if x is not None]
    if len(set(types)) > 1:
        raise TypeError(f"the encoder is {types[0]} and the decoder {types[1]}: use one type")
    dtype = types[0] if types else getattr(torch, float_type(X).name)
    like = torch.empty(0, dtype=dtype, device=device)
    generator, D = torch.Generator().manual_seed(seed), X.shape[1]
    if encoder is None or decoder is None:
        centre, spread = _centre_and_scale(X, dtype)

    def default(kind: type[TwoLayers], inputs: int, outputs: int) -> TwoLayers:
        # Gradients, and weights with four moments: in use, and in two snapshots.
        size = 16 * dtype.itemsize * int(hidden) * (inputs + outputs)
        check_memory(size, "training a network", "lower hidden_size or n_components", like)
        scale = spread * D**kind.scale_exponent
        return kind((inputs, hidden, outputs), centre.view(shape), scale, generator)

    if encoder is None:
        encoder = default(Encoder, D, int(model.n_components or min(D, _DEFAULT_COMPONENTS)))
    batch = as_tensor(take_rows(X, slice(2)), like).unflatten(1, shape)
    Z = _try(encoder.to(device), "encoder", batch, (model.n_components,))
    if decoder is None:
        decoder = default(Decoder, Z.shape[1], D)
    _try(decoder.to(device), "decoder", Z, shape)
    return encoder, decoder, like.new_empty(0, Z.shape[1])


def weights_of(network: nn.Module) -> dict[str, Any]:
    """A network's state, as a file holds it."""
    return {
        name: to_host(storable(value)) if isinstance(value, Tensor) else value
        for name, value in network.state_dict().items()
    }


def rebuild(model: Any) -> list[nn.Module]:
    """The networks of a loaded model, whose `encoder_` and `decoder_` so far hold only weights."""
    given, saved = (model.encoder, model.decoder), (model.encoder_, model.decoder_)
    like, shape, networks = first_float(*given), input_shape(model), []
    for role, network, state in zip(ROLES, copy.deepcopy(given), saved, strict=True):
        weights = {name: restored(value) for name, value in state.items()}
        if network is None:
            sizes = (math.prod(shape), len(weights["first.bias"]), model.n_components_)
            sizes = sizes if role == "encoder" else sizes[::-1]
            centre = weights["centre"].new_zeros(shape)
            network = ROLES[role](sizes, centre, centre.new_ones(()), torch.Generator())
            network = network if like is None else network.to(like)
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(f"the saved weights do not fit this {role}: {error}") from error
        networks.append(network.eval())
    return networks


def _centre_and_scale(X: Array, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mean row, and the rows' root mean square distance from it, or 1 if they are all equal."""

    def mean(of: Any) -> Any:
        blocks = (block.astype(np.float64, order="C") for block in dense_blocks(X))
        return sum(map(of, blocks)) / X.shape[0]

    with np.errstate(over="ignore", invalid="ignore"):
        centre = mean(lambda block: block.sum(axis=0))
        variance = mean(lambda block: float(((block - centre) ** 2).sum()))
    units = torch.tensor([*centre.tolist(), math.sqrt(variance)], dtype=dtype, device="cpu")
    if not units.isfinite().all():
        raise ValueError(f"X is too large for networks in {dtype}: scale X down")
    return units[:-1], units[-1] if units[-1] else torch.ones_like(units[-1])


def _try(network: nn.Module, role: str, batch: Tensor, shape: tuple[int | None, ...]) -> Tensor:
    """Check that a network gives each input an output of this shape, where None is any size.

    This also gives lazy modules their weights.
    """
    given, wanted = tuple(batch.shape), (len(batch), *shape)
    try:
        with torch.no_grad():
            out = network.eval()(batch)
    except (RuntimeError, ValueError, IndexError) as error:
        raise ValueError(f"the {role} fails on {batch.dtype} of shape {given}: {error}") from error
    found = tuple(out.shape) if isinstance(out, Tensor) else ()
    if found != wanted and not (shape == (None,) and found[:-1] == wanted[:-1]):
        raise ValueError(
            f"the {role} must map shape {given} to a tensor of shape "
            f"{str(wanted).replace('None', 'd')}, and gave {found or type(out).__name__}"
        )
    return out
