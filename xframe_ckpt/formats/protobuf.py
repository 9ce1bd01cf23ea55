"""Just enough of the protobuf wire format to read Paddle's programs, without their schema."""

from typing import Any

_FIXED_BYTES = {1: 8, 5: 4}


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[position] & 0x7F) << shift
        position += 1
        if data[position - 1] < 0x80:
            return value, position
    raise ValueError("a number in a protobuf message has no end")


def message(data: bytes) -> dict[int, list[Any]]:
    """Each field's values by its number: integers, or bytes that may hold another message."""
    fields: dict[int, list[Any]] = {}
    position = 0
    while position < len(data):
        tag, position = _varint(data, position)
        value: Any
        if tag & 7 == 0:
            value, position = _varint(data, position)
        else:
            size, position = _varint(data, position) if tag & 7 == 2 else (_FIXED_BYTES[tag & 7], position)
            value, position = data[position : position + size], position + size
        fields.setdefault(tag >> 3, []).append(value)
    if position > len(data):
        raise EOFError
    return fields
