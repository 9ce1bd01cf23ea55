"""What a checkpoint's dtypes really are, and changing them."""

from dataclasses import replace

from xframe_ckpt.base import CheckpointError, Fix, LayoutError, check_choice, some
from xframe_ckpt.checkpoint import Checkpoint, Format
from xframe_ckpt.checkpoint.keys import WEIGHT
from xframe_ckpt.formats.paddle_file import with_paddle_dtypes
from xframe_ckpt.rules.single import cast_entry
from xframe_ckpt.rules.table import Table
from xframe_ckpt.tensors import dtypes
from xframe_ckpt.transforms.quantization import decoding
from xframe_ckpt.transforms.roles import families


def with_known_dtypes(checkpoint: Checkpoint, stated_layout: str | None = None) -> Checkpoint:
    """Paddle saves bfloat16 as uint16, since numpy lacks it. In files that we wrote, a uint16 really is one."""
    is_foreign = (
        checkpoint.origin.format in (Format.SAFETENSORS, Format.NPY, Format.NPZ, Format.PICKLE, Format.MEMORY)
        and not checkpoint.origin.has_record
    )
    says_bfloat16 = "bfloat16" in (checkpoint.config.get("dtype"), checkpoint.config.get("torch_dtype"))
    if (is_foreign and (checkpoint.layout == "paddle" or (says_bfloat16 and not checkpoint.layout))) or (
        stated_layout == "paddle" and not (checkpoint.origin.has_record and checkpoint.origin.format is Format.PDPARAMS)
    ):
        return with_paddle_dtypes(checkpoint)
    return checkpoint


def check_dtypes_known(checkpoint: Checkpoint) -> None:
    keys = [key for key, entry in checkpoint.entries.items() if entry.tensor.dtype == "uint16" and WEIGHT.search(key)]
    if keys and checkpoint.layout is None:
        raise LayoutError(
            f"{some(keys, 3)} of {checkpoint.label} may be bfloat16, which Paddle's tools store as uint16.",
            Fix("read them as bfloat16", {"layout": "paddle"}),
            Fix("keep them as integers", {"layout": "torch"}),
            keys=keys,
        )


def cast_floats(checkpoint: Checkpoint, dtype: object) -> Checkpoint:
    name = dtypes.spelled(dtype)
    if dtypes.kind(name) not in ("float", "other"):
        raise CheckpointError(
            f"The dtype option casts floating-point tensors, so it cannot be {name}. To cast to that, use a Cast rule."
        )
    check_choice("dtype", name, [each for each in dtypes.NAMES if dtypes.kind(each) == "float"])
    check_dtypes_known(checkpoint)
    decoding.check_all_decoded(checkpoint, f"cast to {name}")
    if checkpoint.is_decoded and dtypes.itemsize(name) == 1:
        raise CheckpointError(
            f"{checkpoint.label} is quantized, and its weights would lose their values in {name} without their "
            "scales. Choose a dtype of 16 bits or more."
        )
    checkpoint = decoding.dequantized(checkpoint) if checkpoint.is_decoded else checkpoint
    table, kept = Table(checkpoint), families.kept_in_float32(checkpoint, name)
    kept = {key for key in kept if dtypes.kind(checkpoint[key].dtype) == "float" and checkpoint[key].dtype != name}
    for key, entry in checkpoint.entries.items():
        if dtypes.kind(entry.tensor.dtype) == "float":
            table.update(key, cast_entry(entry, "float32" if key in kept else name))
    notes = (
        [
            f"Kept {some(sorted(kept), 3)} in float32, as the model's own library does. To cast them too, use a Cast "
            "rule."
        ]
        if kept
        else []
    )
    return _with_config_dtype(table.checkpoint(), name).noting(*notes)


def with_config_following(before: Checkpoint, after: Checkpoint) -> Checkpoint:
    """If rules have cast every float to one dtype, the config must say so, or its loader would cast them back."""
    old, new = ({t.dtype for t in side.values() if dtypes.kind(t.dtype) == "float"} for side in (before, after))
    if len(new) != 1 or new == old or dtypes.itemsize(name := new.pop()) == 1:
        return after
    return _with_config_dtype(after, name)


def _with_config_dtype(checkpoint: Checkpoint, name: str) -> Checkpoint:
    config = {key: name if key in ("dtype", "torch_dtype") else value for key, value in checkpoint.config.items()}
    return replace(checkpoint, config=config)
