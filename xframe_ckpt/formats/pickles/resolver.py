"""Gives meaning to what the inert unpickler read: containers, numpy arrays, and placeholders for the rest."""

import math
import re
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from xframe_ckpt.base import SourceFile
from xframe_ckpt.base.errors import ContentsError
from xframe_ckpt.base.storage import Decoded
from xframe_ckpt.checkpoint.entry import WithRole
from xframe_ckpt.checkpoint.tree import MOST_DEPTH, Placeholder, walk
from xframe_ckpt.formats.pickles.unpickler import EncodedText, Global, Instance, Unpickler, hashable
from xframe_ckpt.formats.reading import ByteRange, whole_numbers
from xframe_ckpt.tensors import LAZY, LazyTensor, Unreadable, dtypes
from xframe_ckpt.tensors.arithmetic import Adjusted

MOST_VALUES = 20_000_000  # with every shared reference counted each time it appears

NUMPY_CODES = {
    f"{storage_dtype.kind}{storage_dtype.itemsize}": name
    for name in dtypes.NAMES
    if (storage_dtype := dtypes.storage_dtype(name)).name == name
}


def _ordered_dict(items: Any = ()) -> Any:
    return Instance("collections.OrderedDict", (items,)) if items else OrderedDict()


def _reconstructed(cls: Any, base: Any = None, contents: Any = None) -> Instance:
    """An object in protocol 1. If its class derives from a container, `contents` is that container."""
    instance = Instance(cls.name, contents if type(contents) is tuple else ())
    if type(contents) is dict:
        instance.items = contents
    elif type(contents) is list:
        instance.elements = contents
    return instance


BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": lambda *factory: {},
    "copyreg._reconstructor": _reconstructed,
    "builtins.tuple": lambda items=(): items if type(items) is tuple else Instance("builtins.tuple", (items,)),
}


# A pickled module names its layers' classes, and holds their weights as they are live, whatever rules it has.
_ROLES = {"Linear": "linear_out_in", "Embedding": "keep"}
_TORCH_LAYER = re.compile(r"(?:__torch__\.)?torch\.nn\.modules\.[\w.]+\.(Linear|Embedding)")

_PLAIN = {type(None), str, int, float, bool, bytes}
_UNFINISHED = (Placeholder("a reference to its own container"), 0, False)


