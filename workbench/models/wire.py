"""Just enough of protobuf's wire format to step over a model's weights without reading them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

MODEL_GRAPH, GRAPH_INITIALIZER, TENSOR_RAW_DATA = 7, 5, 9  # field numbers in onnx.proto
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class Field(NamedTuple):
    """A length-delimited field: its tag is at `start`, and its content is `body` to `end`."""

    start: int
    body: int
    end: int


def find(data: Any, start: int, end: int, number: int) -> Iterator[Field]:
    """Each length-delimited field `number` of the message in data[start:end]."""
    position = start
    while position < end:
        field_start = position
        tag, position = _read_varint(data, position, end)
        kind = tag & 7
        if kind == _DELIMITED:
            length, body = _read_varint(data, position, end)
            position = body + length
        elif kind == _VARINT:
            position = _read_varint(data, position, end)[1]
        elif kind in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[kind]
        else:
            raise ValueError("it is not in protobuf's format")
        if position > end:
            raise ValueError("it ends early")
        if tag == number << 3 | _DELIMITED:
            yield Field(field_start, body, position)


def header(number: int, length: int) -> bytes:
    """What precedes `length` bytes of a length-delimited field."""
    encoded = bytearray([number << 3 | _DELIMITED])
    while length > 127:
        encoded.append(length & 127 | 128)
        length >>= 7
    encoded.append(length)
    return bytes(encoded)


def _read_varint(data: Any, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end and shift < 70:
        byte = data[position]
        position += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, position
        shift += 7
    raise ValueError("it ends early")
