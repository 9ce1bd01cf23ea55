"""Writing a source to a file or folder: as it is, or for another framework."""

from collections.abc import Mapping
from dataclasses import replace

from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.destination import Destination, PathLike
from xframe_ckpt.api.processes import process_group_for
from xframe_ckpt.api.sources import Source, open_source, open_target
from xframe_ckpt.api.write_job import WriteJob, write_with
from xframe_ckpt.api.write_report import WriteReport
from xframe_ckpt.base import Fix, LayoutError, OutputError, SourceError, check_choice, some, warn
from xframe_ckpt.base.collector import collector_paused
from xframe_ckpt.checkpoint import EXTRA_STATE, LINEAR_AXES, Checkpoint, unwrapped
from xframe_ckpt.formats import steps, storing
from xframe_ckpt.formats.folder_plans import json_file
from xframe_ckpt.models.fitting import match_keys, without_tied_repeats
from xframe_ckpt.rules.sequence import RuleList, RuleSource
from xframe_ckpt.transforms.casting import cast_floats
from xframe_ckpt.transforms.diffs.chain import check_not_diff
from xframe_ckpt.transforms.diffs.lora import converting, is_adapter
from xframe_ckpt.transforms.locating.models import locate
from xframe_ckpt.transforms.locating.places import Location
from xframe_ckpt.transforms.parallel.plans import ShardingPlan
from xframe_ckpt.transforms.pipeline import Options, adapter_after_rules, transform, with_location_noted
from xframe_ckpt.transforms.quantization.decoding import decoded
from xframe_ckpt.transforms.quantization.encoding import encoded
from xframe_ckpt.transforms.recipes import catalogue
from xframe_ckpt.transforms.target import Target


@public
def save(
    source: Source,
    path: PathLike,
    *,
    rules: RuleSource = (),
    overwrite: bool = False,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    distributed: bool = False,
) -> WriteReport:
    """Write a source to a file or folder as it is, without converting its layout.

    Use `xc.convert` to write it for the other framework. The output appears whole or not at all. If a model is sharded
    across processes, all of them must make the call, and each writes its own part.

    Args:
        source: A file, a folder, a URL, `"hf://owner/name"`, a `Checkpoint`, a dict of tensors, a model, or a list of a
            base and its diffs. A dict may also hold models, optimizers and plain values.
        path: The file, folder or URL to write. Its suffix picks the format, as in `xc.convert`. A folder gets
            safetensors by default.
        rules: Rules to run on the source: a rule, a list of rules, a `Rules` or the path of a rule file.
        overwrite: If True, replace an existing output. In a folder, this also deletes an older checkpoint of another
            format.
        format: The file format. A folder takes `"safetensors"`, `"pdparams"` or `"torch"`. A file whose suffix names no
            format also takes `"npz"`.
        max_shard_size: Split a folder's weights into files of at most this size, with an index: a number of bytes, or
            text such as `"5GB"` or `"500MiB"`. A larger tensor gets a file of its own.
        dry_run: If True, plan the job and return its report, but write nothing.
        distributed: If True, share the work among the processes that `torchrun` or `paddle.distributed.launch` started.
            All of them must make the call.

    Returns:
        A `WriteReport`.

    Raises:
        OutputError: The output exists, is one of the inputs, or cannot be written.

    Example:
        import numpy as np

        xc.save({"model": {"weight": np.ones((2, 4), "float32")}, "epoch": 3}, "last.safetensors")
    """

    def plan() -> WriteJob:
        out = Destination.of(path, overwrite=overwrite, format=format, max_shard_size=max_shard_size)
        checkpoint = opened = storing.with_tie_labels(open_source(_parts_in_own_layouts(source, out)))
        rule_list, layout = RuleList(rules), out.layout_to_return_to(opened)
        if rule_list or rule_list.questions or layout:
            checkpoint = transform(check_not_diff(opened), Location(), Target(layout), Options(rules=rule_list))
        return WriteJob.of(out, opened, encoded(checkpoint), "safetensors", dry_run)

    return write_with(process_group_for(source, distributed), plan)


def _parts_in_own_layouts(source: Source, out: Destination) -> Source:
    """What `apply_diff` gave is written as it would be alone, when it is one part of a training checkpoint."""
    parts = source.items() if isinstance(source, dict) else ()
    returned = {
        name: transform(part, Location(), Target(layout), Options())
        for name, part in parts
        if isinstance(part, Checkpoint) and (layout := out.layout_to_return_to(part))
    }
    return source | returned if returned else source


