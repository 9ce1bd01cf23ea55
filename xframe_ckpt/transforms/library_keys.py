"""A library such as transformers renames, stacks and drops keys when it loads or saves a model. These do the same."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from xframe_ckpt.base import Fix, LayoutError, about, some
from xframe_ckpt.checkpoint import KEEP, Checkpoint, Entry, Format, Kind
from xframe_ckpt.checkpoint.library import Conversion, Library
from xframe_ckpt.rules.table import Edit, Table
from xframe_ckpt.transforms.layouts.conversion import convert_layout
from xframe_ckpt.transforms.roles.inference import infer_roles
from xframe_ckpt.transforms.roles.survey import needs_axes
from xframe_ckpt.transforms.target import Target


def as_loaded(source: Checkpoint, model: Checkpoint, *, guess: bool = False) -> Checkpoint:
    """`source` with the model's own keys, where its library would give it those."""
    for prefix, library in model.libraries.items():
        if not (_under(prefix, source).keys() <= _under(prefix, model).keys()) or _is_published(source):
            source = _without_ignored(_loaded(source, model, prefix, library, guess), model, prefix, library)
    return source


def as_saved(model: Checkpoint, like: Collection[str] | None = None) -> Checkpoint:
    """A live model's tensors as its library saves them, or as a file with the keys `like` holds them."""
    entries = dict(model.entries)
    for prefix, library in model.libraries.items():
        keys = None if like is None else [key[len(prefix) :] for key in like if key.startswith(prefix)]
        saved = library.on_save(_under(prefix, model), keys)
        entries = {key: entry for key, entry in entries.items() if not key.startswith(prefix)}
        entries |= {prefix + key: entry.without_history() for key, entry in saved.items()}
    return model.with_entries(entries, libraries={})


def with_keys_like(model: Checkpoint, other: Checkpoint, keys: Collection[str]) -> Checkpoint:
    """A live model with the keys and orientations that `other` uses. `keys` are those that `other` lists."""
    if not model.libraries or other.libraries:
        return model
    stacks = _stacks_transposed_like(model, other)
    if all(key in model for key in keys) and not _is_published(other):
        return model.updated(stacks)
    saved = as_saved(model, keys)
    if sum(key in saved for key in keys) < sum(key in model for key in keys):
        return model.updated(stacks)
    return saved.updated({key: entry for key, entry in stacks.items() if saved.get(key) == model[key]})


def _stacks_transposed_like(model: Checkpoint, other: Checkpoint) -> dict[str, Entry]:
    """A library may load stacked experts in either orientation, and save only one. Square ones follow the rest."""
    # A diff's keys end in "::xor" or the like.
    theirs = {key.partition("::")[0]: tensor.shape for key, tensor in other.items() if tensor.ndim == 3}
    if other.layout not in (None, model.layout) or all(model[k].shape == theirs[k] for k in theirs if k in model):
        return {}
    stacks = {}
    for prefix, library in model.libraries.items():
        own = _under(prefix, model)
        for each in library.on_load([key for key in own if prefix + key in theirs], own):
            if each.run and each.sources == (each.key,) and own[each.key].is_linear:
                stacks[prefix + each.key] = own[each.key].transposed().without_history()
    fitting = {key: entry for key, entry in stacks.items() if entry.shape == theirs[key]}
    return fitting if len(fitting) == len(stacks) else {k: e for k, e in fitting.items() if e.shape != model[k].shape}


def comparable(a: Checkpoint, b: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """A live model and a file of it, in either order, without the differences that saving and loading make."""
    if bool(a.libraries) == bool(b.libraries):
        return a, b
    if b.libraries:
        return comparable(b, a)[::-1]
    model = with_keys_like(a, b, b)
    for prefix, library in a.libraries.items():
        b = _without_ignored(b, model, prefix, library)
    stored = {tensor for key, tensor in model.items() if key in b}
    return model.only(key for key, tensor in model.items() if key in b or tensor not in stored), b  # one of each tie


def _under(prefix: str, checkpoint: Checkpoint) -> dict[str, Entry]:
    return {key[len(prefix) :]: entry for key, entry in checkpoint.entries.items() if key.startswith(prefix)}


def _is_published(source: Checkpoint) -> bool:
    """Whether the library's own writer made it. A few of its conversions change values and no key."""
    return bool(source.config) and source.origin.format is not Format.MEMORY and not source.origin.has_record


def _loaded(source: Checkpoint, model: Checkpoint, prefix: str, library: Library, guess: bool) -> Checkpoint:
    own = _under(prefix, model)
    conversions = library.on_load(_under(prefix, source), own)
    if all(key in own for each in conversions for key in each.sources):  # a state dict, unless the library wrote it
        conversions = [each for each in conversions if each.run and _is_published(source)]
    if not conversions:
        return source
    inputs = [prefix + key for each in conversions if each.run for key in each.sources]
    table = Table(_in_library_layout(source, inputs, model, guess))

    def edit(conversion: Conversion) -> Edit:
        old = tuple(prefix + key for key in conversion.sources)
        entries = [table.entries[key] for key in old]
        with about(f"Cannot convert {some(old, 2)} of {source.label} as {library.name} does"):
            made = conversion.run(entries) if conversion.run else {conversion.key: entries[0]}
        if conversion.run:
            made = {key: _described(entry, own.get(key), library) for key, entry in made.items()}
        return Edit(old, tuple((prefix + key, entry) for key, entry in made.items()))

    table.apply(map(edit, conversions))
    return table.checkpoint()


def _described(entry: Entry, wanted: Entry | None, library: Library) -> Entry:
    """A tensor that the library converted has its model's axes, unless it already has axes of its own."""
    if entry.is_linear or wanted is None or len(entry.shape) not in (2, 3):
        return entry
    return entry.with_axes(wanted.axes or KEEP, Kind.LAYER, f"as {library.name} loads it")


def _in_library_layout(source: Checkpoint, keys: Iterable[str], model: Checkpoint, guess: bool) -> Checkpoint:
    """The library joins and cuts these tensors along the axes that its own files have."""
    matrices = [key for key in keys if needs_axes(key, source.entries[key])]
    has_roles = any(source.entries[key].known_by(Kind.USER) for key in matrices)
    if not matrices or (source.layout == model.layout and not has_roles):
        return source
    saved = as_saved(model, source)
    source = infer_roles(source, saved)
    if source.layout != model.layout and (unknown := [key for key in matrices if key not in saved]):
        raise LayoutError(
            f"{model.label} has no weights named {some(unknown, 3)}, so there is no way to tell whether they need "
            "transposing.",
            Fix("leave them out with a Drop rule", {"rules": ...}),
            keys=unknown,
        )
    converted = convert_layout(source.only(matrices), Target(model.layout, saved, is_live=True), guess=guess)
    return replace(source.updated(converted.only(matrices).entries), notes=converted.notes)


def _without_ignored(source: Checkpoint, model: Checkpoint, prefix: str, library: Library) -> Checkpoint:
    ignored = {prefix + key for key in library.ignored([k for k in _under(prefix, source) if prefix + k not in model])}
    if not ignored:
        return source
    note = f"Left out {some(sorted(ignored), 3)}, as {library.name} does."
    return source.only(key for key in source if key not in ignored).noting(note)
