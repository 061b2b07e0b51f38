"""The IDX format, in which MNIST is published."""

import gzip
import math
import os
import struct
import zlib
from pathlib import Path

import numpy as np

_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: str | os.PathLike[str]) -> np.ndarray:
    """The array in an IDX file, which is gzipped if its name ends in `.gz`."""
    path = Path(path)
    data = path.read_bytes()
    try:
        if path.suffix == ".gz":
            data = gzip.decompress(data)
        zeros, code, rank = struct.unpack_from(">HBB", data)
        if zeros != 0 or code not in _DTYPES:
            raise ValueError(f"{path} is not an IDX file: it starts with {data[:4]!r}")
        shape = struct.unpack_from(f">{rank}I", data, 4)
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error) as error:
        raise ValueError(f"{path} is not a readable IDX file: {error}") from error

    dtype, start = np.dtype(_DTYPES[code]), 4 + 4 * rank
    expected = math.prod(shape) * dtype.itemsize
    if len(data) - start != expected:
        raise ValueError(
            f"{path} is damaged: shape {shape} needs {expected} bytes of data, "
            f"and it holds {len(data) - start}"
        )
    return np.frombuffer(data, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))