@public
def convert(
    source: Source,
    path: PathLike,
    *,
    to: str | None = None,
    layout: str | None = None,
    roles: Mapping[str, str] | None = None,
    rules: RuleSource = (),
    recipe: str | None = None,
    like: Source = None,
    select: str | None = None,
    dtype: object = None,
    overwrite: bool = False,
    guess: bool = False,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    distributed: bool = False,
) -> WriteReport:
    """Convert a checkpoint for another framework or file format.

    Linear weights are transposed and the keys of built-in layers are renamed where the two frameworks differ. No
    framework is needed, and the tensors are streamed, so memory does not grow with the model. The output appears whole
    or not at all.

    The suffix of `path` picks the format and the layout:

    - `.safetensors`, `.pt`, `.pth`, `.pth.tar`, `.bin` and `.ckpt` get the torch layout.
    - `.pdparams`, `.pdopt` and `.pdtensor` get the Paddle layout.
    - `.npz` keeps the source's layout.
    - A path with no suffix, or with a trailing `/`, is a folder, and needs `to` or `like`. It also gets a source
      folder's config and tokenizer files.

    When a training checkpoint changes layout, only its model is written; `xc.restore` moves the rest. A LoRA adapter
    that is written to a folder gets peft's form for torch, and PaddleFormers' for Paddle.

    Args:
        source: A file, a folder, a URL, `"hf://owner/name"`, a `Checkpoint`, a dict of tensors, a model, or a list of a
            base and its diffs.
        path: The file, folder or URL to write.
        to: The layout to write, `"torch"` or `"paddle"`. By default it is that of `like`, or the one that the suffix
            implies.
        layout: The layout that the source is in, `"torch"` or `"paddle"`, if it does not say so itself. `"same"` turns
            the layout conversion off.
        roles: How the source stores its matrices, as a dict from key pattern to `"linear_out_in"`, `"linear_in_out"` or
            `"keep"` (also spelled `"no_transpose"`).
        rules: Rules to run on the source: a rule, a list of rules, a `Rules` or the path of a rule file.
        recipe: The name of a shipped set of rules to or from another library's keys, such as `"paddlenlp"`.
            `xframe-ckpt recipes` lists them.
        like: The model that will load the result, or a checkpoint of it. Its layers show which matrices to transpose.
            Shapes and ties that do not fit it are errors, and keys that do not are warnings.
        select: Take only the keys under this prefix, such as `"state_dict"` or `"encoder."`, and remove the prefix.
        dtype: Cast floating-point tensors to this dtype: a name such as `"bfloat16"`, or a numpy, torch or Paddle
            dtype. Quantized weights are dequantized. What the model's library keeps in float32 stays float32.
        overwrite: If True, replace an existing output. In a folder, this also deletes an older checkpoint of another
            format.
        guess: If True, a matrix whose role is unknown gets the proposed role instead of raising `LayoutError`. The
            output's metadata records the guess.
        format: The file format. A folder takes `"safetensors"`, `"pdparams"` or `"torch"`. A file whose suffix names no
            format also takes `"npz"`. By default a folder gets pdparams for Paddle and safetensors for torch.
        max_shard_size: Split a folder's weights into files of at most this size, with an index: a number of bytes, or
            text such as `"5GB"` or `"500MiB"`. A larger tensor gets a file of its own.
        dry_run: If True, plan the job and return its report, but write nothing.
        distributed: If True, share the work among the processes that `torchrun` or `paddle.distributed.launch` started.
            All of them must make the call.

    Returns:
        A `WriteReport`, whose `actions` say what was done to each tensor, and why.

    Raises:
        LayoutError: Nothing shows whether a matrix must be transposed, or which framework to write for.
        OutputError: The output exists, is one of the inputs, or cannot be written.

    Example:
        print(xc.convert("examples/tiny-llama", "llama.pdparams"))
        xc.convert("llama.pdparams", "llama-fp16/", to="torch", dtype="float16", max_shard_size="5GB")
    """

    def plan() -> WriteJob:
        out = Destination.of(path, overwrite=overwrite, format=format, max_shard_size=max_shard_size)
        options, model = Options(layout, roles, RuleList(rules), recipe, select, guess, dtype), open_target(like)
        opened = open_source(source, ShardingPlan(like=model))
        if is_adapter(opened) and out.is_folder:
            return _adapter_job(opened, out, Target(_layout_to_write(to, model, out, None)[0], model), options, dry_run)
        opened = storing.with_tie_labels(check_not_diff(opened))
        new_layout, why = _layout_to_write(to, model, out, layout)
        keeps_layout = not (to or model) and (layout == "same" or new_layout is None)
        if keeps_layout and (base_layout := out.layout_to_return_to(opened)):
            new_layout, why = base_layout, ", as the base is"
        target = Target(new_layout, model)
        location = _locate_for_file(opened, target, options)
        result = encoded(transform(with_location_noted(opened, location, options), location, target, options))
        result = steps.without_step_sections(result) if location.scope else result
        result = result if model is None else _checked_against(result, model)
        leaves_torch = (opened.converted_from or result.converted_from) == "torch" != new_layout
        if out.is_folder and leaves_torch and not (recipe or options.rules or model):
            result = result.noting(*catalogue.misread_note(opened))
        result = result.noting(*_left_out_note(opened, location)) if select is None else result
        if out.is_folder or dtype is not None or select:
            result = result.noting(*_nested_note(result), *([] if model else _wrapped_note(result, location)))
        summary = {"layout": "unchanged" if layout == "same" or new_layout is None else f"{new_layout}{why}"}
        default_format = "pdparams" if new_layout == "paddle" else "safetensors"
        return WriteJob.of(out, opened.select(location.scope), result, default_format, dry_run, summary)

    with collector_paused():
        return write_with(process_group_for(source, distributed), plan)


