"""What the games between networks share as estimators: their settings, the fit and the maps."""

import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ctrlfast._arrays import Array, float_type, to_host
from ctrlfast._classifier.mixin import CodeClassifier
from ctrlfast._classifier.model import CLASSIFIERS, at_chance, fit_classifier
from ctrlfast._data import parameters
from ctrlfast._data.estimator import RowTransformer
from ctrlfast._data.rows import dense_blocks, gather_rows, local, row_blocks, stack_rows
from ctrlfast._data.validation import check_finite, encode_labels
from ctrlfast._exact.codes import moment_factor
from ctrlfast._exact.earlier_formats import released_classifier
from ctrlfast._games.loop import Schedule, play
from ctrlfast._io.saving import fitted_attributes
from ctrlfast._networks import building
from ctrlfast._networks.players import NetworkGame, generators
from ctrlfast._networks.resuming import checkpoint_of
from ctrlfast._networks.tensors import as_array, as_tensor
from ctrlfast._networks.warmup import WarmedUp
from ctrlfast._rates.terms import BACKENDS
from ctrlfast._util.atomic import FilePath
from ctrlfast._util.memory import check_memory

# What "auto" means: the steps to reach, and the most epochs to spend on them.
_AUTO_GAME, _AUTO_WARMUP = (180, 50), (1500, 500)


