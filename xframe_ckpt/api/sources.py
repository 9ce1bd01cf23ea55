"""Opening any source as a Checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.paths import mark_special, open_address
from xframe_ckpt.base import SINGLE_PROCESS, ProcessGroup, SourceError, a_type, check_choice, some
from xframe_ckpt.base.errors import DamagedError
from xframe_ckpt.base.paths import is_address
from xframe_ckpt.base.storage import files_read
from xframe_ckpt.checkpoint import Checkpoint, Format, in_memory
from xframe_ckpt.models.adapter import find_adapter
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.models.parts.kinds import StatefulPart, collect, handlers_for
from xframe_ckpt.tensors import threads
from xframe_ckpt.transforms.diffs.chain import chain, check_not_diff
from xframe_ckpt.transforms.parallel import ranks
from xframe_ckpt.transforms.parallel.plans import PlanSource, ShardingPlan
from xframe_ckpt.transforms.roles.inference import infer_roles

Source = Any  # a path, a URL, "hf://owner/name", a Checkpoint, a dict of tensors, a live model, or a chain of these


@public
def open(source: Source, *, plan: PlanSource = None, replicas: str = "error") -> Checkpoint:
    """Open a checkpoint without reading its tensors.

    The format is detected from the contents, and no framework is needed. A folder of shards or of tensor-parallel ranks
    opens as one whole model, and a training run's folder opens as its latest step.

    Args:
        source: A file, a folder, a URL, `"hf://owner/name"`, a `Checkpoint`, a dict of tensors, a model, or a list of a
            base and its diffs.
        plan: For a folder of tensor-parallel ranks, how its tensors were cut: a dict from key pattern to cut, or the
            path of a TOML file. It is needed only if the files and the architecture do not say.
        replicas: What to do if the ranks of the source hold different copies of a replicated tensor: `"error"`, take
            the `"first"`, or take their `"mean"`.

    Returns:
        A `Checkpoint`, which maps each key to a tensor that is read on demand.

    Raises:
        SourceError: The source is missing, damaged or not a checkpoint.

    Example:
        checkpoint = xc.open("examples/tiny-llama")
        print(checkpoint["lm_head.weight"].shape)  # reads no tensor
        values = checkpoint["model.norm.weight"].numpy()  # reads this one only
    """
    return open_source(source, ShardingPlan.of(plan), replicas)


def open_source(source: Source, plan: ShardingPlan = ShardingPlan(), replicas: str = "error") -> Checkpoint:  # noqa: B008
    check_choice("replicas", replicas, ranks.REPLICAS)
    if is_address(source):
        return open_address(source, plan, replicas)
    if find_adapter(source):
        return mark_special(_open_model(source))
    if isinstance(source, Checkpoint):
        files_read().update(source.files)
        return _without_earlier_keys(source)
    if isinstance(source, Mapping):
        has_parts = any(map(StatefulPart.accepts, source.values()))
        return mark_special(collect(handlers_for(source)) if has_parts else in_memory.from_mapping(source))
    if isinstance(source, list | tuple):
        return _without_earlier_keys(chain([open_source(link, plan, replicas) for link in source]))
    raise SourceError(f"A source must be a path, a URL, a dict of tensors or a model, not {a_type(source)}.")


def open_weights(source: Source, plan: ShardingPlan = ShardingPlan(), replicas: str = "error") -> Checkpoint:  # noqa: B008
    """A source that must hold a model, and not a diff."""
    return check_not_diff(open_source(source, plan, replicas))


def verified(checkpoint: Checkpoint, group: ProcessGroup = SINGLE_PROCESS) -> Checkpoint:
    """Check a training step's checksums, or this rank's share of them. Reading a zip's CRCs would slow every load."""
    checks = checkpoint.checksums if checkpoint.origin.format is Format.SAFETENSORS else ()
    size = checkpoint.nbytes // max(len(checks), 1)
    if damaged := list(filter(None, threads.results([(check, size) for check in checks[group.rank :: group.size]]))):
        raise DamagedError(f"{checkpoint.label} is damaged: the checksum of {some(damaged, 3)} is wrong.", keys=damaged)
    return checkpoint


def open_target(like: Source) -> Checkpoint | None:
    """A destination's keys, shapes and axes, and a live one's parallel layers."""
    if like is None:
        return None
    return LiveModel(like).state_dict_view if find_adapter(like) else infer_roles(open_source(like))


def _without_earlier_keys(checkpoint: Checkpoint) -> Checkpoint:
    """A job's reports and errors speak of the keys that it was given, not of those that they were once made from."""
    made = {key: replace(entry, sources=()) for key, entry in checkpoint.entries.items() if entry.sources}
    return checkpoint.updated(made) if made else checkpoint


def _open_model(model: Any) -> Checkpoint:
    checkpoint = LiveModel(model, whole=True).as_source()
    config: Any = getattr(model, "config", None)  # as transformers and PaddleNLP keep it
    return replace(checkpoint, config=config.to_dict()) if hasattr(config, "to_dict") else checkpoint
