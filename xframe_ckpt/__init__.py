"""Checkpoints that belong to the model, not to the framework. Use it as `import xframe_ckpt as xc`."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# A name is imported when it is first used, so that a quick job starts quickly.
_PUBLIC = {
    "checkpoint": "Checkpoint",
    "errors": "CheckpointError DiffError LayoutError MismatchError OutputError RuleError SourceError",
    "jobs.compare": "compare",
    "jobs.convert": "convert save",
    "jobs.diffs": "apply_diff load_diff_checkpoint make_diff",
    "jobs.load": "load set_state_dict state_dict",
    "jobs.manager": "CheckpointManager",
    "jobs.match": "match",
    "jobs.reshard": "reshard",
    "jobs.restore": "restore",
    "jobs.rules": "Rules",
    "models.attachment": "attach suspended",
    "models.result": "LoadResult",
    "ops.fusion": "fuse_qkv split_qkv",
    "ops.shards": "merge split",
    "pipeline.sources": "open",
    "porting.verify": "verify",
    "rules.fusing": "Fuse FuseQKV Rotary Split SplitQKV",
    "rules.single": "Cast Drop Permute Rename Reshape Tie Transpose",
    "tensors.backend": "Backend",
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names.split()}

if TYPE_CHECKING:
    from xframe_ckpt.checkpoint import Checkpoint
    from xframe_ckpt.errors import (
        CheckpointError,
        DiffError,
        LayoutError,
        MismatchError,
        OutputError,
        RuleError,
        SourceError,
    )
    from xframe_ckpt.jobs.compare import compare
    from xframe_ckpt.jobs.convert import convert, save
    from xframe_ckpt.jobs.diffs import apply_diff, load_diff_checkpoint, make_diff
    from xframe_ckpt.jobs.load import load, set_state_dict, state_dict
    from xframe_ckpt.jobs.manager import CheckpointManager
    from xframe_ckpt.jobs.match import match
    from xframe_ckpt.jobs.reshard import reshard
    from xframe_ckpt.jobs.restore import restore
    from xframe_ckpt.jobs.rules import Rules
    from xframe_ckpt.models.attachment import attach, suspended
    from xframe_ckpt.models.result import LoadResult
    from xframe_ckpt.ops.fusion import fuse_qkv, split_qkv
    from xframe_ckpt.ops.shards import merge, split
    from xframe_ckpt.pipeline.sources import open
    from xframe_ckpt.porting.verify import verify
    from xframe_ckpt.rules.fusing import Fuse, FuseQKV, Rotary, Split, SplitQKV
    from xframe_ckpt.rules.single import Cast, Drop, Permute, Rename, Reshape, Tie, Transpose
    from xframe_ckpt.tensors.backend import Backend
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__all__ = [
    "Backend",
    "Cast",
    "Checkpoint",
    "CheckpointError",
    "CheckpointManager",
    "DiffError",
    "Drop",
    "Fuse",
    "FuseQKV",
    "LayoutError",
    "LoadResult",
    "MismatchError",
    "OutputError",
    "Permute",
    "Rename",
    "Reshape",
    "Rotary",
    "RuleError",
    "Rules",
    "SourceError",
    "Split",
    "SplitQKV",
    "Tie",
    "Transpose",
    "apply_diff",
    "attach",
    "compare",
    "convert",
    "fuse_qkv",
    "load",
    "load_diff_checkpoint",
    "make_diff",
    "match",
    "merge",
    "open",
    "reshard",
    "restore",
    "save",
    "set_state_dict",
    "split",
    "split_qkv",
    "state_dict",
    "suspended",
    "verify",
]