class Resolver:
    """Turns unpickled parts into plain data. What a pickle shares stays shared, and is counted each time."""

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._done: dict[int, tuple[Any, int, bool]] = {}  # by id: the value, its size, whether it has tensors
        self._alive: list[Any] = []
        self._values = self._tensors = 0

    def resolve(self, node: Any, depth: int = 0) -> Any:
        self._values += 1 + (len(node) >> 4 if type(node) is str else 0)
        if self._values > MOST_VALUES:
            raise ContentsError(f"it has a pickle that expands to over {MOST_VALUES:,} values.")
        if type(node) in _PLAIN:
            return node
        if (identity := id(node)) in self._done:
            value, size, has_tensors = self._done[identity]
            self._values += size
            self._tensors += has_tensors
            return self.resolve(None) or value  # resolving None checks the limit
        if depth > 2 * MOST_DEPTH:
            raise ContentsError(f"it is nested over {MOST_DEPTH} deep.")
        self._alive.append(node)
        self._done[identity] = _UNFINISHED
        values, tensors = self._values, self._tensors
        value = self._convert(node, depth + 1)
        self._values += len(value) >> 4 if type(value) is bytes else 0
        self._tensors += isinstance(value, LazyTensor)
        self._done[identity] = (value, self._values - values, self._tensors > tensors)
        return value

    def _convert(self, node: Any, depth: int) -> Any:
        if isinstance(node, LazyTensor):
            return node
        if isinstance(node, Instance):
            return self._instance(node, depth)
        if isinstance(node, dict):
            items = [(self._key(key, depth), self.resolve(value, depth)) for key, value in node.items()]
            if not isinstance(node, OrderedDict):
                return dict(items)
            ordered = OrderedDict(items)
            vars(ordered).update({name: self.resolve(value, depth) for name, value in vars(node).items()})
            return ordered
        if isinstance(node, (list, tuple)):
            return type(node)([self.resolve(value, depth) for value in node])
        if isinstance(node, ByteRange):
            return node.read()
        return Placeholder(node.name if isinstance(node, Global) else "raw storage")

    def _key(self, key: Any, depth: int) -> Any:
        key = self.resolve(key, depth)
        if type(key) is tuple:
            return tuple(self._key(part, depth) for part in hashable(key))
        plain = key is None or isinstance(key, (str, int, float, bytes))
        return key if plain else f"<{getattr(key, 'name', 'key')} {self._values}>"

    def _instance(self, node: Instance, depth: int) -> Any:
        name, arguments = node.name, node.arguments
        if name in ("numpy.core.multiarray._reconstruct", "numpy.core.numeric._frombuffer"):
            return self._array(node)
        if name == "numpy.core.multiarray.scalar":
            scalar = self._tensor(arguments[0], (), False, arguments[1])
            return scalar.numpy().item() if isinstance(scalar, LazyTensor) else scalar
        if name == "_codecs.encode":
            return _bytes(self._file, node)
        if name in ("builtins.bytes", "builtins.bytearray"):
            return _bytes(self._file, arguments[0]) if arguments else b""
        if name == "builtins.complex":
            return complex(*arguments)
        if name in ("builtins.set", "builtins.frozenset"):
            return {self._key(item, depth) for item in (*(arguments[0] if arguments else ()), *node.elements)}
        if name in ("builtins.tuple", "torch.Size"):
            return tuple(self.resolve(list(arguments[0]), depth))
        if name == "collections.Counter":
            return Counter(self.resolve(arguments[0], depth) if type(arguments[0]) is dict else {})
        if name == "collections.OrderedDict":  # as Python 2 wrote it
            items = OrderedDict((hashable(key), value) for key, value in arguments[0])
            vars(items).update(node.state if type(node.state) is dict and [*node.state] == ["_metadata"] else {})
            return self.resolve(items, depth)
        if name == "builtins.eval" and arguments[:1] == ("data",):  # how Paddle writes a DenseTensor
            return self.resolve(arguments[1]["data"], depth)
        return self._unknown(node, depth)

    def _unknown(self, node: Instance, depth: int) -> Any:
        """The tensors inside an object of an unknown class, or a placeholder if it has none."""
        state = node.state[0] if type(node.state) is tuple and len(node.state) == 2 else node.state
        if isinstance(state, dict) and ("_parameters" in state or node.name.startswith("__torch__.")):
            return self.resolve(self._module_weights(node, depth), depth)
        for contents in (node.items, node.elements, state, node.arguments):
            tensors = self._tensors
            value = self.resolve(contents, depth)
            if self._tensors > tensors:
                return value
        return Placeholder(node.name, self.resolve(state, depth) if type(state) is dict else {})

    def _module_weights(self, module: Any, depth: int, prefix: str = "") -> dict[str, Any]:
        """The state dict of a pickled torch module, or of a TorchScript one."""
        state = module.state if isinstance(module, Instance) else None
        if not isinstance(state, dict):
            # A class that packs its own weights, as a quantized layer does, has them somewhere in a tuple.
            packed = next((node for _, node in walk(state, most_depth=3) if isinstance(node, LazyTensor)), None)
            if packed is None or not prefix:
                return {}
            return {prefix[:-1]: Unreadable(packed.shape, "packed", f"a weight packed by {module.name[:200]}")}
        if depth > 2 * MOST_DEPTH:
            raise ContentsError(f"it is nested over {MOST_DEPTH} deep.")
        if "_parameters" in state:
            transient = self.resolve(state.get("_non_persistent_buffers_set", ()), depth)
            members = {**state["_parameters"], **state.get("_buffers", {}), **state.get("_modules", {})}
            state = {name: value for name, value in members.items() if name not in transient}
        weights = {}
        for name, value in state.items():
            key = self.resolve(prefix + name)  # counts it against the limit
            if isinstance(value, LazyTensor):
                kind = _TORCH_LAYER.fullmatch(module.name) if name == "weight" else None
                weights[key] = WithRole.of(value, _ROLES[kind[1]], kind[1]) if kind else value
            else:
                weights.update(self._module_weights(value, depth + 1, key + "."))
        return weights

    def _array(self, node: Instance) -> Any:
        if node.name.endswith("_frombuffer"):
            data, dtype, shape, order = node.arguments[:4]
            if order == "K":  # the bytes are those of a C-ordered array of this shape, which is then permuted
                tensor, axes = self._tensor(dtype, shape, False, data), whole_numbers(node.arguments[4])
                if sorted(axes) != list(range(len(shape))):
                    raise ValueError("an array's axes are malformed")
                return LAZY.permute(tensor, axes) if isinstance(tensor, LazyTensor) else tensor
            if order not in ("C", "F"):
                raise ValueError("an array is in neither C nor Fortran order")
            return self._tensor(dtype, shape, order == "F", data)
        shape, dtype, fortran_order, data = node.state[-4:]
        return self._tensor(dtype, shape, bool(fortran_order), data)

    def _tensor(self, dtype: Instance, shape: Any, fortran_order: bool, data: Any) -> Any:
        code = dtype.arguments[0]
        name = code.name.removeprefix("ml_dtypes.") if isinstance(code, Global) else NUMPY_CODES.get(hashable(code))
        if name not in dtypes.NAMES:
            return Placeholder("a numpy array of text or objects")
        if not isinstance(data, ByteRange):
            size = math.prod(whole_numbers(shape)) * dtypes.itemsize(name)
            self._check_encoded_size(data, size)
            data = ByteRange.of(Decoded(self._file, size, partial(_bytes, self._file, data, whole=True)))
        tensor = data.array(name, shape, fortran_order)
        return Adjusted(tensor.shape, name, (tensor,), "byteswap") if dtype.state[1] == ">" else tensor

    def _check_encoded_size(self, data: Any, size: int) -> None:
        text = data.arguments[0] if isinstance(data, Instance) and data.arguments else data
        encoded = text.byte_range.size if isinstance(text, EncodedText) else len(_bytes(self._file, data))
        if not size <= encoded <= 2 * size:
            raise ValueError(f"an array of {size:,} bytes has {encoded:,}")


def _bytes(file: SourceFile, node: Any, whole: bool = False) -> bytes:
    """A byte string as protocol 2 or Python 2 wrote it. Only arrays, read `whole`, may be of any size."""
    if isinstance(node, ByteRange):
        return node.read()
    if isinstance(node, str):
        return node.encode(errors="surrogateescape")
    text = node.arguments[0] if node.arguments else ""
    try:
        if isinstance(text, EncodedText):
            text = (text.byte_range.open().read(text.byte_range.size) if whole else text.byte_range.read()).decode()
        return bytes(text.encode("latin-1"))
    except UnicodeError:
        raise file.damaged("an array's bytes are garbled") from None


def unpickled(file: SourceFile) -> Any:
    """The plain data of a file that is one pickle."""
    return Resolver(file).resolve(Unpickler(ByteRange.of(file), BUILDERS).load())
