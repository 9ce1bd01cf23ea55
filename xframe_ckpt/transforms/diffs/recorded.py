"""Our own diffs, whose record says what to do with each tensor and holds its fingerprints before and after."""

from typing import Any, NamedTuple

from xframe_ckpt.base import DiffError, Fix, count, some
from xframe_ckpt.base.errors import ContentsError, DamagedError
from xframe_ckpt.checkpoint import Checkpoint, Entry, Kind, tree
from xframe_ckpt.checkpoint.companions import QUANTIZATION, mark_quantized, quantization_settings, with_quantization
from xframe_ckpt.formats import values
from xframe_ckpt.formats.reading import parsing
from xframe_ckpt.tensors import LAZY, LazyTensor, dtypes, executor, measures
from xframe_ckpt.transforms.diffs import compact, config_changes, tied
from xframe_ckpt.transforms.diffs.fingerprints import Fingerprints

SECTION = "diff"
MODES = ("exact", "add", "compact")


class TensorChange(NamedTuple):
    operation: str  # "same", "xor", "add", "compact", "set" or "remove"
    base: str | None  # the fingerprints; None where there is no such tensor
    result: str | None
    dtype: str | None = None  # the result's


def mode_of(checkpoint: Checkpoint) -> str | None:
    section = checkpoint.sections.get(SECTION)
    return str(section.get("mode")) if isinstance(section, dict) else None


def is_inexact(diff: Checkpoint) -> bool:
    """Whether adding it leaves some values a rounding away from the tuned model's."""
    return bool(diff.sections[SECTION].get("inexact_values"))


def has_lost_record(checkpoint: Checkpoint) -> bool:
    return not mode_of(checkpoint) and any(key.endswith(("::xor", "::compact")) for key in checkpoint)


def _stored_key(key: str, operation: str, mode: str) -> str:
    """Only an additive diff has keys that another tool could add to a model's."""
    return key if mode == "add" else f"{key}::{operation}"


def _result(base: LazyTensor | None, stored: LazyTensor, change: TensorChange) -> LazyTensor:
    if base is None or change.operation == "set":
        return stored
    if change.operation == "xor":
        return LAZY.xor(base, LAZY.view(stored, base.dtype))
    if change.dtype == base.dtype:
        return LAZY.add(base, stored)
    return LAZY.cast(LAZY.add(LAZY.cast(base, dtypes.accumulator(base.dtype, stored.dtype)), stored), str(change.dtype))


def _difference(base: LazyTensor | None, tuned: LazyTensor, mode: str) -> tuple[str, LazyTensor]:
    if mode == "compact" and base is not None and compact.suits(base, tuned):
        return "compact", tuned
    if base is None or base.shape != tuned.shape:
        return "set", tuned
    if mode == "exact" and base.dtype == tuned.dtype != "complex128":
        return "xor", LAZY.view(LAZY.xor(tuned, base), dtypes.same_width_integer(tuned.dtype))
    if mode == "add" and dtypes.kind(base.dtype) == dtypes.kind(tuned.dtype) != "bool":
        return "add", LAZY.subtract(tuned, base)
    return "set", tuned


