"""What a checkpoint's shapes prove about its weights and its layout. Claims from names are checked against this."""

from collections.abc import Mapping

from xframe_ckpt.checkpoint import IN_OUT, KEEP, LINEAR_AXES, OUT_IN, Axes, Checkpoint, Entry
from xframe_ckpt.checkpoint.axes import swapped
from xframe_ckpt.checkpoint.companions import bias_key
from xframe_ckpt.checkpoint.keys import WEIGHT
from xframe_ckpt.rules.stacking import expert_axis, may_be_stack
from xframe_ckpt.tensors import Shape, dtypes
from xframe_ckpt.transforms.roles import families, names

_LAYOUT_OF_AXES = {axes: layout for layout, axes in LINEAR_AXES.items()}


def needs_axes(key: str, entry: Entry) -> bool:
    """Whether it could be a linear weight, or a stack of them, which the frameworks store differently."""
    shape = entry.tensor.shape
    if len(shape) not in (2, 3) or (entry.quantized and not entry.quantized.is_codes):
        return False
    if len(shape) == 3:
        return may_be_stack(key, entry)
    return shape != (1, 1) and (key.endswith("weight") or dtypes.kind(entry.tensor.dtype) in ("float", "complex"))


class Survey:
    def __init__(self, checkpoint: Checkpoint, target: Checkpoint | None) -> None:
        self.checkpoint = checkpoint
        self.weights = {k: e for k, e in checkpoint.entries.items() if needs_axes(k, e) and not e.transposed_by_rule}
        matrices = {key: entry for key, entry in self.weights.items() if len(entry.shape) == 2}
        stacks = {k: e for k, e in checkpoint.entries.items() if len(e.shape) == 3 and not e.transposed_by_rule}
        self.members = members = _members(checkpoint, matrices | stacks)
        self.weights |= {key: entry for key, entry in stacks.items() if key in members and not entry.quantized}
        kept = {
            key
            for key, entry in matrices.items()
            if entry.axes == KEEP or entry.layer == "embedding" or (key in members and members[key].role.form == "keep")
        }
        self.by_bias = {key: axes for key in matrices if key not in kept and (axes := _by_bias(key, checkpoint))}
        # An output head has the embedding's shape in either layout, so it says nothing about the other matrices.
        embedding_shapes = {matrices[key].shape for key in kept}
        self.proven = {
            key: axes
            for key, entry in matrices.items()
            if (axes := self.by_bias.get(key) or (members[key].measured if key in members else None))
            and (members[key].role.form != "head" if key in members else entry.shape not in embedding_shapes)
        }
        self.layout = checkpoint.layout or self._layout(target)

    def _layout(self, target: Checkpoint | None) -> str | None:
        """The layout that all the evidence points to, if there is one."""
        votes = names.layout_votes(self.checkpoint)
        for key, axes in self.proven.items():
            if key not in self.members or self.members[key].role.form == "linear":
                votes.add(_LAYOUT_OF_AXES[axes])
        if not votes and target is not None and target.layout in LINEAR_AXES:
            own = LINEAR_AXES[str(target.layout)]
            embeddings = {entry.tensor for entry in target.entries.values() if entry.axes == KEEP}
            for key, wanted in target.entries.items():
                usable = wanted.is_linear and wanted.tensor not in embeddings and not wanted.transposed_by_rule
                if usable and key in self.weights and (transpose := by_shape(self.weights[key], wanted)) is not None:
                    votes.add(_LAYOUT_OF_AXES[swapped(own) if transpose else own])
        return votes.pop() if len(votes) == 1 else None


def _members(checkpoint: Checkpoint, weights: Mapping[str, Entry]) -> dict[str, families.FamilyMember]:
    """A family knows its weights by their full keys, which `select` may have shortened to as little as "weight"."""
    found = families.members(checkpoint, weights)
    if checkpoint.selected_from:
        whole, prefix = checkpoint.selected_from
        untouched = {
            prefix + key: entry
            for key, entry in weights.items()
            if not entry.history and prefix + key in whole and whole[prefix + key] in entry.tensor.nodes()
        }
        found |= {key[len(prefix) :]: member for key, member in families.members(whole, untouched).items()}
    return found


def by_shape(entry: Entry, wanted: Entry) -> bool | None:
    """Whether to transpose. None unless exactly one orientation has the wanted shape."""
    fits = {entry.shape: False, transposed_like(entry.shape, wanted): True}
    return fits.get(wanted.shape) if len(fits) == 2 else None


def transposed_like(items: Shape, wanted: Entry) -> Shape:
    """A shape or an order of axes with each matrix transposed, for a tensor that is stacked as `wanted` is."""
    if len(items) != 3 or not (axis := expert_axis(wanted)):
        return swapped(items)
    return items[::-1] if axis == 1 else (items[1], items[0], items[2])


def _by_bias(key: str, checkpoint: Checkpoint) -> Axes | None:
    is_weight, (rows, columns) = key.endswith(".weight") or WEIGHT.search(key), checkpoint.entries[key].shape
    bias = checkpoint.entries.get(bias_key(key)) if is_weight and rows != columns else None
    by_length: dict[tuple[int, ...], Axes] = {(rows,): OUT_IN, (columns,): IN_OUT}
    return by_length.get(bias.shape) if bias else None
