"""What the games between networks share as estimators: input, fitting, the maps and saving."""

import copy
import hashlib
import itertools
import math
import numbers
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from ctrlfast._arrays import Array, namespace, on_device, to_host
from ctrlfast._extras import require
from ctrlfast._games.loop import Checkpoint, Schedule, play
from ctrlfast._memory import check_memory
from ctrlfast._rates.terms import BACKENDS
from ctrlfast._rows import row_blocks, take_rows
from ctrlfast._saving import fitted_attributes
from ctrlfast._validation import (
    all_or_nothing,
    beside,
    check_choice,
    check_finite,
    check_integer,
    check_matrix,
    check_positive,
    check_rows,
    encode_labels,
    float_type,
    is_dask,
    labels_at,
    make_generator,
)

require("torch", "torch", "A game between networks (CTRLSG, CTRL)")

import torch  # noqa: E402
from torch import Tensor, nn  # noqa: E402

from ctrlfast._networks.players import NetworkGame, as_tensor, seeded, storable  # noqa: E402
from ctrlfast._networks.two_layers import Decoder, Encoder, TwoLayers  # noqa: E402
from ctrlfast._networks.warmup import WarmedUp  # noqa: E402

_DEFAULT_COMPONENTS = 150
# What "auto" means: the steps to reach, and the most epochs to spend on them.
_AUTO_GAME, _AUTO_WARMUP = (180, 50), (1500, 500)
_ROLES = {"encoder": Encoder, "decoder": Decoder}
# A checkpoint stays valid when these change. The start of a fit matters only as a seed's number.
_FREE_ON_RESUME = {"epochs", "device", "cuda_graph", "checkpoint", "verbose", "random_state"}