def _adapter_job(source: Checkpoint, out: Destination, target: Target, options: Options, dry_run: bool) -> WriteJob:
    folder = converting.converted(
        adapter_after_rules(source, replace(options, dtype=None)), str(target.layout), target.model
    )
    if out.shard_bytes or out.format not in (None, folder.format):
        raise OutputError(
            f"An adapter for {target.layout} is one file, {folder.name}. Leave out the format and the shard size."
        )
    weights = folder.weights if options.dtype is None else cast_floats(folder.weights, options.dtype)
    config, summary = {folder.config_name: json_file(folder.config)}, {"layout": f"{target.layout}, as an adapter"}
    return WriteJob.of_parts(out, source, weights, {folder.name: weights}, config, folder.format, dry_run, summary)


def _locate_for_file(source: Checkpoint, target: Target, options: Options) -> Location:
    """A training checkpoint stays whole, unless the job is one that only a model's weights can go through."""
    if not source:
        raise SourceError(f"{source.label} holds no tensors.")
    changes_layout = options.layout != "same" and target.layout not in (None, options.layout or source.layout)
    if changes_layout or target.model is not None or options.recipe or options.select:
        return locate(source if target.quantized or not target.model else decoded(source), options.wanted(target.model))
    return Location()


def _left_out_note(source: Checkpoint, location: Location) -> list[str]:
    """The report's `dropped` covers only the model, so this names the rest of a training checkpoint."""
    others = dict.fromkeys(key.partition("/")[0] for key in source if not key.startswith(location.scope))
    return (
        [f"Only the model is converted. The source's other tensors, in {some(others)}, are left out."] if others else []
    )


def _nested_note(result: Checkpoint) -> list[str]:
    """A folder or a cast is usually meant for inference, whose loaders want a model's weights alone."""
    if not (parts := dict.fromkeys(key.partition("/")[0] for key in result if "/" in key and EXTRA_STATE not in key)):
        return []
    return [
        f"The output is still nested, with tensors under {some(parts)}, so from_pretrained and load_state_dict cannot "
        "read it. For one model's weights alone, add select (--select)."
    ]


def _wrapped_note(result: Checkpoint, location: Location) -> list[str]:
    starts = {key.partition(".")[0] + "." for key in result if result[key].ndim}
    if len(starts) != 1 or unwrapped(start := starts.pop()):
        return []
    return [
        f"The keys start with {start!r}, which a wrapper such as DistributedDataParallel or torch.compile added, so "
        f"from_pretrained would not find them. To remove it, select {location.prefix + start!r} (--select)."
    ]


def _layout_to_write(
    to: str | None, target: Checkpoint | None, out: Destination, layout: str | None
) -> tuple[str | None, str]:
    if to is not None:
        check_choice("to", to, LINEAR_AXES, LayoutError)
        if target is not None and target.layout not in (None, to):
            raise LayoutError(
                f"Cannot write the {to} layout for {target.label}, which is in the {target.layout} layout."
            )
        return to, ""
    if target is not None and target.layout:
        if out.only_reader not in (None, target.layout):
            raise LayoutError(
                f"{out.path} is a file for {out.only_reader}, but {target.label}, which is to load it, is in the "
                f"{target.layout} layout. Change the suffix.",
                Fix("write it anyway", {"to": target.layout}),
            )
        return target.layout, f", as {target.label} is"
    if out.is_folder and layout != "same":
        fixes = [Fix(f"write it for {name}", {"to": name}) for name in LINEAR_AXES]
        raise LayoutError(f"Cannot infer the target framework, because {str(out.path)!r} is a folder.", *fixes)
    return out.implied_layout, f", implied by {out.path.suffix}"


def _checked_against(checkpoint: Checkpoint, model: Checkpoint) -> Checkpoint:
    match = match_keys(checkpoint, model)
    match.check(keys=False, shapes=True, not_empty=True)
    without_tied_repeats(match.values, model, checkpoint.label)  # a loader would keep whichever came last
    lists = {"also needs": match.missing, "has no place for": match.unexpected}
    notes = [
        f"The output does not fit exactly: {model.label} {words} {some(keys)}." for words, keys in lists.items() if keys
    ]
    return checkpoint.noting(*warn(notes))