def make(base: Checkpoint, tuned: Checkpoint, mode: str) -> Checkpoint:
    for side in (base, tuned):
        side.check()
    fingerprints = Fingerprints().of
    before, after = fingerprints(base), fingerprints(tuned)
    changes, entries, sums, pairs = {}, {}, {}, {}
    for key, entry in tuned.entries.items():
        if before.get(key) == after[key]:
            changes[key] = TensorChange("same", before[key], after[key])
            continue
        operation, stored = _difference(base.get(key), entry.tensor, mode)
        changes[key] = TensorChange(operation, before.get(key), after[key], entry.tensor.dtype)
        if operation == "compact":
            pairs[key] = base[key], stored
            continue
        entries[_stored_key(key, operation, mode)] = entry.without_history().replaced(operation, stored)
        if operation == "add":
            if entry.quantized:
                raise entry.quantized.error(
                    "subtracted from", Fix("make a diff that stores the changed bits", {"mode": "exact"})
                )
            sums[key] = _result(base[key], stored, changes[key])
    changes |= {key: changes[key]._replace(result=actual) for key, actual in fingerprints(sums).items()}
    changes |= {key: TensorChange("remove", before[key], None) for key in base if key not in tuned}
    inexact = [key for key in sums if changes[key].result != after[key]]
    gaps = executor.each(measures.gap, map(sums.__getitem__, inexact), map(tuned.__getitem__, inexact))
    lost = sum(gap.values for gap in gaps)
    section: dict[str, Any] = {"mode": mode, "tensors": changes, "inexact_values": lost}
    changed = len(entries) + len(pairs)
    if mode == "compact":
        frames, section["compact"] = compact.make(pairs)
        entries |= {key: Entry(tensor) for key, tensor in frames.items()}
    if not tree.is_flat(skeleton := tree.fitted(tuned.skeleton, tuned)):
        section["structure"] = values.to_json(values.storable(skeleton, []))
    if (settings := quantization_settings(tuned)) != quantization_settings(base):
        section[QUANTIZATION] = settings
    if config := config_changes.between(base, tuned):
        section["config"] = config
    if ties := tied.between(base, tuned, with_aliases=mode == "add"):
        section["ties"] = ties
    new, removed = len(tuned.keys() - base.keys()), len(base.keys() - tuned.keys())
    notes = [f"{changed - new:,} changed, {len(tuned) - changed:,} unchanged, {new:,} new, {removed:,} removed."]
    if mode == "compact":
        size, whole = sum(entry.tensor.nbytes for entry in entries.values()), sum(t.nbytes for t in set(tuned.values()))
        notes.append(f"Not counting its header, the diff is {size / max(whole, 1):.1%} of the size of the model.")
    elif mode == "exact" and entries:
        notes.append("The compact mode restores every bit too, and is usually less than half the size.")
    if lost:
        notes.append(f"Adding this diff will not restore {count(lost, 'value')} exactly. The exact mode would.")
    label, files = f"the diff from {base.label} to {tuned.label}", (*base.files, *tuned.files)
    diff = Checkpoint(entries, {}, tuned.layout, label, files=files, sections={SECTION: section})
    return diff.noting(*notes)


def changes_of(diff: Checkpoint) -> dict[str, TensorChange]:
    with parsing(diff.label):
        if mode_of(diff) not in MODES:
            raise ContentsError(f"it is a diff of the mode {mode_of(diff)!r}. Upgrade xframe_ckpt to read it.")
        return {key: TensorChange(*fields) for key, fields in diff.sections[SECTION]["tensors"].items()}


def ties_of(diff: Checkpoint) -> dict[str, list[list[str]]]:
    with parsing(diff.label):
        ties = diff.sections[SECTION].get("ties", {}) if mode_of(diff) else {}
        return {side: [list(map(str, group)) for group in groups] for side, groups in ties.items()}


def new_aliases(diff: Checkpoint) -> dict[str, str]:
    """The keys that the diff sets only because its base left them out, each with the key that it is tied to."""
    changes, found = changes_of(diff), dict[str, str]()
    for group in ties_of(diff).get("tuned", ()):
        own = {key: changes[key] for key in group if key in changes}
        if leader := next((key for key, change in own.items() if change.operation in ("add", "same")), None):
            found |= {key: leader for key, change in own.items() if change.operation == "set" and change.base is None}
    return found


def with_tuned_config(result: Checkpoint, diff: Checkpoint) -> Checkpoint:
    with parsing(diff.label):
        changes = diff.sections[SECTION].get("config")
        return config_changes.applied(result, changes) if changes else result