class NetworkEstimator(
    ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator
):
    """An encoder and a decoder that are PyTorch modules. A subclass supplies their game."""

    n_components: int | None
    encoder: nn.Module | None
    decoder: nn.Module | None
    hidden_size: int
    eps_sq: float
    batch_size: int
    epochs: int | str
    warmup_epochs: int | str
    encoder_lr: float
    decoder_lr: float
    warmup_lr: float
    device: Any
    checkpoint: str | os.PathLike[str] | None
    backend: str
    random_state: Any
    verbose: bool

    def _game(self, *arguments: Any, **options: Any) -> NetworkGame:
        """The game, from the arguments of `NetworkGame`."""
        raise NotImplementedError

    def _needs_classes(self) -> bool:
        return True

    def _check_params(self) -> None:
        check_integer("n_components", self.n_components, also=(None,))
        check_integer("hidden_size", self.hidden_size)
        check_integer("batch_size", self.batch_size, 2)
        check_integer("epochs", self.epochs, also=("auto",))
        check_integer("warmup_epochs", self.warmup_epochs, 0, also=("auto",))
        for name in ("eps_sq", "encoder_lr", "decoder_lr", "warmup_lr"):
            check_positive(name, getattr(self, name))
        check_choice("backend", self.backend, BACKENDS)
        for role in _ROLES:
            if not isinstance(network := getattr(self, role), nn.Module | None):
                raise TypeError(f"{role} must be a torch.nn.Module or None, not {network!r}")
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise TypeError(f"checkpoint must be a file's path or None, not {self.checkpoint!r}")

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train copies of the networks on rows X of shape (n, D), with labels y."""
        with all_or_nothing(self):
            self._check_params()
            device = self._device_for(X)
            X = check_rows(self, _readable(X), reset=True, large=True)
            check_finite(X.data if sparse.issparse(X) else X, X)
            if y is None and not self._needs_classes():
                y = np.zeros(X.shape[0], np.int64)
            self.classes_, labels = encode_labels(_readable(y), X.shape[0])
            if len(self.classes_) < 2 and self._needs_classes():
                raise ValueError(
                    "y holds only one class, and the rate reduction needs two: use CTRLSSP, or "
                    "CTRLSG with a quality of your own"
                )
            seed = int(make_generator(self.random_state).integers(2**62))
            with _fitting_on(device, seed):
                self._train(X, labels, device, seed)
                self.class_moments_ = self._class_moments(X, labels)
        return self

    def _train(self, X: Array, labels: np.ndarray, device: torch.device, seed: int) -> None:
        like = self._build_networks(X, device, seed)
        game = self._game(
            self.encoder_, self.decoder_, X, labels, like, (self.encoder_lr, self.decoder_lr),
            eps_sq=float(self.eps_sq), n_classes=len(self.classes_), backend=self.backend,
        )  # fmt: skip
        rounds = math.ceil(len(labels) / self.batch_size)
        warmup, epochs = (
            min(math.ceil(steps / rounds), most) if isinstance(asked, str) else int(asked)
            for asked, (steps, most) in (
                (self.warmup_epochs, _AUTO_WARMUP),
                (self.epochs, _AUTO_GAME),
            )
        )
        self.warmup_steps_ = warmup * rounds
        steps = getattr(self, "decoder_steps", 1)
        checkpoint = None
        if self.checkpoint is not None:
            checkpoint = Checkpoint(self.checkpoint, self._identity(X, labels))
        schedule = Schedule(len(labels), self.batch_size, warmup + epochs, steps, seed)
        default: Any = self.encoder_ if self.encoder is None else None
        played = WarmedUp(game, self.warmup_steps_, self.warmup_lr, default) if warmup else game
        self.history_ = play(played, schedule, verbose=self.verbose, checkpoint=checkpoint)

    def _device_for(self, X: Any) -> torch.device:
        """The device that was asked for; else the GPU of X, or of the user's networks."""
        held = [X, *(_first_float(getattr(self, role)) for role in _ROLES)]
        found = [x.device for x in held if isinstance(x, Tensor) and not x.is_cpu]
        asked = self.device
        if asked is None:
            asked = f"cuda:{X.device.id}" if on_device(X) else next(iter(found), "cpu")
        try:
            return torch.empty(0, device=asked).device
        except (AssertionError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"PyTorch cannot use the device {asked!r} ({error}): pass device='cpu'"
            ) from error

    def _build_networks(self, X: Array, device: torch.device, seed: int) -> Tensor:
        """Set `encoder_`, `decoder_` and `n_components_`. Returns a tensor like their input."""
        # Copied together, so that weights which they share stay shared.
        encoder, decoder = copy.deepcopy((self.encoder, self.decoder))
        given = [x.dtype for x in map(_first_float, (encoder, decoder)) if x is not None]
        if len(set(given)) > 1:
            raise TypeError(f"the encoder is {given[0]} and the decoder {given[1]}: use one type")
        dtype = given[0] if given else getattr(torch, float_type(X).name)
        like = torch.empty(0, dtype=dtype, device=device)
        generator, D = torch.Generator().manual_seed(seed), X.shape[1]

        units = _centre_and_scale(X, dtype) if encoder is None or decoder is None else None

        def default(kind: type[TwoLayers], inputs: int, outputs: int) -> TwoLayers:
            # Gradients, and weights with four moments: in use, and in two snapshots.
            size = 16 * dtype.itemsize * int(self.hidden_size) * (inputs + outputs)
            check_memory(size, "training a network", "lower hidden_size or n_components")
            assert units is not None
            return kind.for_rows((inputs, self.hidden_size, outputs), *units, generator)

        if encoder is None:
            encoder = default(Encoder, D, int(self.n_components or min(D, _DEFAULT_COMPONENTS)))
        rows = as_tensor(take_rows(X, slice(2)), like)
        Z = _try(encoder.to(device), "encoder", rows, self.n_components)
        self.n_components_ = d = Z.shape[1]
        check_memory(
            8 * len(self.classes_) * d * d, "the moments of the classes", "lower n_components"
        )
        if decoder is None:
            decoder = default(Decoder, d, D)
        _try(decoder.to(device), "decoder", Z, D)
        self.encoder_, self.decoder_ = encoder, decoder
        return like

    def _identity(self, X: Array, labels: np.ndarray) -> str:
        """A digest of the data, the settings and the shape of the networks."""
        settings = {
            name: _describe(value)
            for name, value in self.get_params(deep=False).items()
            if name not in _FREE_ON_RESUME
        }
        shapes = [
            (name, tuple(tensor.shape), tensor.dtype, tensor.requires_grad)
            for network in (self.encoder_, self.decoder_)
            for name, tensor in (*network.named_parameters(), *network.named_buffers())
        ]
        seed = int(self.random_state) if isinstance(self.random_state, numbers.Integral) else None
        digest = hashlib.sha256(repr((type(self).__name__, settings, shapes, seed)).encode())
        digest.update(labels.astype(np.int64).data)
        for rows in row_blocks(*X.shape):
            digest.update(np.ascontiguousarray(to_host(take_rows(X, rows)), float_type(X)).data)
        return digest.hexdigest()

    def _class_moments(self, X: Array, labels: np.ndarray) -> np.ndarray:
        """Each class's Z_jᵀZ_j / n_j, in float64 on the host."""
        d = self.n_components_
        moments = np.zeros((len(self.classes_), d, d))
        for rows, codes in self._outputs(self.encoder_, X):
            Z = to_host(codes.cpu().double())
            for j in np.unique(labels[rows]):
                own = Z[labels[rows] == j]
                moments[j] += own.T @ own
        return moments / np.bincount(labels)[:, None, None]

    def _outputs(self, network: nn.Module, X: Array) -> Iterator[tuple[slice, Tensor]]:
        """The network's output for X, in pieces no larger than those that it was trained on."""
        held = [_first_float(x) for x in (network, self.encoder_, self.decoder_)]
        bare = torch.empty(0, dtype=getattr(torch, float_type(X).name), device="cpu")
        like = next((x for x in held if x is not None), bare)
        network.eval()
        for start in range(0, X.shape[0], self.batch_size):
            rows = slice(start, start + self.batch_size)
            with torch.no_grad():
                out = network(as_tensor(take_rows(X, rows), like))
            yield rows, out

    def _apply(self, network: nn.Module, X: Array, width: int, name: str) -> Array:
        xp = namespace(X)
        result = xp.empty((X.shape[0], width), float_type(X))
        for rows, out in self._outputs(network, X):
            out = out.to(getattr(torch, result.dtype.name))
            if on_device(X) and out.is_cuda and out.device.index == X.device.id:
                result[rows] = xp.from_dlpack(out)
            else:
                result[rows] = xp.asarray(to_host(out))
        # A ReLU hides -inf, so the input needs a check of its own.
        check_finite(X.data if sparse.issparse(X) else X, X, name=name)
        check_finite(result, X, name=name)
        return result

    def _encode(self, X: Any) -> Array:
        check_is_fitted(self)
        X = check_rows(self, _readable(X), reset=False, large=True)
        return self._apply(self.encoder_, X, self.n_components_, "X")

    def transform(self, X: Any) -> Array:
        """Encode rows: Z = f(X)."""
        return _tensor_if(X, self._encode(X))

    def inverse_transform(self, Z: Any) -> Array:
        """Decode features: X̂ = g(Z)."""
        check_is_fitted(self)
        codes = check_matrix(_readable(Z), name="Z", large=True)
        if codes.shape[1] != self.n_components_:
            raise ValueError(
                f"Z has {codes.shape[1]} columns, but the encoder produces {self.n_components_}"
            )
        return _tensor_if(Z, self._apply(self.decoder_, codes, self.n_features_in_, "Z"))

    def predict(self, X: Any) -> Array:
        """The class of the nearest subspace: argmin over j of zᵀ(I + (d/ε²) S_j)⁻¹z."""
        Z = self._encode(X)
        xp, d = namespace(Z), self.n_components_
        values, vectors = np.linalg.eigh(self.class_moments_)
        roots = vectors / np.sqrt(1 + d / self.eps_sq * values.clip(0))[:, None, :]
        roots = beside(roots, Z)
        nearest = xp.empty(len(Z), np.intp)
        for rows in row_blocks(len(Z), d + len(roots)):
            codes = Z[rows].astype(np.float64)
            nearest[rows] = xp.stack([((codes @ root) ** 2).sum(1) for root in roots]).argmin(0)
        return labels_at(self.classes_, nearest)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of `predict`."""
        y, weights = (to_host(x) if on_device(x) else _readable(x) for x in (y, sample_weight))
        return float(accuracy_score(y, to_host(self.predict(X)), sample_weight=weights))

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.required = self._needs_classes()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _export_state(self) -> dict[str, Any]:
        state = fitted_attributes(self)
        for role in _ROLES:
            state[f"{role}_"] = {
                name: to_host(storable(value)) if isinstance(value, Tensor) else value
                for name, value in state[f"{role}_"].state_dict().items()
            }
        return state

    def _import_state(self, state: dict[str, Any]) -> None:
        self._check_params()
        self.__dict__.update(state)
        given = copy.deepcopy((self.encoder, self.decoder))
        like = next((x for x in map(_first_float, given) if x is not None), None)
        for role, network in zip(_ROLES, given, strict=True):
            weights = {
                name: torch.tensor(value, device="cpu") if isinstance(value, np.ndarray) else value
                for name, value in state[f"{role}_"].items()
            }
            if network is None:
                first, second = weights["first.weight"], weights["second.weight"]
                sizes = (first.shape[1], len(first), len(second))
                network = _ROLES[role](
                    sizes, weights["centre"], weights["scale"], torch.Generator()
                )
                network = network if like is None else network.to(like)
            try:
                network.load_state_dict(weights)
            except RuntimeError as error:
                raise ValueError(f"the saved weights do not fit this {role}: {error}") from error
            setattr(self, f"{role}_", network.eval())


@contextmanager
def _fitting_on(device: torch.device, seed: int) -> Iterator[None]:
    """Gradients on, whatever the caller's mode, with seeded generators and the device current."""
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), current, seeded(device, seed):
        yield


