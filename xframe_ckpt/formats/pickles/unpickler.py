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
_WINDOW_BYTES = 8192
_LONGEST_HEAD = 9  # an opcode and its number
_U1, _U2, _I4, _U4, _U8, _F8, _NOTHING = map(struct.Struct, ("<B", "<H", "<i", "<I", "<Q", ">d", "0s"))
_MEMOIZE, _STOP = pickle.MEMOIZE[0], pickle.STOP[0]


@dataclass(frozen=True)
class Global:
    """A class or function, by name only."""

    name: str


@dataclass(eq=False, slots=True)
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
    if type(key) is str:
        return key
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
        self.position = 0
        self._window, self._window_start = b"", 0
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def load(self) -> Any:
        stack, memo = self._stack, self._memo
        bare = {code[0]: action for code, action in self._bare_actions().items()}
        numbered = {code[0]: (n.size, n.unpack_from, action) for code, (n, action) in self._numbered_actions().items()}
        reading = {code[0]: (n.size, n.unpack_from, action) for code, (n, action) in self._reading_actions().items()}
        memo.clear()
        window, start, at, last = b"", self.position, 0, -1
        for _ in range(MOST_OPCODES):
            if at > last:  # at the pickle's end, this holds for every instruction
                start, at = start + at, 0
                window = self._move_window(start)
                last = len(window) - _LONGEST_HEAD
                if not window or len(window) <= (numbered.get(window[0]) or reading.get(window[0]) or (0,))[0]:
                    raise EOFError
            opcode = window[at]
            at += 1
            if opcode == _MEMOIZE:  # a third of all instructions, so it is tested first
                memo[len(memo)] = stack[-1]
            elif opcode in numbered:
                size, unpack, action = numbered[opcode]
                action(unpack(window, at)[0])
                at += size
            elif opcode in bare:
                bare[opcode]()
            elif opcode in reading:
                size, unpack, action = reading[opcode]
                self.position = start + at + size
                stack.append(action(unpack(window, at)[0]))
                at = self.position - start
            elif opcode == _STOP:
                self.position = start + at
                return stack.pop()
            else:
                raise ValueError(f"byte {start + at - 1:,} of its pickle is not a valid instruction")
        raise ContentsError(f"it has a pickle of over {MOST_OPCODES:,} instructions.")

    def _bare_actions(self) -> dict[bytes, Callable[[], object]]:
        """For the instructions that are one byte long."""
        stack, marked = self._stack, self._marked
        push, pop = stack.append, stack.pop
        return {
            pickle.MARK: lambda: self._marks.append(len(stack)),
            pickle.POP: pop,
            pickle.POP_MARK: marked,
            pickle.DUP: lambda: push(stack[-1]),
            pickle.NONE: partial(push, None),
            pickle.NEWTRUE: partial(push, True),
            pickle.NEWFALSE: partial(push, False),
            pickle.EMPTY_TUPLE: partial(push, ()),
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
            pickle.STACK_GLOBAL: lambda: push(_global(pop(-2), pop())),
            pickle.REDUCE: lambda: push(self._call(pop(-2), pop())),
            pickle.NEWOBJ: lambda: push(self._call(pop(-2), pop())),
            pickle.NEWOBJ_EX: lambda: push(self._call(*(pop(-3), pop(-2), pop())[:2])),
            pickle.BUILD: lambda: self._build(pop()),
            pickle.BINPERSID: lambda: push(self._persistent(pop())),
        }

    def _numbered_actions(self) -> dict[bytes, tuple[struct.Struct, Callable[[Any], object]]]:
        """For those that a number follows."""
        stack, memo, push = self._stack, self._memo, self._stack.append

        def put(index: int) -> None:
            memo[index] = stack[-1]

        return {
            pickle.PROTO: (_U1, lambda version: None),
            pickle.FRAME: (_U8, lambda size: None),
            pickle.BININT: (_I4, push),
            pickle.BININT1: (_U1, push),
            pickle.BININT2: (_U2, push),
            pickle.BINFLOAT: (_F8, push),
            pickle.BINPUT: (_U1, put),
            pickle.LONG_BINPUT: (_U4, put),
            pickle.BINGET: (_U1, lambda index: push(memo[index])),
            pickle.LONG_BINGET: (_U4, lambda index: push(memo[index])),
        }

    def _reading_actions(self) -> dict[bytes, tuple[struct.Struct, Callable[[Any], object]]]:
        """For those that read on from `position`, by lines or for a given length. Each gives a value to push."""
        return {
            pickle.INT: (_NOTHING, lambda _: _int_or_bool(self._line())),
            pickle.LONG: (_NOTHING, lambda _: int(self._line().rstrip("L"))),
            pickle.GLOBAL: (_NOTHING, lambda _: _global(self._line(), self._line())),
            pickle.LONG1: (_U1, self._integer),
            pickle.LONG4: (_U4, self._integer),
            pickle.SHORT_BINUNICODE: (_U1, self._text),
            pickle.BINUNICODE: (_U4, self._text),
            pickle.BINUNICODE8: (_U8, self._text),
            pickle.SHORT_BINSTRING: (_U1, self._python2_text),
            pickle.BINSTRING: (_U4, self._python2_text),
            pickle.SHORT_BINBYTES: (_U1, self._skip),
            pickle.BINBYTES: (_U4, self._skip),
            pickle.BINBYTES8: (_U8, self._skip),
            pickle.BYTEARRAY8: (_U8, self._skip),
        }

    def _move_window(self, start: int) -> bytes:
        self._stream.seek(start)
        self._window, self._window_start = self._stream.read(_WINDOW_BYTES), start
        return self._window

    def _line(self) -> str:
        self._stream.seek(self.position)
        line = self._stream.readline(_LONGEST_LINE)
        if not line.endswith(b"\n"):
            raise EOFError
        self.position += len(line)
        return line[:-1].decode()

    def _skip(self, size: int) -> ByteRange:
        self.position += size
        return self._range.part(self.position - size, size)

    def _take(self, size: int) -> bytes:
        at = self.position - self._window_start
        if at + size > len(self._window):
            return self._skip(size).read()
        self.position += size
        return self._window[at : at + size]

    def _integer(self, size: int) -> int:
        data = self._take(size)
        if len(data) > _LONGEST_INTEGER_BYTES:
            raise ValueError(f"it holds an integer of over {_LONGEST_INTEGER_BYTES:,} bytes")
        return int.from_bytes(data, "little", signed=True)

    def _text(self, size: int) -> str | EncodedText:
        top = self._stack[-1] if self._stack else None
        # Python has one object for each text of one character, so the pickle may use that again as plain text.
        if type(top) is Global and top.name == "_codecs.encode" and size > 2:
            return EncodedText(self._skip(size))
        return self._take(size).decode("utf-8", "surrogatepass")

    def _python2_text(self, size: int) -> str:
        return self._take(size).decode("utf-8", "surrogateescape")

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
        name = function.name if isinstance(function, (Global, Instance)) else "an unnamed class"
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


def _int_or_bool(text: str) -> int:
    """Protocol 1 has no instructions for True and False."""
    return text == "01" if text in ("00", "01") else int(text)


def _global(module: Any, name: Any) -> Global:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
        raise ValueError("its pickle names a class with something that is not a name")
    module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
    return Global(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
