"""The record, which users know as the xframe metadata: JSON that is kept where the frameworks' loaders do not look."""

import json
from dataclasses import replace
from operator import attrgetter
from typing import Any

from xframe_ckpt.base.errors import ContentsError
from xframe_ckpt.checkpoint import (
    KEEP,
    LINEAR_AXES,
    Axes,
    Checkpoint,
    Entry,
    Evidence,
    Kind,
    RoundTrip,
    ShardSpec,
    tree,
)
from xframe_ckpt.checkpoint.axes import ROLES
from xframe_ckpt.checkpoint.entry import CUT_KINDS
from xframe_ckpt.formats import values
from xframe_ckpt.formats.reading import whole_numbers

NAME = "xframe_ckpt"
VERSION = 2  # version 1 has a `role` for `axes`, and no `evidence`

_TEXT_FIELDS = ("layer", "name", "tie")
_PLAIN_FIELDS = ("axes", *_TEXT_FIELDS, "full_shape")
_saved_fields = attrgetter("tensor.shape", *_PLAIN_FIELDS, "evidence", "round_trip", "cut")
_json = json.JSONEncoder(separators=(",", ":")).encode  # allows NaN, which a section copied from a config may hold


def encode(checkpoint: Checkpoint, structure: Any = None) -> str:
    """`structure` is a skeleton that the file cannot hold itself: its own, or that of all the shards."""
    tensors, texts = [], dict[object, str]()  # most entries have the same facts as many others
    for key, entry in checkpoint.entries.items():
        if (text := texts.get(saved := _saved_fields(entry))) is None:
            text = texts[saved] = _json({"shape": entry.shape, **facts}) if (facts := _facts(entry)) else ""
        if text:
            tensors.append(f"{_json(key)}:{text}")
    record = f'"version":{VERSION},"layout":{_json(checkpoint.layout)},"tensors":{{{",".join(tensors)}}}'
    if checkpoint.sections:
        record += f',"sections":{_json(checkpoint.sections)}'
    if structure is not None:
        record += f',"structure":{_json(values.to_json(structure))}'
    return f"{{{record}}}"


def _facts(entry: Entry) -> dict[str, Any]:
    facts = {field: getattr(entry, field) for field in _PLAIN_FIELDS}
    if entry.evidence and (evidence := entry.evidence.once_saved()).kind is not Kind.RECORD:
        facts["evidence"] = evidence.kind.name.lower(), evidence.detail
    facts["home"] = _without_defaults(entry.round_trip, RoundTrip())
    facts["cut"] = entry.cut and _without_defaults(entry.cut, ShardSpec(""))
    return {field: value for field, value in facts.items() if value}


def _without_defaults(value: object, default: object) -> dict[str, Any]:
    return {name: own for name, own in vars(value).items() if own != getattr(default, name)}


def apply(checkpoint: Checkpoint, text: str | bytes | None) -> Checkpoint:
    """The checkpoint with what its file's record says. Call it while `parsing`."""
    if text is None:
        return checkpoint
    record = json.loads(text)
    if record["version"] > VERSION:
        raise ContentsError(f"its xframe metadata has version {record['version']}. Upgrade xframe_ckpt to read it.")
    if "structure" in record:
        skeleton = values.from_json(record["structure"])
        order = (key for key in (*tree.slot_keys(skeleton), *checkpoint) if key in checkpoint)
        checkpoint = replace(checkpoint.only(order), skeleton=skeleton)
    checkpoint = replace(checkpoint, sections=dict(record.get("sections", {})))
    known = {key: facts for key, facts in record["tensors"].items() if key in checkpoint}
    if any(tuple(facts["shape"]) != checkpoint[key].shape for key, facts in known.items()):
        return replace(checkpoint, layout=None)  # another tool changed the tensors and copied the record
    if record["layout"] not in (None, *LINEAR_AXES):
        raise ValueError("its xframe metadata names an unknown layout")
    entries = {key: _with_facts(checkpoint.entries[key], facts) for key, facts in known.items()}
    return checkpoint.updated(entries, layout=record["layout"], origin=replace(checkpoint.origin, has_record=True))


def _axes(facts: dict[str, Any]) -> Axes | None:
    axes = ROLES[facts["role"]] if "role" in facts else tuple(facts.get("axes", ())) or None
    if axes not in (None, KEEP) and sorted(axes or ()) not in (["in", "out"], ["expert", "in", "out"]):
        raise ValueError("its xframe metadata has malformed axes")
    return axes


def _with_facts(entry: Entry, facts: dict[str, Any]) -> Entry:
    texts = {field: facts[field] for field in _TEXT_FIELDS if field in facts}
    axes, home = _axes(facts), facts.get("home", {})  # "home" is the stored name of `round_trip`
    round_trip = RoundTrip(_axes(home), home.get("name"), home.get("counter", 0), bool(home.get("packed")))
    kind, detail = facts.get("evidence", ("record", ""))
    evidence = Evidence(Kind[kind.upper()], detail).once_saved() if axes or "evidence" in facts else None
    cut = ShardSpec(**facts["cut"]) if "cut" in facts else None
    if not (
        all(isinstance(value, str) for value in (*texts.values(), detail, round_trip.name or ""))
        and isinstance(round_trip.counter, int | None)
        and abs(round_trip.counter or 0) < 1 << 63
        and all(len(each or ()) < 3 or len(entry.shape) == 3 for each in (axes, round_trip.axes))
    ):
        raise ValueError("its xframe metadata is malformed")
    if cut:
        whole_numbers([number for number in (cut.axis, cut.heads, cut.kv_heads, cut.size) if number is not None])
        has_axis = cut.axis is None or cut.axis < len(entry.shape)
        if not (cut.kind in CUT_KINDS and has_axis and isinstance(cut.is_whole, bool)):
            raise ValueError("its xframe metadata has a malformed cut")
    full_shape = whole_numbers(facts["full_shape"]) if "full_shape" in facts else None
    return entry.but(axes=axes, evidence=evidence, full_shape=full_shape, round_trip=round_trip, cut=cut, **texts)