def apply(base: Checkpoint, diff: Checkpoint, fingerprints: Fingerprints, rounded_by: str | None = None) -> Checkpoint:
    """Reads all of `base` once, to be sure that it is the right one. `rounded_by` is an earlier, inexact diff."""
    section, mode, changes = diff.sections[SECTION], str(mode_of(diff)), changes_of(diff)
    with parsing(diff.label):
        skeleton = values.from_json(section["structure"]) if "structure" in section else {}
    if fault := base_fault(base, diff, fingerprints, rounded_by):
        raise fault
    compacted = {key: str(change.dtype) for key, change in changes.items() if change.operation == "compact"}
    patched = compact.applied(base, diff, section.get("compact"), compacted) if mode == "compact" else {}
    entries: dict[str, Entry] = {}
    for key, change in changes.items():
        if change.operation == "same":
            entries[key] = base.entries[key]
        elif key in patched:
            entries[key] = base.entries[key].replaced("changed by a diff", patched[key], sources=())
        elif change.operation != "remove":
            stored, old = diff.entries.get(_stored_key(key, change.operation, mode)), base.entries.get(key)
            if stored is None or not _fits(change, old, stored.tensor):
                raise DamagedError(f"{diff.label} is damaged: its tensor for {key!r} is not what its metadata says.")
            tensor = _result(old.tensor if old else None, stored.tensor, change)
            says_more = stored.axes and (not (old and old.axes) or stored.known_by(Kind.GUESS))
            known = old if old and change.operation != "set" and not says_more else stored
            entries[key] = known.replaced("changed by a diff", tensor, sources=())
    if mode == "add":  # a sum may be rounded, and the tie must hold
        entries |= {key: tied.following(entries[key], entries[lead]) for key, lead in new_aliases(diff).items()}
    if mode == "compact":
        whole = fingerprints.of({key: entries[key].tensor for key in entries if changes[key].operation == "set"})
        if damaged := [key for key, found in whole.items() if found != changes[key].result]:
            raise DamagedError(f"{diff.label} is damaged: the checksum of {some(damaged, 3)} is wrong.", keys=damaged)
    for key, entry in entries.items():
        has_checked_base = base.get(key) not in fingerprints.promised
        is_certain = has_checked_base and (mode == "compact" or changes[key].operation == "same")
        (fingerprints.certain if is_certain else fingerprints.promised)[entry.tensor] = str(changes[key].result)
    others = {key: entry for key, entry in base.entries.items() if key not in changes}
    result = base.with_entries(entries | others, skeleton=skeleton)
    if isinstance(settings := section.get(QUANTIZATION), dict):
        result = with_quantization(result, settings)
    return mark_quantized(result.updated({k: e.but(quantized=None) for k, e in result.entries.items() if e.quantized}))


def _fits(change: TensorChange, old: Entry | None, stored: LazyTensor) -> bool:
    if change.operation == "set" or old is None:
        return change.operation == "set"
    is_xor = change.operation == "xor" and old.tensor.nbytes == stored.nbytes
    return old.shape == stored.shape and change.dtype in dtypes.NAMES and (is_xor or change.operation == "add")


def base_fault(
    base: Checkpoint, diff: Checkpoint, fingerprints: Fingerprints, rounded_by: str | None = None
) -> DiffError | None:
    """Why `base` is not the one that the diff was made from."""
    changes = changes_of(diff)
    # A tensor that the diff removes or replaces need not be in the base. A live model, for example, may lack it.
    present = base.only(key for key in changes if key in base)
    # And a live model has the tied keys that the diff's base, a file, left out.
    stored = {base[key] for key in present if changes[key].base}
    marks = {base.entries[key].tie for key in present if changes[key].base} - {None}
    present = base.only(
        key for key, e in present.entries.items() if changes[key].base or not (e.tensor in stored or e.tie in marks)
    )
    if not fingerprints.read:
        present.check()  # whose errors name the key
    found = fingerprints.of(present)
    needed = {
        key: change for key, change in changes.items() if key in found or change.operation not in ("set", "remove")
    }
    wrong = [key for key, change in needed.items() if found.get(key) != change.base]
    if not wrong:
        return None
    if all(found.get(key) == change.result for key, change in changes.items()):
        return DiffError(f"{diff.label} has already been applied to {base.label}: its tensors are the diff's result.")
    first, expected = wrong[0], changes[wrong[0]].base
    kinds = [str(mark).partition(":")[0] for mark in (found.get(first), expected)]
    if first not in found:
        fault = "is absent"
    else:
        fault = "has other values" if kinds[0] == kinds[1] else f"is {kinds[0]}, not {kinds[1]}"
    advice = "Give the model, and the revision of it, that the diff's author started from."
    if rounded_by:
        advice = (
            f"The cause may be {rounded_by}, which is additive and restores its model only up to rounding. For diffs "
            "that follow one another, use the compact mode."
        )
    return DiffError(
        f"{base.label} is not the base that {diff.label} was made from. "
        f"{len(wrong):,} of {count(len(needed), 'tensor')} differ ({some(wrong, 3)}); the first {fault}. {advice}"
    )
