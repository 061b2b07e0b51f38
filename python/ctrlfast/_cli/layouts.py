"""Which array of a file holds the samples, along which axis, and which holds their labels.

Nothing here decides what is read. It finds the command that an error suggests.
"""

import argparse
import contextlib
import difflib
import math
import shlex
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ctrlfast._cli import add_axis, labels
from ctrlfast._cli.formats.arrays import ArrayFile
from ctrlfast._cli.formats.columns import listed


class Unclear(ValueError):
    """An error that other names of arrays, or another axis, may cure."""


class Layout(NamedTuple):
    data: str
    axis: int
    labels: str | None  # None keeps the command's own


def absent(file: ArrayFile, name: str, role: str) -> str:
    held = {key: "x".join(map(str, a.shape)) or "1" for key, a in file.listing().items() if key}
    contents = f"{listed(list(held))} (sizes {listed(list(held.values()))})" if held else "none"
    return (
        f"{file.path} has no array named {name}. It holds {contents}: "
        f"name the {role} as {file.path}:NAME"
    )


def is_vector(array: Any) -> bool:
    return math.prod(array.shape or [0]) == max(array.shape or [1]) > 0


def label_vectors(file: ArrayFile) -> dict[str, np.ndarray]:
    """The vectors that could be labels: whole numbers or strings, in classes of several."""
    found = {}
    for name, array in file.listing().items():
        if is_vector(array) and not sparse.issparse(array):
            with contextlib.suppress(ValueError, OSError):
                y = labels.cleaned(np.asarray(array).ravel(), name)
                if 2 <= len(np.unique(y)) <= len(y) / 2:
                    found[name] = y
    return found


def search(
    file: ArrayFile, name: str | None, y: np.ndarray | None, needs_labels: bool, width: int | None
) -> Layout | None:
    """The layout that fits the labels and the model's width, in the array `name` or the largest.

    Without `y`, labels are sought in the file. They show the axis even where none are needed.
    """
    named = None if name is None else file.find(name)
    matrices = file.listing() if named is None else {name or "": named}
    shapes = {
        key: array.shape
        for key, array in matrices.items()
        if array.dtype.kind in "biuf" and not is_vector(array)
    }
    counts: dict[str | None, int] = {None: len(y)} if y is not None else {}
    counts = counts or {key: len(vector) for key, vector in label_vectors(file).items()}
    unlabelled = None
    for key, shape in sorted(shapes.items(), key=lambda item: -math.prod(item[1])):
        for axis, n in enumerate(shape if len(shape) > 1 and 0 not in shape else ()):
            if width in (None, math.prod(shape) // n):
                unlabelled = unlabelled or Layout(key, axis, None)
                if fitting := [label for label, count in counts.items() if count == n]:
                    return Layout(key, axis, _nearest(key, fitting) if needs_labels else None)
    return None if needs_labels else unlabelled


def _nearest(name: str, others: list[str | None]) -> str | None:
    """The most similar name, as y_train is to X_train."""
    return max(others, key=lambda other: difflib.SequenceMatcher(a=name, b=other or "").ratio())


def command(args: argparse.Namespace, file: ArrayFile, layout: Layout) -> str:
    """The user's own command, with the layout in place of theirs."""
    axis_options = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    add_axis(axis_options)
    words = axis_options.parse_known_args(args.words)[1]
    at = words.index(args.data, 1)
    sources = [f"{file.path}:{layout.data}" if layout.data else str(file.path)]
    if layout.labels is not None:
        sources.append(f"{file.path}:{layout.labels}")
        if args.labels is not None:
            del words[words.index(args.labels, at + 1)]
    words[at : at + 1] = sources
    axis = ["--sample-axis", str(layout.axis)] if layout.axis else []
    return shlex.join(["ctrlfast", *words, *axis])
