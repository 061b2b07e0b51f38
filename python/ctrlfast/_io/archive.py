"""Trees of arrays in one versioned file, written atomically and read without pickle.

The file is an uncompressed ZIP archive: `header.json`, and one `.npy` member per array. A tree is
made of arrays, CSR matrices, numbers, strings, None, random generators, and lists, tuples and dicts
of these. In the header, whatever JSON lacks is an object with one key, which names its type.
"""

import contextlib
import json
import math
import os
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from ctrlfast._arrays import on_device, to_host
from ctrlfast._util.atomic import FilePath, atomic_write
from ctrlfast._version import __version__

FORMAT = "ctrlfast"
# Version 2 added sparse matrices, pipelines, and the classifiers' state. Version 3 added image
# shapes, and more state to the validation sample, the classifiers and the clusterings.
VERSION = 3
HEADER = "header.json"

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def write_tree(path: FilePath, tree: Any, *, kind: str) -> None:
    """Write `tree`. `kind` says what it is, such as "model", and `read_tree` insists on it."""
    arrays: list[np.ndarray] = []
    header = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": __version__,
        "kind": kind,
        "content": _encode(tree, arrays, kind),
    }
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo has a fixed date, so equal trees give equal files.
        archive.writestr(zipfile.ZipInfo(HEADER), json.dumps(header, allow_nan=False))
        for number, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_tree(path: FilePath, *, kind: str) -> Any:
    """Read a tree of the given kind, with its arrays on the host."""
    with open(path, "rb") as file:
        foreign = ValueError(f"{path} is not a ctrlfast {kind} file")
        if file.read(2) != b"PK":
            raise foreign
        with _damage_reported(path):
            archive = zipfile.ZipFile(file)
            header = json.loads(archive.read(HEADER)) if HEADER in archive.namelist() else None
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise foreign
        if header.get("version") not in range(1, VERSION + 1):
            raise ValueError(
                f"{path} has file format {header.get('version')}, written by ctrlfast "
                f"{header.get('written_by')}, and this release reads up to {VERSION}: "
                "upgrade ctrlfast"
            )
        if header.get("kind") != kind:
            raise ValueError(f"{path} holds a {header.get('kind')}, not a {kind}")
        with _damage_reported(path):
            # NumPy sizes an array from its header, so check the sums before believing one.
            if (broken := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"bad checksum in {broken}")
            return _decode(header["content"], archive)


@contextlib.contextmanager
def _damage_reported(path: FilePath) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # zipfile alone has six ways to report a flipped bit
        raise ValueError(
            f"{path} is damaged or incomplete ({error}): copy it or save it again"
        ) from error


def _encode(value: Any, arrays: list[np.ndarray], where: str) -> Any:
    def each(items: Any) -> list[Any]:
        return [_encode(item, arrays, where) for item in items]

    if on_device(value):
        value = to_host(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OT":
        return {"objects": [list(value.shape), each(value.flat)]}
    if isinstance(value, np.ndarray | np.generic):
        arrays.append(np.asarray(value))
        return {"array" if isinstance(value, np.ndarray) else "scalar": f"{len(arrays) - 1}.npy"}
    if isinstance(value, sparse.csr_array | sparse.csr_matrix):
        parts = [value.data, value.indices, value.indptr, value.shape]
        return {type(value).__name__: each(parts)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple):
        return {"tuple": each(value)}
    if isinstance(value, dict):
        entries = [_encode(item, arrays, f"{where}/{key}") for key, item in value.items()]
        return {"dict": list(zip(each(value), entries, strict=True))}
    if isinstance(value, np.random.RandomState):
        return {"random_state": _encode(value.get_state(legacy=False), arrays, where)}
    if isinstance(value, np.random.Generator):
        return {"generator": _encode(value.bit_generator.state, arrays, where)}
    raise TypeError(
        f"cannot save the {type(value).__name__} in {where}: "
        "a file holds only arrays, numbers, strings, and lists or dicts of these"
    )


def _decode(node: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(node, list):
        return [_decode(item, archive) for item in node]
    if not isinstance(node, dict):
        return node
    [(tag, body)] = node.items()
    body = _decode(body, archive)
    match tag:
        case "array" | "scalar":
            with archive.open(body) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
            return array if tag == "array" else array[()]
        case "objects":
            shape, items = body
            return np.fromiter(items, object, len(items)).reshape(shape)
        case "csr_array" | "csr_matrix":
            matrix = getattr(sparse, tag)(tuple(body[:3]), shape=body[3])
            matrix.check_format()  # SciPy's kernels believe the indices
            return matrix
        case "float":
            return float(body)
        case "tuple":
            return tuple(body)
        case "dict":
            return dict(body)
        case "random_state" | "generator" if body["bit_generator"] in _BIT_GENERATORS:
            bits = getattr(np.random, body["bit_generator"])()
            if tag == "generator":
                bits.state = body
                return np.random.Generator(bits)
            generator = np.random.RandomState(bits)
            generator.set_state(body)
            return generator
    raise ValueError(f"unknown entry {tag!r}")
