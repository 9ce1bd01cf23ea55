"""A checksum for each tensor of a safetensors file, and one for its header, in the file's own metadata.

Each is the first 64 bits of XXH3-128, in hex, and they are joined into one string. The tensors that are not empty
come first, in the order of their bytes. The header's comes last, and is computed with zeros in place of that string.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import xxhash

from xframe_ckpt.base import SourceFile
from xframe_ckpt.tensors import FileTensor, LazyTensor, executor, measures

NAME = "xframe_checksums"
_DIGITS = 16


def blank(tensors: int) -> str:
    return "0" * _DIGITS * (tensors + 1)


def _of_header(header: bytes, text: str) -> str:
    return xxhash.xxh3_128_hexdigest(header.replace(text.encode(), b"0" * len(text)))[:_DIGITS]


def _of_tensor(tensor: LazyTensor) -> str:
    return measures.fingerprint(tensor)[:_DIGITS]


def of_ranges(file: SourceFile, ranges: Sequence[tuple[int, int]]) -> list[str]:
    return executor.each(_of_tensor, (FileTensor.dense((size,), "uint8", file, start) for start, size in ranges))


def filled_in(header: bytes, checksums: Sequence[str]) -> bytes:
    """The header with the tensors' checksums, and its own, in place of the zeros."""
    empty, start = blank(len(checksums)), f'"{NAME}":"'
    return header.replace(
        f"{start}{empty}".encode(), "".join([start, *checksums, _of_header(header, empty)]).encode(), 1
    )


def checks(header: bytes, text: str, tensors: Mapping[str, LazyTensor]) -> tuple[Callable[[], str | None], ...]:
    """Each gives the name of what is damaged, or None."""

    def check(key: str, tensor: LazyTensor, wanted: str) -> str | None:
        return None if _of_tensor(tensor) == wanted else key

    listed = [text[at : at + _DIGITS] for at in range(0, len(text), _DIGITS)]
    not_empty = [(key, tensor) for key, tensor in tensors.items() if tensor.nbytes]
    if len(listed) != len(not_empty) + 1 or _of_header(header, text) != listed[-1]:
        return (lambda: "the header",)
    return tuple(partial(check, *pair, wanted) for pair, wanted in zip(not_empty, listed))
