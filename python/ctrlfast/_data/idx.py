"""The IDX format, in which MNIST is published."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np

_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: Path) -> np.ndarray:
    """The array in an IDX file, which is gzipped if its name ends in `.gz`."""
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if path.suffix == ".gz" else data
        zeros, code, rank = struct.unpack_from(">HBB", data)
        if zeros != 0 or code not in _DTYPES:
            raise ValueError(f"it starts with {data[:4]!r}")
        shape = struct.unpack_from(f">{rank}I", data, 4)
        values = np.frombuffer(data, _DTYPES[code], offset=4 + 4 * rank).reshape(shape)
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not an IDX file: {error}") from error
    return values.astype(values.dtype.newbyteorder("="))
