"""An inert pickle reader. It imports nothing, calls nothing that a file names, and skips over array data.

The standard unpickler can be restricted, but it reads every array into memory and bounds nothing.
"""

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from xframe_ckpt.base.errors import ContentsError
from xframe_ckpt.formats.reading import ByteRange

MOST_OPCODES = 50_000_000
_LONGEST_LINE = 1 << 16
_LONGEST_INTEGER_BYTES = 1024
_LONGEST_KEY_TUPLE = 32
_OPERANDS = {code: struct.Struct(code) for code in ("<B", "<H", "<i", "<I", "<Q", ">d")}


@dataclass(frozen=True)
class Global:
    """A class or function, by name only."""

    name: str


@dataclass(eq=False)
class Instance:
    """All that a pickle says about an object that no builder knows."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class EncodedText:
    """Bytes that protocol 2 wrote as text, still in the file."""

    byte_range: ByteRange


def hashable(key: Any, depth: int = 0) -> Any:
    """`key`, if hashing it is sure to be quick."""
    if isinstance(key, tuple):
        if depth > 1 or len(key) > _LONGEST_KEY_TUPLE:
            raise ValueError("a dict's key is a very large tuple")
        return tuple(hashable(part, depth + 1) for part in key)
    if isinstance(key, int) and key.bit_length() > 64:
        raise ValueError("a dict's key is a very large number")
    return key.read() if isinstance(key, ByteRange) else key


class Unpickler:
    """Reads pickles one after another from `byte_range`. Byte strings come back as `ByteRange`s."""

    def __init__(
        self,
        byte_range: ByteRange,
        builders: Mapping[str, Callable[..., Any]],
        persistent: Callable[[Any], Any] = lambda key: Instance("a persistent id"),
    ) -> None:
        self._range, self._builders, self._persistent = byte_range, builders, persistent
        self._stream = byte_range.open()
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    @property
    def position(self) -> int:
        return self._stream.tell()

    def load(self) -> Any:
        read, actions = self._stream.read, self._actions()
        self._memo.clear()
        for _ in range(MOST_OPCODES):
            opcode = read(1)
            if opcode == pickle.STOP:
                return self._stack.pop()
            if not opcode:
                raise EOFError
            if opcode not in actions:
                raise ValueError(f"byte {self.position - 1:,} of its pickle is no instruction")
            actions[opcode]()
        raise ContentsError(f"it has a pickle of over {MOST_OPCODES:,} instructions.")

    def _actions(self) -> dict[bytes, Callable[[], object]]:
        stack, memo, number, line, marked = self._stack, self._memo, self._number, self._line, self._marked
        push, pop = stack.append, stack.pop
        return {
            pickle.PROTO: partial(number, "<B"),
            pickle.FRAME: partial(number, "<Q"),
            pickle.MARK: lambda: self._marks.append(len(stack)),
            pickle.POP: pop,
            pickle.POP_MARK: marked,
            pickle.DUP: lambda: push(stack[-1]),
            pickle.NONE: lambda: push(None),
            pickle.NEWTRUE: lambda: push(True),
            pickle.NEWFALSE: lambda: push(False),
            pickle.INT: lambda: push(int(line())),
            pickle.LONG: lambda: push(int(line().rstrip("L"))),
            pickle.BININT: lambda: push(number("<i")),
            pickle.BININT1: lambda: push(number("<B")),
            pickle.BININT2: lambda: push(number("<H")),
            pickle.LONG1: partial(self._integer, "<B"),
            pickle.LONG4: partial(self._integer, "<I"),
            pickle.BINFLOAT: lambda: push(number(">d")),
            pickle.SHORT_BINUNICODE: partial(self._text, "<B"),
            pickle.BINUNICODE: partial(self._text, "<I"),
            pickle.BINUNICODE8: partial(self._text, "<Q"),
            pickle.SHORT_BINSTRING: partial(self._python2_text, "<B"),
            pickle.BINSTRING: partial(self._python2_text, "<I"),
            pickle.SHORT_BINBYTES: lambda: push(self._skip("<B")),
            pickle.BINBYTES: lambda: push(self._skip("<I")),
            pickle.BINBYTES8: lambda: push(self._skip("<Q")),
            pickle.BYTEARRAY8: lambda: push(self._skip("<Q")),
            pickle.EMPTY_TUPLE: lambda: push(()),
            pickle.TUPLE: lambda: push(tuple(marked())),
            pickle.TUPLE1: lambda: push((pop(),)),
            pickle.TUPLE2: lambda: push((pop(-2), pop())),
            pickle.TUPLE3: lambda: push((pop(-3), pop(-2), pop())),
            pickle.EMPTY_LIST: lambda: push([]),
            pickle.LIST: lambda: push(marked()),
            pickle.APPEND: lambda: self._extend([pop()]),
            pickle.APPENDS: lambda: self._extend(marked()),
            pickle.EMPTY_DICT: lambda: push({}),
            pickle.SETITEM: lambda: self._update([pop(-2), pop()]),
            pickle.SETITEMS: lambda: self._update(marked()),
            pickle.EMPTY_SET: lambda: push(Instance("builtins.set")),
            pickle.ADDITEMS: lambda: self._extend(marked()),
            pickle.FROZENSET: lambda: push(Instance("builtins.set", (marked(),))),
            pickle.BINPUT: lambda: memo.__setitem__(number("<B"), stack[-1]),
            pickle.LONG_BINPUT: lambda: memo.__setitem__(number("<I"), stack[-1]),
            pickle.MEMOIZE: lambda: memo.__setitem__(len(memo), stack[-1]),
            pickle.BINGET: lambda: push(memo[number("<B")]),
            pickle.LONG_BINGET: lambda: push(memo[number("<I")]),
            pickle.GLOBAL: lambda: push(_global(line(), line())),
            pickle.STACK_GLOBAL: lambda: push(_global(pop(-2), pop())),
            pickle.REDUCE: lambda: push(self._call(pop(-2), pop())),
            pickle.NEWOBJ: lambda: push(self._call(pop(-2), pop())),
            pickle.NEWOBJ_EX: lambda: push(self._call(*(pop(-3), pop(-2), pop())[:2])),
            pickle.BUILD: lambda: self._build(pop()),
            pickle.BINPERSID: lambda: push(self._persistent(pop())),
        }

    def _take(self, size: int) -> bytes:
        data = self._stream.read(size)
        if len(data) != size:
            raise EOFError
        return data

    def _number(self, code: str) -> Any:
        operand = _OPERANDS[code]
        return operand.unpack(self._take(operand.size))[0]

    def _line(self) -> str:
        line = self._stream.readline(_LONGEST_LINE)
        if not line.endswith(b"\n"):
            raise EOFError
        return line[:-1].decode()

    def _skip(self, length_code: str) -> ByteRange:
        size = self._number(length_code)
        byte_range = self._range.part(self.position, size)
        self._stream.seek(size, 1)
        return byte_range

    def _sized(self, length_code: str) -> bytes:
        size = self._number(length_code)
        if size <= _LONGEST_LINE:
            return self._take(size)
        self._stream.seek(-_OPERANDS[length_code].size, 1)
        return self._skip(length_code).read()

    def _integer(self, length_code: str) -> None:
        data = self._sized(length_code)
        if len(data) > _LONGEST_INTEGER_BYTES:
            raise ValueError("it holds an absurdly large integer")
        self._stack.append(int.from_bytes(data, "little", signed=True))

    def _text(self, length_code: str) -> None:
        top = self._stack[-1] if self._stack else None
        if type(top) is Global and top.name == "_codecs.encode":
            self._stack.append(EncodedText(self._skip(length_code)))
        else:
            self._stack.append(self._sized(length_code).decode(errors="surrogatepass"))

    def _python2_text(self, length_code: str) -> None:
        self._stack.append(self._sized(length_code).decode(errors="surrogateescape"))

    def _marked(self) -> list[Any]:
        start = self._marks.pop()
        values = self._stack[start:]
        del self._stack[start:]
        return values

    def _extend(self, values: list[Any]) -> None:
        target = self._stack[-1]
        (target.elements if isinstance(target, Instance) else target).extend(values)

    def _update(self, flat_items: list[Any]) -> None:
        target = self._stack[-1]
        items = target.items if isinstance(target, Instance) else target
        if not isinstance(items, dict):
            raise ValueError("its pickle sets items on something that is not a dict")
        for key, value in zip(flat_items[::2], flat_items[1::2]):
            items[hashable(key)] = value

    def _call(self, function: Any, arguments: Any) -> Any:
        if type(arguments) is not tuple:
            raise ValueError("its pickle calls something without arguments")
        name = function.name if isinstance(function, Global | Instance) else "an unnamed class"
        if type(function) is Global and name in self._builders:
            if name == "torch._tensor._rebuild_from_type_v2":  # (rebuild, class, arguments, attributes)
                arguments = self._call(arguments[0], arguments[2]), arguments[3]
            return self._builders[name](*arguments)
        return Instance(name, arguments)

    def _build(self, state: Any) -> None:
        target = self._stack[-1]
        if isinstance(target, Instance):
            target.state = state
        elif isinstance(target, OrderedDict) and isinstance(state, dict) and "_metadata" in state:
            vars(target)["_metadata"] = state["_metadata"]


def _global(module: Any, name: Any) -> Global:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
        raise ValueError("its pickle names a class with something that is not a name")
    module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
    return Global(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
