"""Where a job writes: the format that a path implies, and the files that a checkpoint becomes there."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from xframe_ckpt.base import Fix, OutputError, ProcessGroup, check_choice, did_you_mean, output_paths, some, staging
from xframe_ckpt.base.paths import AnyPath, exists, is_dir, open_file
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats import folder_plans, folders, registry, steps, writing
from xframe_ckpt.formats.plan import FilePlan
from xframe_ckpt.formats.reading import ByteRange, read_json
from xframe_ckpt.tensors import LazyTensor
from xframe_ckpt.transforms.diffs import recorded
from xframe_ckpt.transforms.diffs.chain import is_diff
from xframe_ckpt.transforms.diffs.lora.settings import CONFIG_NAMES as ADAPTER_CONFIGS
from xframe_ckpt.transforms.parallel.rank_folders import is_rank_file

PathLike = str | os.PathLike[str]

FORMATS = {format.name: format for format in registry.FORMATS if format.suffixes}

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?")


@dataclass(frozen=True)
class Destination:
    path: AnyPath
    format: str | None  # None for a folder whose format follows from the layout
    is_folder: bool
    overwrite: bool
    shard_bytes: int | None = None

    @classmethod
    def of(
        cls,
        address: PathLike,
        *,
        overwrite: bool,
        format: str | None = None,
        max_shard_size: int | str | None = None,
        is_folder: bool = False,
    ) -> "Destination":
        given, path = str(address).partition("?")[0], output_paths.output_path(address)
        by_suffix = next((name for name, known in FORMATS.items() if path.name.lower().endswith(known.suffixes)), None)
        has_suffix = path.suffix[1:].isalpha()  # "Llama-3.2-1B" has none
        looks_like_folder = is_dir(path) or given.endswith(("/", os.sep)) or not has_suffix
        if is_folder and by_suffix and not looks_like_folder:
            raise OutputError(f"The output must be a folder, but {path} is a file's name. Leave out its suffix.")
        is_folder = is_folder or looks_like_folder
        if format is not None:
            check_choice("format", format, folders.USUAL_NAMES if is_folder else FORMATS, OutputError)
        if not is_folder and by_suffix and format not in (None, by_suffix):
            raise OutputError(f"The format {format!r} contradicts the suffix of {path}. Leave it out.")
        if is_folder and exists(path) and not is_dir(path):
            raise OutputError(
                f"{path} is a file, but a path with no suffix is taken for a folder. "
                "Choose another name, or add a suffix such as .safetensors."
            )
        if not is_folder and not (format or by_suffix):
            known = [suffix for known in FORMATS.values() for suffix in known.suffixes]
            raise OutputError(
                f"The suffix of {path} names no format.{did_you_mean(path.suffix, known)} "
                f"Use one of {' '.join(known)}, or end the path with / for a folder."
            )
        if max_shard_size is not None and not is_folder:
            raise OutputError(f"A sharded checkpoint needs a folder to write to, and {path} is a file's name.")
        return cls(path, format or (None if is_folder else by_suffix), is_folder, overwrite, _bytes(max_shard_size))

    @property
    def only_reader(self) -> str | None:
        return None if self.is_folder else only_reader(self.format)

    @property
    def implied_layout(self) -> str | None:
        return None if self.is_folder or self.format is None else FORMATS[self.format].layout

    def layout_to_return_to(self, checkpoint: Checkpoint) -> str | None:
        """A base takes on the layout of the other framework's diff. It gets its own back, if this format suits that."""
        is_changed_base = checkpoint.converted_from and not is_diff(checkpoint)
        return checkpoint.converted_from if is_changed_base and self.only_reader != checkpoint.layout else None

    def plan(self, checkpoint: Checkpoint, format: str) -> dict[str, FilePlan]:
        """The files by name. The one that readers open first, such as an index, comes last."""
        if recorded.mode_of(checkpoint) in ("exact", "compact") and format != "safetensors":
            raise OutputError(
                "An exact or compact diff goes in a .safetensors file.",
                Fix("make a diff that other formats can hold", {"mode": "add"}, "make_diff"),
            )
        if not self.is_folder:
            return {self.path.name: FORMATS[format].plan(checkpoint)}
        name = folders.usual_name(checkpoint, format)
        return companions(checkpoint) | folder_plans.plan_shards(
            checkpoint, name, FORMATS[format].plan, self.shard_bytes
        )

    def adapter_notes(self, plans: Mapping[str, FilePlan], source: Checkpoint) -> list[str]:
        """from_pretrained applies an adapter that it finds beside a model."""
        if not (self.is_folder and any(map(folders.is_weights, plans)) and is_dir(self.path)):
            return []
        name = folders.adapter_beside_model([*plans, *folders.file_names(self.path)])
        if name is None or name in plans:
            return []
        if output_paths.first_source([self.path / name], source.files):
            raise OutputError(
                f"{self.path} holds the adapter that is being merged, so from_pretrained would apply it a second time. "
                "Write to another folder."
            )
        return [f"{self.path} also holds an adapter, {name}, which from_pretrained will apply to the new model."]

    def write(
        self, plans: Mapping[str, FilePlan], source: Checkpoint, *, dry_run: bool, group: ProcessGroup
    ) -> tuple[list[str], set[LazyTensor]]:
        """In a folder, the output replaces the files of the same names, and those of any other checkpoint there.

        Returns the names of those others, and the tensors in which this rank met values too large for their dtype.
        """

        def replaced() -> list[AnyPath]:
            ours = {self.path / name for name in plans}
            parents = filter(is_dir, {path.parent for path in ours})
            there = [parent / name for parent in parents for name in folders.file_names(parent)]
            old = [path for path in there if path in ours or folders.is_weights(path.name) or is_rank_file(path.name)]
            return sorted(old, key=lambda path: not path.name.endswith(folders.INDEX_SUFFIX))  # readers lose that first

        def checked() -> list[str]:
            old = replaced() if self.is_folder else [self.path]
            output_paths.check_not_sources(old, source.files)
            ours = {self.path / name for name in plans}
            others = [path.name for path in old if self.is_folder and path not in ours]
            if others and not self.overwrite:
                raise OutputError(
                    f"A checkpoint already exists in {self.path}.",
                    Fix(f"replace it, and so delete {some(others, 3)}", {"overwrite": True}),
                )
            output_paths.check_free(old, self.overwrite)
            return others

        deleted = group.run_on_rank0(checked)
        if self.is_folder:
            stage = staging.folder_stage(self.path, list(plans), replaced, overwrite=self.overwrite)
        else:
            stage = staging.file_stage(self.path, overwrite=self.overwrite)
        return deleted, set() if dry_run else writing.write(plans, stage, self.path, group)