def _centre_and_scale(X: Array, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mean row, and the rows' root mean square distance from it, or 1 if they are all equal."""

    def blocks() -> Iterator[Array]:
        return (take_rows(X, rows).astype(np.float64, order="C") for rows in row_blocks(*X.shape))

    with np.errstate(over="ignore", invalid="ignore"):
        centre: Any = sum(block.sum(axis=0) for block in blocks()) / X.shape[0]
        variance = sum(float(((block - centre) ** 2).sum()) for block in blocks()) / X.shape[0]
    units = torch.tensor([*centre.tolist(), math.sqrt(variance)], dtype=dtype, device="cpu")
    if not units.isfinite().all():
        raise ValueError(f"X is too large for networks in {dtype}: scale X down")
    return units[:-1], units[-1] if units[-1] else torch.ones_like(units[-1])


def _first_float(network: nn.Module | None) -> Tensor | None:
    held = () if network is None else itertools.chain(network.parameters(), network.buffers())
    return next((tensor for tensor in held if tensor.is_floating_point()), None)


def _try(network: nn.Module, role: str, rows: Tensor, width: int | None) -> Tensor:
    """Check that a network maps rows to rows. This also gives lazy modules their weights."""
    try:
        with torch.no_grad():
            out = network.eval()(rows)
    except (RuntimeError, ValueError, IndexError) as error:
        raise ValueError(
            f"the {role} fails on {rows.dtype} rows of {rows.shape[1]} features: {error}"
        ) from error
    shape = tuple(out.shape) if isinstance(out, Tensor) else None
    if shape is None or len(shape) != 2 or shape != (len(rows), width or shape[1]):
        raise ValueError(
            f"the {role} must map shape {tuple(rows.shape)} to a tensor of shape "
            f"({len(rows)}, {width or 'd'}), and gave {shape or type(out).__name__}"
        )
    return out


def _describe(value: Any) -> Any:
    """A setting in terms that another process would repeat: no address, and no initial weight."""
    if isinstance(value, nn.Module):
        return [(type(part).__qualname__, part.extra_repr()) for part in value.modules()]
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    return float(value) if isinstance(value, numbers.Real) else value


def _readable(X: Any) -> Any:
    """A tensor as a NumPy array, and anything else as it is."""
    if is_dask(X):
        raise TypeError("networks read rows at random, so a Dask array must be computed first")
    if not isinstance(X, Tensor):
        return X
    return to_host(storable(X) if X.dtype == torch.bfloat16 else X)


def _tensor_if(given: Any, result: Array) -> Array:
    return torch.as_tensor(result, device=given.device) if isinstance(given, Tensor) else result
