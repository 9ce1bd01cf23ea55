"""Making, applying and loading diffs, and averaging checkpoints."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.convert import convert
from xframe_ckpt.api.destination import Destination, PathLike
from xframe_ckpt.api.diff_loading import plan_addition, plan_for_sharded_model
from xframe_ckpt.api.load import load, run_load
from xframe_ckpt.api.processes import process_group_for
from xframe_ckpt.api.sources import Source, open_source, open_weights, verified
from xframe_ckpt.api.write_report import WriteReport
from xframe_ckpt.base import DiffError, check_choice
from xframe_ckpt.base.collector import collector_paused
from xframe_ckpt.checkpoint import Checkpoint, unwrapped
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.models.result import LoadResult
from xframe_ckpt.tensors.gathered import Gatherer
from xframe_ckpt.transforms.diffs import averaging, chain, lora, recorded, renamed, tied
from xframe_ckpt.transforms.library_keys import comparable
from xframe_ckpt.transforms.pipeline import Options


@public
def make_diff(base: Source, tuned: Source, *, mode: str = "exact") -> Checkpoint:
    """Compute the diff that turns a base model into a tuned one.

    Unchanged tensors are left out. The diff records a fingerprint of each tensor, so applying it to another base, or
    twice, is an error.

    Args:
        base: A file, a folder, a URL, `"hf://owner/name"`, a `Checkpoint`, a dict of tensors, a model, or a list of a
            base and its diffs.
        tuned: The changed model. It may be in another format or framework than `base`.
        mode: `"compact"` restores every bit, from a file that is usually under half the model's size. It is compressed
            during this call, into a temporary file. `"exact"` restores every bit too, but is as large as the changed
            tensors. `"add"` stores `tuned - base`, which can be scaled and which other tools can read, but which may
            lose the last bit of some values.

    Returns:
        A `Checkpoint`, to write with `xc.save` or to pass to `xc.apply_diff`. A compact or exact diff can be saved only
        as safetensors. An exact or additive diff reads a live model when it is saved, so save it before training on.

    Raises:
        DiffError: The two sources have no key in common.

    Example:
        >>> import numpy as np, xframe_ckpt as xc
        >>> base, tuned = {"bias": np.array([1.0, 2.0])}, {"bias": np.array([1.0, 2.5])}
        >>> diff = xc.make_diff(base, tuned, mode="compact")
        >>> xc.apply_diff(base, diff)["bias"].numpy()
        array([1. , 2.5])
    """
    check_choice("mode", mode, recorded.MODES)
    before, after = comparable(open_weights(base), open_weights(tuned))
    if {*map(unwrapped, before)}.isdisjoint(map(unwrapped, after)):  # one may be a whole training checkpoint
        before = chain.model_part(before)
        after = chain.part_like(after, before)
    if mode != "exact":  # which restores the keys too
        after = renamed.with_keys_of(after, before)
    after = replace(after, layout=chain.layout_of(after, before))
    before = chain.aligned(before, after)
    if mode == "add":
        after = chain.oriented_like(after, before)
    if mode == "compact":  # or it would hold a tied head whole
        aliases = tied.left_out(before, after).items()
        before = tied.completed(before, {"base": [pair for pair in aliases if after[pair[0]] == after.get(pair[1])]})
    if not any(key in before for key in after):
        raise DiffError(f"{before.label} and {after.label} have no key in common, so one is not the other's base.")
    return recorded.make(before, after, mode)


@public
def apply_diff(
    base: Source, *diffs: Source, scale: float | Sequence[float] = 1.0, grow: bool = False, untie: bool = False
) -> Checkpoint:
    """Apply diffs or LoRA adapters to a base model, in order.

    The base is not changed. To change a live model in place, use `xc.load_diff_checkpoint`. Additive diffs are summed
    in at least float32, and rounded once.

    Args:
        base: A file, a folder, a URL, `"hf://owner/name"`, a `Checkpoint`, a dict of tensors, a model, or a list of a
            base and its diffs.
        *diffs: Each is a diff from `xc.make_diff` or a LoRA adapter's folder. Any other source is taken for an additive
            diff: its tensors are added to the base's, and those that the base lacks are set. A tied head that the
            base's file leaves out changes with its embedding.
        scale: A factor for additive diffs and adapters: one number for all, or a list with one for each diff. Compact
            and exact diffs cannot be scaled.
        grow: If True, extend a base tensor with zeros where an additive diff is longer, as it is after tokens were
            added.
        untie: If True, an adapter may change one of two tied tensors, such as the embedding and the output head. The
            result then holds both.

    Returns:
        A `Checkpoint` whose tensors are computed when they are read. Pass it to `xc.save`, `xc.convert` or `xc.load`.
        After a diff from the other framework, its tensors are in that diff's layout. `xc.save` writes them in the
        base's again, unless only the diff's framework reads the format.

    Raises:
        DiffError: A diff was made from another base, has been applied already, or does not fit.

    Example:
        >>> import numpy as np, xframe_ckpt as xc
        >>> xc.apply_diff({"bias": np.array([1.0])}, {"bias": np.array([4.0])}, scale=0.5)["bias"].numpy()
        array([3.])
    """
    scales = _numbers("scale", [scale] * len(diffs) if isinstance(scale, Real) else scale, len(diffs), "diff")
    with collector_paused():
        links = [open_source(link) for link in (base, *diffs)]
        return chain.chain(links, all_diffs=True, scales=scales, grow=grow, untie=untie)


@public
def average(sources: Sequence[Source], *, weights: Sequence[float] | None = None) -> Checkpoint:
    """Average several checkpoints of one model.

    The sources may differ in format, framework and dtype. Of a training checkpoint, only the model is taken. Floats are
    summed in at least float32, and rounded once. BatchNorm's statistics are averaged too.

    Args:
        sources: A list of sources.
        weights: One number for each source. They are divided by their sum. By default all count equally.

    Returns:
        A `Checkpoint` whose tensors are computed when they are read. It has the first source's keys, dtypes, layout,
        config and integer tensors.

    Raises:
        MismatchError: The sources have different keys or shapes.
        DiffError: `weights` does not have a number for each source, or adds up to zero.

    Example:
        >>> import numpy as np, xframe_ckpt as xc
        >>> xc.average([{"bias": np.array([1.0])}, {"bias": np.array([5.0])}], weights=[3, 1])["bias"].numpy()
        array([2.])
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise DiffError("Give the checkpoints to average as a list.")
    weights = _numbers("weights", [1] * len(sources) if weights is None else weights, len(sources), "source")
    exponent = math.frexp(max(map(abs, weights)))[1]
    weights = [math.ldexp(weight, 1 - exponent) for weight in weights]  # exact, and keeps them in float32's range
    if abs(sum(weights)) <= 1e-9 * max(map(abs, weights)):
        raise DiffError("The weights add up to zero, so they have no mean.")
    return averaging.average([verified(open_weights(source)) for source in sources], weights)


