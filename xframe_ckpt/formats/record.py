"""Our record: what we know of a checkpoint, as JSON, kept where stock loaders do not look."""

import json
from dataclasses import replace
from typing import Any

from xframe_ckpt.base.errors import SourceError
from xframe_ckpt.checkpoint import ROLES, Checkpoint, Entry, tree
from xframe_ckpt.checkpoint.entry import CUT_KINDS, LINEAR_ROLE, Cut
from xframe_ckpt.formats import values
from xframe_ckpt.formats.reading import whole_numbers

NAME = "xframe_ckpt"
VERSION = 1
REASON = "our record in the file"

_TEXT_FIELDS = ("role", "layer", "name", "tie")
_HOME_FIELDS: dict[str, Any] = {"role": str, "name": str, "counter": int | None, "packed": bool}


def encode(checkpoint: Checkpoint, structure: Any = None) -> str:
    """`structure` is a skeleton that the file cannot hold itself: its own, or that of all the shards."""
    record: dict[str, Any] = {"version": VERSION, "layout": checkpoint.layout, "tensors": {}}
    for key, entry in checkpoint.entries.items():
        facts = {field: getattr(entry, field) for field in (*_TEXT_FIELDS, "full_shape", "home")}
        facts["cut"] = entry.cut and {name: value for name, value in vars(entry.cut).items() if value is not None}
        if facts := {field: value for field, value in facts.items() if value}:
            record["tensors"][key] = {"shape": entry.shape, **facts}
    if checkpoint.sections:
        record["sections"] = checkpoint.sections
    if structure is not None:
        record["structure"] = values.to_json(structure)
    return json.dumps(record, separators=(",", ":"), allow_nan=False)


def applied(checkpoint: Checkpoint, text: str | bytes | None) -> Checkpoint:
    """The checkpoint with what its file's record says. Call it while `parsing`."""
    if text is None:
        return checkpoint
    record = json.loads(text)
    if record["version"] > VERSION:
        raise SourceError(f"it has a record of version {record['version']}. Upgrade xframe_ckpt to read it.")
    if "structure" in record:
        checkpoint = _structured(checkpoint, values.from_json(record["structure"]))
    checkpoint = replace(checkpoint, sections=dict(record.get("sections", {})))
    known = {key: facts for key, facts in record["tensors"].items() if key in checkpoint}
    if any(tuple(facts["shape"]) != checkpoint[key].shape for key, facts in known.items()):
        return replace(checkpoint, layout=None)  # another tool changed the tensors and copied the record
    if record["layout"] not in (None, *LINEAR_ROLE):
        raise ValueError("its record names an unknown layout")
    entries = {**checkpoint.entries, **{key: _informed(checkpoint.entries[key], known[key]) for key in known}}
    return checkpoint.with_entries(entries, layout=record["layout"])


def _structured(checkpoint: Checkpoint, skeleton: Any) -> Checkpoint:
    order = tree.slot_keys(skeleton)
    entries = {key: checkpoint.entries[key] for key in (*order, *checkpoint) if key in checkpoint}
    return checkpoint.with_entries(entries, skeleton=skeleton)


def _informed(entry: Entry, facts: dict[str, Any]) -> Entry:
    texts = {field: facts[field] for field in _TEXT_FIELDS if field in facts}
    home = {field: value for field, value in facts.get("home", {}).items() if field in _HOME_FIELDS}
    if not (
        all(isinstance(value, str) for value in texts.values())
        and all(isinstance(value, _HOME_FIELDS[field]) for field, value in home.items())
        and all(part.get("role", ROLES[0]) in ROLES for part in (texts, home))
        and abs(home.get("counter") or 0) < 1 << 63
    ):
        raise ValueError("its record is malformed")
    full_shape = whole_numbers(facts["full_shape"]) if "full_shape" in facts else None
    cut = Cut(**facts["cut"]) if "cut" in facts else None
    if cut:
        whole_numbers([number for number in (cut.axis, cut.heads, cut.kv_heads, cut.size) if number is not None])
        if cut.kind not in CUT_KINDS or (cut.axis is not None and cut.axis >= len(entry.shape)):
            raise ValueError("its record has a malformed cut")
    return replace(entry, reason=REASON if "role" in texts else "", full_shape=full_shape, home=home, cut=cut, **texts)
