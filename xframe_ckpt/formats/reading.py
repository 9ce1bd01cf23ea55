"""What the readers share: a cursor over a file, checked tensors, JSON, and the errors for malformed input."""

import io
import json
import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

from xframe_ckpt.base import SourceError, a_type, about
from xframe_ckpt.base.errors import ContentsError, DamagedError
from xframe_ckpt.base.paths import AnyPath, open_file
from xframe_ckpt.base.storage import MOST_HEADER_BYTES, Storage
from xframe_ckpt.tensors import FileTensor, Shape, blocks, dtypes

MOST_AXES = 32

MOST_EXPANSION_BYTES = 4 << 30  # how far a broadcast tensor may outgrow the bytes behind it

_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
    zlib.error,
)


@contextmanager
def parsing(path: AnyPath | str) -> Iterator[None]:
    """Turn the errors that malformed bytes cause into a DamagedError. Wrap only parsing, or a bug looks like damage."""
    try:
        yield
    except EOFError as error:
        raise DamagedError(f"{path} is truncated. Download or copy it again.") from error
    except _MALFORMED as error:
        cause = str(error)[:200] if type(error) is ValueError else "its contents are malformed"
        raise DamagedError(f"{path} is damaged: {cause}. Download or save it again.") from error
    except ContentsError as error:
        with nullcontext() if error.where else about(f"Cannot open {path}"):
            raise


class _Cursor(io.RawIOBase):
    def __init__(self, storage: Storage, start: int, size: int) -> None:
        self._storage, self._start, self._size, self._position = storage, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        part = memoryview(buffer)[: max(0, self._size - self._position)]
        self._storage.read_into(part, self._start + self._position)
        self._position += part.nbytes
        return part.nbytes


class ByteRange:
    """A run of a storage's bytes."""

    __slots__ = ("size", "start", "storage")

    def __init__(self, storage: Storage, start: int, size: int) -> None:
        if start < 0 or size < 0 or start + size > storage.size:
            raise EOFError
        self.storage, self.start, self.size = storage, start, size

    @classmethod
    def of(cls, storage: Storage) -> "ByteRange":
        return cls(storage, 0, storage.size)

    def part(self, start: int, size: int) -> "ByteRange":
        if start < 0 or start + size > self.size:
            raise EOFError
        return ByteRange(self.storage, self.start + start, size)

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Cursor(self.storage, self.start, self.size), 2048)  # headers are short

    def read(self) -> bytes:
        if self.size > MOST_HEADER_BYTES:
            raise ContentsError(f"it has over {MOST_HEADER_BYTES >> 20} MiB in one value that is not a tensor.")
        return self.open().read(self.size)

    def tensor(self, dtype: str, shape: Any, strides: Any = None, offset: Any = 0) -> FileTensor:
        """A view of these bytes, from numbers that a file gave. Strides and offset count elements."""
        shape = whole_numbers(shape)
        strides = None if strides is None else whole_numbers(strides)
        whole_numbers((offset,))
        nbytes, reach, strides = _geometry(dtype, shape, strides)
        if 0 in shape:
            return FileTensor.dense(shape, dtype, self.storage, self.start)
        skipped = offset and offset * dtypes.itemsize(dtype)
        if skipped + reach > self.size:
            raise ValueError(f"a tensor of shape {list(shape)} reaches past its {self.size:,} bytes")
        if nbytes > self.size + MOST_EXPANSION_BYTES:
            raise ValueError(f"a tensor of shape {list(shape)} is broadcast from only {self.size:,} bytes")
        return FileTensor(shape, dtype, self.storage, self.start + skipped, strides)

    def array(self, dtype: str, shape: Any, fortran_order: bool = False) -> FileTensor:
        """These bytes, all of them, as an array."""
        shape = whole_numbers(shape)
        if math.prod(shape) * dtypes.itemsize(dtype) != self.size:
            raise ValueError(f"an array of {dtype} {list(shape)} has {self.size:,} bytes")
        if fortran_order:
            return self.tensor(dtype, shape, blocks.dense_strides(shape[::-1])[::-1])
        return FileTensor(shape, dtype, self.storage, self.start, _geometry(dtype, shape, None)[2])


@lru_cache(maxsize=1024)  # a model has few shapes, and many tensors of each
def _geometry(dtype: str, shape: Shape, strides: Shape | None) -> tuple[int, int, Shape]:
    """A view's size and span in bytes, and its strides, normalized so that tied tensors compare equal."""
    dense, itemsize = blocks.dense_strides(shape), dtypes.itemsize(dtype)
    strides = dense if strides is None else strides
    if len(strides) != len(shape) or math.prod(size or 1 for size in shape) * itemsize >= 1 << 62:
        raise ValueError(f"a tensor has the shape {list(shape)} and the strides {list(strides)}")
    last = sum((size - 1) * stride for size, stride in zip(shape, strides))
    strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides))
    return math.prod(shape) * itemsize, (last + 1) * itemsize, dense if blocks.is_dense(shape, strides) else strides


def whole_numbers(values: Any) -> Shape:
    if len(values) <= MOST_AXES:
        for value in values:  # three times as quick as `all`
            if type(value) is not int or not 0 <= value < 1 << 62:
                break
        else:
            return tuple(values)
    raise ValueError("a tensor's shape, strides or offset are negative, too large or not whole numbers")


def read_json(path: AnyPath) -> dict[str, Any]:
    with parsing(path):
        data = open_file(path).read_text_file()
        try:
            value = json.loads(data)  # from bytes, so that it finds the encoding and skips a byte-order mark
        except ValueError as error:
            raise SourceError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise SourceError(f"{path} should hold a JSON object, but holds {a_type(value)}.")
    return value
