"""The program of a Paddle inference export, in .json or .pdmodel: which operation uses each parameter, and how."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from xframe_ckpt.base.paths import AnyPath, is_file, open_file
from xframe_ckpt.checkpoint import IN_OUT, KEEP, OUT_IN, Axes
from xframe_ckpt.formats import protobuf
from xframe_ckpt.formats.reading import ByteRange, parsing, read_json
from xframe_ckpt.tensors import Shape

SUFFIXES = (".json", ".pdmodel")
_DENSE_TENSOR = 7
_MULTIPLICATIONS = ("matmul", "matmul_v2", "mul", "fc", "linear_v2", "fused_gemm_epilogue")
_NEVER_TRANSPOSED = ("embedding", "lookup_table", "lookup_table_v2", "combine", "rnn")  # `combine` feeds an RNN
_TRANSPOSING = ("transpose_y", "transpose_Y", "trans_y", "transpose_weight")
_RESHAPES = ("reshape", "reshape2", "unsqueeze", "unsqueeze2", "squeeze", "squeeze2", "cast", "assign")
# By the name of the operation's input. Any other parameter is a weight.
_PARAMETER_NAMES = {"Bias": "bias", "Mean": "_mean", "Variance": "_variance"}
# A .json program has only the inputs' positions.
_INPUT_NAMES = {
    **dict.fromkeys(("batch_norm", "sync_batch_norm"), ("X", "Mean", "Variance", "Scale", "Bias")),
    **dict.fromkeys(("layer_norm", "group_norm", "instance_norm"), ("X", "Scale", "Bias")),
    **dict.fromkeys((*_MULTIPLICATIONS, "embedding"), ("X", "Y", "Bias")),
}


class Operation(NamedTuple):
    kind: str
    inputs: list[tuple[str, str]]  # each input's name, and the variable that it reads
    outputs: list[str]
    transposes: bool  # whether it transposes its weight


class Program(NamedTuple):
    shapes: dict[str, Shape | None]  # of its parameters, by name
    operations: list[Operation]

    def roles(self) -> dict[str, Axes]:
        found: dict[str, Axes] = {}
        for kind, inputs, _, transposes in self.operations:
            for slot, name in inputs:
                if kind in _NEVER_TRANSPOSED or (kind in _MULTIPLICATIONS and slot in ("Y", "W")):
                    role = KEEP if kind in _NEVER_TRANSPOSED else OUT_IN if transposes else IN_OUT
                    found[name] = role if found.get(name, role) == role else KEEP  # an embedding that is the head too
        return found

    def layers(self) -> list[dict[str, str]]:
        """Group the parameters into layers, in order of first use. Each maps "weight", "bias"... to a name."""
        layers: list[dict[str, str]] = []
        unused, parameter_of = dict(self.shapes), {name: name for name in self.shapes}
        made_by: dict[str, dict[str, str]] = {}
        for kind, inputs, outputs, _ in self.operations:
            if kind in _RESHAPES:
                for _, name in inputs:
                    parameter_of |= dict.fromkeys(outputs if name in parameter_of else (), parameter_of.get(name, ""))
                    made_by |= dict.fromkeys(outputs if name in made_by else (), made_by.get(name, {}))
                continue
            own = [
                (_PARAMETER_NAMES.get(slot, "weight"), parameter_of[name])
                for slot, name in inputs
                if parameter_of.get(name) in unused
            ]
            before = next((made_by[name] for _, name in inputs if name in made_by), {"bias": ""})
            is_bias = kind in ("add", "elementwise_add") and len(own) == 1 and len(unused[own[0][1]] or ()) == 1
            if is_bias and "bias" not in before:
                before["bias"] = own[0][1]
            elif len(dict(own)) < len(own):
                layers += [{"weight": name} for _, name in dict.fromkeys(own)]
            elif own:
                layers.append(dict(own))
                made_by |= dict.fromkeys(outputs, layers[-1])
            for _, name in own:
                unused.pop(name, None)
        return [*layers, *({"weight": name} for name in unused)]


def path_beside(weights: AnyPath) -> AnyPath | None:
    return next((path for suffix in SUFFIXES if is_file(path := weights.with_suffix(suffix))), None)


def read(path: AnyPath) -> Program:
    with parsing(path):
        return _from_json(path) if path.suffix == ".json" else _from_protobuf(path)


def _json_operations(regions: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for operation in (each for region in regions for block in region["blocks"] for each in block["ops"]):
        yield operation
        yield from _json_operations(operation.get("regions", ()))


def _from_json(path: AnyPath) -> Program:
    program, names = Program({}, []), dict[int, str]()
    for operation in _json_operations(read_json(path)["program"]["regions"]):
        if operation["#"] != "p":
            kind = operation["#"].partition(".")[2].removesuffix("_")
            slots = [*_INPUT_NAMES.get(kind, ()), *[""] * len(operation.get("I", ()))]
            inputs = [
                (slot, names.get(each["%"], f"%{each['%']}")) for slot, each in zip(slots, operation.get("I", ()))
            ]
            transposes = any(each["N"] in _TRANSPOSING and each["AT"]["D"] for each in operation.get("A", ()))
            outputs = [f"%{each['%']}" for each in operation.get("O", ())]
            program.operations.append(Operation(kind, inputs, outputs, transposes))
        elif operation["OA"][0]:  # a parameter, and persistable: an RNN has one that is not
            name = names[operation["O"]["%"]] = str(operation["A"][3])
            program.shapes[name] = tuple(operation["O"]["TT"]["D"][1])
    return program


def _from_protobuf(path: AnyPath) -> Program:
    """The field numbers are those of Paddle's framework.proto."""
    program, parse = Program({}, []), protobuf.message

    def variables(slots: Iterable[bytes]) -> list[tuple[str, str]]:
        return [(slot[1][0].decode(), name.decode()) for slot in map(parse, slots) for name in slot.get(2, ())]

    for block in map(parse, parse(ByteRange.of(open_file(path)).read())[1]):
        for variable in map(parse, block.get(3, ())):
            kind = parse(variable[2][0])
            if variable.get(3, [0])[0] and kind[1][0] == _DENSE_TENSOR:
                program.shapes[variable[1][0].decode()] = tuple(parse(parse(kind[3][0])[1][0]).get(2, ()))
        for operation in map(parse, block.get(4, ())):
            flags = [each[1][0].decode() for each in map(parse, operation.get(4, ())) if each.get(10) == [1]]
            inputs, outputs = variables(operation.get(1, ())), [name for _, name in variables(operation.get(2, ()))]
            transposes = any(flag in _TRANSPOSING for flag in flags)
            program.operations.append(Operation(operation[3][0].decode(), inputs, outputs, transposes))
    return program
