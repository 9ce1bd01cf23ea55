"""Writes pickles whose arrays are left as gaps for the executor, in the subset that `torch.load` trusts."""

import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from xframe_ckpt.checkpoint.tree import Slot


class Pickler:
    """Appends to `data`. Values are those that `values.storable` lets through; `tensor` writes a slot."""

    def __init__(self, protocol: int, tensor: Callable[["Pickler", str], None]) -> None:
        self.data = bytearray(pickle.PROTO + bytes([protocol]))
        self._tensor = tensor

    def emit(self, *parts: bytes) -> None:
        self.data += b"".join(parts)

    def name(self, module: str, name: str) -> None:
        self.emit(pickle.GLOBAL, f"{module}\n{name}\n".encode())

    def call(self, module: str, name: str, *arguments: Any) -> None:
        self.name(module, name)
        self.value(arguments)
        self.emit(pickle.REDUCE)

    def value(self, value: Any) -> None:
        if isinstance(value, Slot):
            self._tensor(self, value.key)
        elif value is None or isinstance(value, bool):
            self.emit({None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[value])
        elif isinstance(value, int | float):
            self.emit(pickle.dumps(value, 2)[2:-1])
        elif isinstance(value, str):
            encoded = value.encode(errors="surrogatepass")
            self.emit(pickle.BINUNICODE, struct.pack("<I", len(encoded)), encoded)
        elif isinstance(value, bytes):
            self.call("_codecs", "encode", value.decode("latin-1"), "latin1")
        elif isinstance(value, complex):
            self.call("builtins", "complex", value.real, value.imag)
        elif isinstance(value, set | frozenset):
            self.call("builtins", "set", list(value))
        elif isinstance(value, Counter):
            self.call("collections", "Counter", dict(value))
        elif isinstance(value, tuple):
            self._marked(value, pickle.TUPLE)
        elif isinstance(value, list):
            self.emit(pickle.EMPTY_LIST)
            self._marked(value, pickle.APPENDS)
        else:
            self._mapping(value)

    def values(self, *values: Any) -> None:
        for value in values:
            self.value(value)

    def _mapping(self, mapping: Mapping[Any, Any]) -> None:
        if isinstance(mapping, OrderedDict):
            self.call("collections", "OrderedDict")
        else:
            self.emit(pickle.EMPTY_DICT)
        self._marked([part for item in mapping.items() for part in item], pickle.SETITEMS)
        if metadata := getattr(mapping, "_metadata", None):
            self.value({"_metadata": metadata})
            self.emit(pickle.BUILD)

    def _marked(self, values: Any, opcode: bytes) -> None:
        self.emit(pickle.MARK)
        self.values(*values)
        self.emit(opcode)