def _numbers(name: str, given: Any, wanted: int, each: str) -> list[float]:
    numbers = list(given) if isinstance(given, Iterable) else []
    if len(numbers) != wanted or not all(isinstance(number, Real) and math.isfinite(number) for number in numbers):
        raise DiffError(f"{name} needs a finite number for each {each}, so {wanted} in all, but got {given!r:.80}.")
    return list(map(float, numbers))


def write_applied(result: Checkpoint, path: PathLike, **options: Any) -> WriteReport:
    """Write all that `apply_diff` or `average` gave, in the base's layout unless options or path ask for another."""
    out = Destination.of(path, overwrite=False, format=options["format"])
    crosses = out.only_reader == "paddle" or (out.only_reader == "torch" and result.layout == "paddle")
    if not (crosses or options["to"] or options["like"] or options["layout"]):
        options["layout"] = "same"
    return convert(result, path, **{**options, "select": options["select"] or ""})


@public
def load_diff_checkpoint(
    model: Any,
    state_dict: Source,
    existing_keys: Iterable[str],
    *,
    layout: str | None = None,
    roles: Mapping[str, str] | None = None,
) -> LoadResult:
    """Apply a diff to a torch or Paddle model, in place.

    A diff from `xc.make_diff`, or a LoRA adapter, says what to do with each key, so `existing_keys`, `layout` and
    `roles` are ignored for it. For any other source, `existing_keys` decides. Keys that the diff lacks keep their
    values. If the model is sharded across processes, all of them must make the call.

    Args:
        model: A `torch.nn.Module` or a `paddle.nn.Layer`.
        state_dict: The diff, as a dict of tensors or any other source.
        existing_keys: The keys whose tensors are added to the model's. The diff's other tensors replace the model's.
        layout: The layout that the diff is in, `"torch"` or `"paddle"`. By default a dict of numpy arrays is taken to
            be in the model's layout, unless its shapes say otherwise. `"same"` turns the layout conversion off.
        roles: How the diff stores its matrices, as a dict from key pattern to `"linear_out_in"`, `"linear_in_out"` or
            `"keep"`.

    Returns:
        A `LoadResult`. Missing and unexpected keys are listed there, and are not errors.

    Raises:
        DiffError: The diff was made from other weights than the model has, or `existing_keys` does not fit it.

    Example:
        import torch

        model = torch.nn.Linear(4, 4)
        diff = {"bias": torch.ones(4), "weight": torch.eye(4)}
        xc.load_diff_checkpoint(model, diff, existing_keys={"bias"})  # adds to the bias, and replaces the weight
    """
    if isinstance(existing_keys, str) or not isinstance(existing_keys, Iterable):
        raise DiffError(f"existing_keys must be a collection of keys, not {existing_keys!r}.")
    live, group = LiveModel(model, whole=True), process_group_for(model)
    diff = group.run_on_all(lambda: open_source(state_dict))
    if recorded.mode_of(diff) and group.size > 1:
        return run_load(plan_for_sharded_model(model, diff, Gatherer(group)))
    if recorded.mode_of(diff) or lora.is_adapter(diff):
        return load(model, [model, diff], strict=False)
    return run_load(group.run_on_all(lambda: plan_addition(live, diff, existing_keys, Options(layout, roles))))
