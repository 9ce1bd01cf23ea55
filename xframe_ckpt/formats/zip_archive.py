"""Zip archives whose members are read in place and written at planned offsets, as torch and numpy use them."""

import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import partial

from xframe_ckpt.base import SourceFile
from xframe_ckpt.base.errors import ContentsError
from xframe_ckpt.base.sink import Sink
from xframe_ckpt.base.storage import Decoded
from xframe_ckpt.formats.plan import ALIGNMENT, FilePlan
from xframe_ckpt.formats.reading import ByteRange
from xframe_ckpt.tensors import LazyTensor, threads
from xframe_ckpt.tensors.tuning import TUNING

MAGIC = b"PK\x03\x04"
MOST_INFLATION = 200  # weights deflate by about 1.1; an all-zero tensor by 1,030
FREE_INFLATION_BYTES = 1 << 30  # what any archive may inflate to, whatever the ratio

_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_LOCAL_SIZES = struct.Struct("<4s22xHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_VERSION, _UTF8_NAMES, _JANUARY_1980, _SEE_ZIP64 = 45, 0x800, 0x21, 0xFFFFFFFF


class Archive:
    """The members of a zip in `byte_range`. Use it while `parsing`."""

    def __init__(self, file: SourceFile, byte_range: ByteRange | None = None) -> None:
        self._file, self._range = file, byte_range or ByteRange.of(file)
        self._stream = self._range.open()  # buffered, so that small members' headers take no read each
        try:
            directory = zipfile.ZipFile(self._stream)
        except (zipfile.BadZipFile, OSError) as error:
            if "not a zip file" in str(error):  # the directory is at the end
                raise file.truncated() from None
            raise ValueError("its zip directory is malformed") from None
        self.members, self.comment = {info.filename: info for info in directory.infolist()}, directory.comment
        inflated = sum(info.file_size for info in self.members.values() if info.compress_type)
        if inflated > max(FREE_INFLATION_BYTES, MOST_INFLATION * self._range.size):
            raise ContentsError(f"it would inflate to {inflated:,} bytes, over {MOST_INFLATION} times its size.")
        self._opened: dict[str, ByteRange] = {}
        file.expect(self._range.start + info.header_offset for info in self.members.values())

    def open(self, name: str) -> ByteRange:
        if name not in self._opened:
            if name not in self.members:
                raise ValueError(f"it lacks the member {name!r}")
            self._opened[name] = self._locate(self.members[name])
        return self._opened[name]

    def _locate(self, info: zipfile.ZipInfo) -> ByteRange:
        if not 0 <= info.header_offset <= self._range.size - _LOCAL.size:
            raise EOFError
        self._stream.seek(info.header_offset)
        magic, name_size, extra_size = _LOCAL_SIZES.unpack(self._stream.read(_LOCAL.size))
        if magic != MAGIC:
            raise ValueError(f"its member {info.filename!r} is not where the directory says")
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ContentsError(
                "it is encrypted, or compressed by a method other than deflate. Zip it again without that."
            )
        data = self._range.part(info.header_offset + _LOCAL.size + name_size + extra_size, info.compress_size)
        if info.compress_type == zipfile.ZIP_STORED:
            return data
        return ByteRange.of(Decoded(self._file, info.file_size, partial(_inflated, self._file, data, info.file_size)))

    def checksums(self) -> tuple[Callable[[], str | None], ...]:
        """A check for each member that has a CRC: torch can write zeros in their place."""
        return tuple(partial(self._fault, name) for name in self._opened if self.members[name].CRC)

    def _fault(self, name: str) -> str | None:
        stream, crc = self.open(name).open(), 0
        while chunk := stream.read(TUNING.band_bytes):
            crc = zlib.crc32(chunk, crc)
        return None if crc == self.members[name].CRC else f"{self._file.path.name}: {name}"


def _inflated(file: SourceFile, data: ByteRange, size: int) -> bytes:
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data.open().read(data.size), size + 1)
    except zlib.error:
        raise file.damaged("a member does not inflate") from None


def plan(members: Mapping[str, list[bytes | LazyTensor]], comment: bytes = b"") -> FilePlan:
    """A zip of stored members, each the run of its pieces and aligned so that `torch.load` can map it."""
    file = FilePlan()
    placed: list[tuple[bytes, int, int, int]] = []  # name, header offset, data offset, size
    for name, pieces in members.items():
        size = sum(piece.nbytes if isinstance(piece, LazyTensor) else len(piece) for piece in pieces)
        start = file.size
        file.size += len(_local_header(name.encode(), start, size, 0))
        placed.append((name.encode(), start, file.size, size))
        for piece in pieces:
            file.add(piece)
    directory_at = file.size
    file.size += len(_directory(placed, [0] * len(placed), directory_at, comment))

    def finish(sink: Sink) -> None:
        # Blocks are written in any order, so the CRCs come from reading the members back.
        crcs = threads.results([(partial(_crc, sink, data, size), size) for _, _, data, size in placed])
        for (name, start, _, size), crc in zip(placed, crcs):
            sink.write(_local_header(name, start, size, crc), start)
        sink.write(_directory(placed, crcs, directory_at, comment), directory_at)

    file.finish = finish
    return file


def _crc(sink: Sink, offset: int, size: int) -> int:
    crc = 0
    for start in range(0, size, TUNING.band_bytes):
        crc = zlib.crc32(sink.read_back(offset + start, min(TUNING.band_bytes, size - start)), crc)
    return crc


def _zip64_field(*numbers: int) -> bytes:
    large = [number for number in numbers if number >= _SEE_ZIP64]
    return struct.pack(f"<HH{len(large)}Q", 1, 8 * len(large), *large) if large else b""


def _common_fields(crc: int, size: int) -> tuple[int, ...]:
    return _VERSION, _UTF8_NAMES, zipfile.ZIP_STORED, 0, _JANUARY_1980, crc, *[min(size, _SEE_ZIP64)] * 2


def _local_header(name: bytes, offset: int, size: int, crc: int) -> bytes:
    extra = _zip64_field(size, size)
    padding = -(offset + _LOCAL.size + len(name) + len(extra) + 4) % ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
    return _LOCAL.pack(MAGIC, *_common_fields(crc, size), len(name), len(extra)) + name + extra


def _directory(placed: list[tuple[bytes, int, int, int]], crcs: list[int], offset: int, comment: bytes) -> bytes:
    entries = []
    for (name, start, _, size), crc in zip(placed, crcs):
        extra = _zip64_field(size, size, start)
        lengths_and_attributes = (len(name), len(extra), 0, 0, 0, 0)
        fields = (_VERSION, *_common_fields(crc, size), *lengths_and_attributes, min(start, _SEE_ZIP64))
        entries.append(_CENTRAL.pack(b"PK\x01\x02", *fields) + name + extra)
    body, total = b"".join(entries), len(entries)
    end64 = struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, total, total, len(body), offset)
    locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + len(body), 1)
    counts = [min(total, 0xFFFF)] * 2
    end = struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, *counts, len(body), min(offset, _SEE_ZIP64), len(comment))
    return body + end64 + locator + end + comment
