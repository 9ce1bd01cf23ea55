"""How a checkpoint's architecture is cut across ranks, by our table."""

from xframe_ckpt.base import Fix, LayoutError
from xframe_ckpt.checkpoint import REPLICATED, Checkpoint, ShardSpec
from xframe_ckpt.checkpoint.entry import CUT_KINDS
from xframe_ckpt.transforms.roles import families
from xframe_ckpt.transforms.roles.families import Family
from xframe_ckpt.transforms.roles.table import UNKNOWN


class KnownCuts:
    """`is_shard` if the checkpoint is one rank's and not the whole."""

    def __init__(self, checkpoint: Checkpoint, is_shard: bool) -> None:
        self._checkpoint, self._is_shard = checkpoint, is_shard
        self._families = families.recognise(checkpoint)

    def __call__(self, key: str) -> ShardSpec | None:
        weight = self._checkpoint.get(key.removesuffix("bias") + "weight") if key.endswith(".bias") else None
        if weight is not None and weight.ndim == 1:  # a norm's
            key = key.removesuffix("bias") + "weight"
        for family in self._families:
            answers = family.answers("cuts", key)
            if set(answers) == {"query", "kv"}:  # a tower and its language model, each with its own head counts
                answers = ["kv"]
            if len(answers) > 1 or UNKNOWN in answers:
                return None
            if answers and self._can_tell(family, answers[0]):
                return self._cut(family, key, *answers[0].split())
        return None

    def _can_tell(self, family: Family, label: str) -> bool:
        """Models with the same keys may fuse in different orders, so a fused cut usually needs the config."""
        if family.is_named or not label.startswith(("qkv_", "gate_up")):
            return True
        data, checkpoint = family.architectures[0].data, self._checkpoint
        if data.get("is_for_paddle"):
            return self._families[0].is_named and (label == "gate_up" or checkpoint.converted_from != "torch")
        return bool(data.get("has_one_order")) and "model_type" not in checkpoint.config

    def _cut(self, family: Family, key: str, kind: str, axis: str | None = None) -> ShardSpec | None:
        entry = self._checkpoint.entries[key]
        if kind == "vocabulary_or_width" and len(entry.shape) == 2:
            (words, width), large = entry.shape, family.architectures[0].data["large_vocabulary"]
            by_word = width in families.widths(self._checkpoint) if self._is_shard else words >= large
            return ShardSpec("vocabulary", 0) if by_word else ShardSpec("column", 1)
        if kind == "vocabulary" and len(entry.shape) == 2 and not (entry.axes or axis):
            raise LayoutError(
                "Its shape does not show which axis is the vocabulary, and Paddle's libraries store an output head "
                'in either orientation. If it is [hidden, vocabulary], its cut is {cut = "vocabulary", dim = 1}.',
                Fix("give its cut", {"plan": ...}, "open" if self._is_shard else None),
            )
        if kind not in CUT_KINDS or (len(entry.shape) > 2 and not (axis or entry.is_linear or kind == "replicated")):
            return None
        if axis and len(entry.shape) == 3 and key.endswith(".weight") and not entry.is_linear:
            channels = entry.shape[int(axis)] / (3 if kind.startswith("qkv_") else 1)
            if (sizes := self._cut_sizes(key.rsplit(".", 2)[0] + ".")) and channels not in sizes:
                return None
        return REPLICATED if kind == "replicated" else ShardSpec(kind, None if axis is None else int(axis))

    def _cut_sizes(self, block: str) -> set[int]:
        """The sizes of the cut axes of a block's matrices. A convolution in the block must have as many channels.

        transformers saves a fused kernel as three equal parts, even if the real parts are unequal.
        """
        matrices = ((k, e) for k, e in self._checkpoint.entries.items() if k.startswith(block) and len(e.shape) == 2)
        return {
            entry.shape[entry.axes.index("in" if cut.kind == "row" else "out")]
            for key, entry in matrices
            if entry.axes and entry.is_linear and (cut := self(key)) and cut != REPLICATED
        }