def only_reader(format: str | None) -> str | None:
    """The layout of the one framework that reads this format, if only one does."""
    return None if format is None or format == "safetensors" else FORMATS[format].layout


def _bytes(size: int | str | None) -> int | None:
    if size is None:
        return None
    parts = _SIZE.fullmatch(str(size).strip().upper())
    scale = (1024 if parts[3] else 1000) ** " KMGT".index(parts[2] or " ") if parts else 0
    if not parts or float(parts[1]) * scale < 1:
        raise OutputError(f"{size!r} is not a shard size. Write it as 500MB, 2GiB or a number of bytes.")
    return int(float(parts[1]) * scale)


def companions(checkpoint: Checkpoint) -> dict[str, FilePlan]:
    """The config and tokenizer files of a source that was a folder, with the config brought up to date."""
    folder, config_name = checkpoint.folder, checkpoint.config_name
    if folder is None:
        return {}
    names = [name for name in folders.file_names(folder) if folders.is_companion(name) and name != steps.MARKER]
    if not any(entry.quantized for entry in checkpoint.entries.values()):
        names = [name for name in names if name not in folders.QUANTIZERS_FILES]
    if checkpoint.origin.adapter_beside:  # or transformers would look for the adapter's weights in the output
        names = [name for name in names if name not in ADAPTER_CONFIGS.values()]
    if config_name not in names:  # a recipe has replaced one library's config with another's
        names = [name for name in names if name not in folders.CONFIG_NAMES]
    plans = {}
    for name in names:
        file = open_file(folder / name)
        plans[name] = FilePlan()
        plans[name].add(ByteRange.of(file).array("uint8", [file.size]))
    if checkpoint.config and (config_name not in plans or read_json(folder / config_name) != checkpoint.config):
        plans[config_name] = folder_plans.json_file(checkpoint.config)
    return plans