@parameters.declared
class NetworkEstimator(CodeClassifier, RowTransformer):
    """An encoder and a decoder that are PyTorch modules. A subclass supplies their game."""

    image_shape_ = tuple[int, ...]()  # for models of releases that took only rows

    n_components: int | None = parameters.integer(None)
    _: KW_ONLY
    encoder: nn.Module | None = parameters.optional(nn.Module, "a torch.nn.Module")
    decoder: nn.Module | None = parameters.optional(nn.Module, "a torch.nn.Module")
    hidden_size: int = parameters.integer(150)
    eps_sq: float = parameters.positive(1.0)
    batch_size: int = parameters.integer(1000, 2)
    epochs: int | str = parameters.integer("auto")
    warmup_epochs: int | str = parameters.integer("auto", 0)
    encoder_lr: float = parameters.positive(3e-5)
    decoder_lr: float = parameters.positive(1e-4)
    warmup_lr: float = parameters.positive(1e-3)
    device: Any = None
    checkpoint: FilePath | None = parameters.optional(str | os.PathLike, "a file's path")
    backend: str = parameters.choice(*BACKENDS)
    random_state: Any = None
    verbose: bool = False
    classifier: str = parameters.choice(*CLASSIFIERS)

    def _game(self, *arguments: Any, **options: Any) -> NetworkGame:
        """The game, from the arguments of `NetworkGame`."""
        raise NotImplementedError

    def _needs_classes(self) -> bool:
        return True

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train copies of the networks. If this fails, the estimator stays as it was.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows. Networks of your own also take images, such as (n, C, H, W).
        y : array-like of shape (n,)
            The labels. ``CTRLSG`` with a ``quality`` of your own needs none.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._fitting():
            device = building.choose_device(self, X)
            shape, own = _shape(X), self.encoder is not None or self.decoder is not None
            self.image_shape_ = shape[1:] if own and len(shape) > 2 else ()
            X = local(self._rows(self._flattened(X), reset=True))
            check_finite(X, X)
            if y is None and not self._needs_classes():
                y = np.zeros(X.shape[0], np.int64)
            self.classes_, labels = encode_labels(y, X.shape[0])
            if len(self.classes_) < 2 and self._needs_classes():
                raise ValueError(
                    "y holds only one class, and the rate reduction needs two: use CTRLSSP, or "
                    "CTRLSG with a quality of your own"
                )
            seed = int(parameters.make_generator(self.random_state).integers(2**62))
            with _fitting_on(device, seed):
                self._train(X, labels, device, seed)
                self._fit_classifier(X, labels)
        return self

    def _train(self, X: Array, labels: np.ndarray, device: torch.device, seed: int) -> None:
        self.encoder_, self.decoder_, like = building.build(self, X, device, seed)
        self.n_components_ = d = like.shape[1]
        size = 8 * len(self.classes_) * d * d
        check_memory(size, "the moments of the classes", "lower n_components")
        game = self._game(
            self.encoder_, self.decoder_, X, labels, like, (self.encoder_lr, self.decoder_lr),
            building.input_shape(self),
            eps_sq=float(self.eps_sq), n_classes=len(self.classes_), backend=self.backend,
        )  # fmt: skip
        rounds = math.ceil(len(labels) / self.batch_size)
        warmup = _epochs(self.warmup_epochs, rounds, *_AUTO_WARMUP)
        epochs = _epochs(self.epochs, rounds, *_AUTO_GAME)
        self.warmup_steps_ = warmup * rounds
        steps = getattr(self, "decoder_steps", 1)
        checkpoint = None if self.checkpoint is None else checkpoint_of(self, game)
        schedule = Schedule(len(labels), self.batch_size, warmup + epochs, steps, seed)
        default: Any = self.encoder_ if self.encoder is None else None
        played = WarmedUp(game, self.warmup_steps_, self.warmup_lr, default) if warmup else game
        self.history_ = play(played, schedule, verbose=self.verbose, checkpoint=checkpoint)

    def _fit_classifier(self, X: Array, labels: np.ndarray) -> None:
        counts, d = np.bincount(labels), self.n_components_
        blocks = (
            (to_host(self._apply(self.encoder_, gather_rows(X, rows), "X")), labels[rows])
            for rows in row_blocks(len(labels), X.shape[1] + d)
        )
        fitted = fit_classifier(blocks, (len(counts), d), d / self.eps_sq, self.classifier)
        self.__dict__.update(fitted)
        if self._needs_classes() and (line := at_chance(fitted["choice_"], counts)):
            remedy = "Check that y is in the order of X, or train for longer"
            warnings.warn(f"{line} {remedy}", stacklevel=3)

    def _apply(self, network: nn.Module, X: Array, name: str) -> Array:
        """The network's output for X, from batches no larger than those that it was trained on."""
        like, dtype = building.first_float(network, self.encoder_, self.decoder_), float_type(X)
        if like is None:
            like = torch.empty(0, dtype=getattr(torch, dtype.name), device="cpu")
        shape = (name == "X" and self.image_shape_) or X.shape[1:]
        network.eval()

        @torch.no_grad()
        def output(rows: Array) -> Array:
            # A ReLU hides -inf, so the input needs a check of its own.
            check_finite(rows, rows, name=name)
            out = network(as_tensor(rows, like).unflatten(1, shape)).flatten(1)
            check_finite(result := as_array(out, rows, dtype), rows, name=name)
            return result

        return stack_rows(map(output, dense_blocks(X, self.batch_size)), X.shape[0])

    def _flattened(self, X: Any) -> Any:
        """Images as rows, which is how they are checked and read. Only the networks see images."""
        if not self.image_shape_:
            return X
        if (shape := _shape(X)[1:]) != self.image_shape_:
            raise ValueError(f"X must hold images of shape {self.image_shape_}, not {shape}")
        return (X if hasattr(X, "reshape") else np.asarray(X)).reshape(-1, math.prod(shape))

    def _encode(self, X: Any) -> Array:
        return self._apply(self.encoder_, local(self._rows(self._flattened(X))), "X")

    def transform(self, X: Any) -> Array:
        """Encode rows: Z = f(X).

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows, or images like those that were fitted.

        Returns
        -------
        array of shape (n, d)
            The codes, as a tensor if X is one.
        """
        return _tensor_if(X, self._encode(X))

    def inverse_transform(self, Z: Any) -> Array:
        """Decode features: X̂ = g(Z).

        Parameters
        ----------
        Z : array-like of shape (n, d)
            The codes.

        Returns
        -------
        array of shape (n, D)
            The decoded rows, or images if those were fitted. A tensor if Z is one.
        """
        codes = self._codes(Z, large=True)
        rows = self._apply(self.decoder_, local(codes), "Z")
        return _tensor_if(Z, rows.reshape(len(rows), *self.image_shape_ or [-1]))

    def _map_codes(self, X: Any, function: Callable[..., Array], *arguments: Any) -> Array:
        return function(self._encode(X), *arguments)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self._needs_classes()
        return tags

    def _export_state(self) -> dict[str, Any]:
        networks = {"encoder_": self.encoder_, "decoder_": self.decoder_}
        return fitted_attributes(self) | {k: building.weights_of(f) for k, f in networks.items()}

    def _import_state(self, state: dict[str, Any]) -> None:
        self._check_params()
        self.__setstate__(state)
        self.encoder_, self.decoder_ = building.rebuild(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # The first release predicted from the class moments.
        if "class_moments_" in state and "classifier_" not in state:
            factors = [moment_factor(moment) for moment in state["class_moments_"]]
            alpha, counts = self.n_components_ / self.eps_sq, np.ones(len(factors), int)
            self.__dict__.update(released_classifier(factors, alpha, counts))


@contextmanager
def _fitting_on(device: torch.device, seed: int) -> Iterator[None]:
    """Gradients on, whatever the caller's mode, with seeded generators and the device current."""
    gpus = [device] if device.type == "cuda" else []
    current = torch.cuda.device(device) if gpus else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), current, torch.random.fork_rng(gpus):
        for generator in generators(device):
            generator.manual_seed(seed)
        yield


def _epochs(asked: int | str, rounds: int, steps: int, most: int) -> int:
    return min(math.ceil(steps / rounds), most) if isinstance(asked, str) else int(asked)


def _shape(X: Any) -> tuple[int, ...]:
    """The shape of an array or of a list of images. A lazy frame has none."""
    return tuple(np.shape(X) if isinstance(X, list | tuple) else getattr(X, "shape", ()))


def _tensor_if(given: Any, result: Array) -> Array:
    return torch.as_tensor(result, device=given.device) if isinstance(given, Tensor) else result
