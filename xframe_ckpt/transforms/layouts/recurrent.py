"""Built-in recurrent layers. Paddle keeps each tensor in a cell, and lists it again under torch's flat name.

In an LSTM with projections, Paddle's flat names are shifted onto the wrong tensors, so only the cells' keys are
trusted.
"""

import re
from dataclasses import replace

from xframe_ckpt.rules.table import Table
from xframe_ckpt.tensors.copies import require_identical
from xframe_ckpt.transforms.target import Target

_LEAVES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
_FLAT = re.compile(
    r"(?P<prefix>(.*[./])?)(?P<leaf>(weight|bias)_(ih|hh|hr))_l(?P<layer>\d{1,4})(?P<back>_reverse)?", re.S
)
_CELL = re.compile(
    r"(?P<prefix>(.*[./])?)(?P<layer>\d{1,4})\.cell(_fw|(?P<back>_bw))?\.(?P<leaf>(weight|bias)_(ih|hh|ho))", re.S
)

_Place = tuple[int, bool, int]  # the layer, whether it runs backward, and the index into _LEAVES


def _layers(table: Table, regex: re.Pattern[str]) -> dict[str, dict[_Place, str]]:
    found: dict[str, dict[_Place, str]] = {}
    for key in table.entries:
        if ("weight_" in key or "bias_" in key) and (parts := regex.fullmatch(key)):
            leaf = parts["leaf"].replace("_ho", "_hr")
            if leaf in _LEAVES:
                place = int(parts["layer"]), bool(parts["back"]), _LEAVES.index(leaf)
                found.setdefault(parts["prefix"], {})[place] = key
    return found


def _flat_key(prefix: str, place: _Place) -> str:
    layer, backward, leaf = place
    return f"{prefix}{_LEAVES[leaf]}_l{layer}{'_reverse' * backward}"


def _cell_key(prefix: str, place: _Place, bidirectional: bool) -> str:
    layer, backward, leaf = place
    cell = ("cell_bw" if backward else "cell_fw") if bidirectional else "cell"
    return f"{prefix}{layer}.{cell}.{_LEAVES[leaf].replace('_hr', '_ho')}"


def rename_recurrent(table: Table, target: Target) -> None:
    flats, cells = _layers(table, _FLAT), _layers(table, _CELL)
    for prefix, keys in cells.items():
        into_torch = target.has(prefix + "weight_ih_l0") and not any(map(target.has, keys.values()))
        if into_torch or (prefix in flats and target.wants_builtin("torch", table.source.layout)):
            _to_flat(table, prefix, keys, flats.get(prefix, {}))
    for prefix, keys in flats.items():
        bidirectional = any(backward for _, backward, _ in keys)
        into_paddle = target.has(_cell_key(prefix, (0, False, 0), bidirectional))
        if prefix not in cells and (into_paddle or target.wants_builtin("paddle", table.source.layout)):
            _to_cells(table, prefix, keys, bidirectional, with_aliases=not target.is_live)


def _to_flat(table: Table, prefix: str, cells: dict[_Place, str], aliases: dict[_Place, str]) -> None:
    slipped = bool(cells.keys() - aliases.keys())
    entries = {}
    for place, key in sorted(cells.items()):
        copies = [key] if slipped else [key, aliases[place]]
        tensor = require_identical({repr(name): table.entries[name].tensor for name in copies})
        entries[_flat_key(prefix, place)] = replace(table.entries[key], tensor=tensor, tie=None)
    table.put([*cells.values(), *aliases.values()], entries)


def _to_cells(table: Table, prefix: str, flats: dict[_Place, str], bidirectional: bool, with_aliases: bool) -> None:
    places = sorted(flats)
    entries = {_cell_key(prefix, place, bidirectional): table.entries[flats[place]] for place in places}
    names = [flats[place] for place in places if _LEAVES[place[2]] != "weight_hr"] if with_aliases else []
    table.put(flats.values(), {**dict(zip(names, entries.values())), **entries})  # shifted, like Paddle's
