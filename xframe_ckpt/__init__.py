"""Checkpoints that belong to the model, not to the framework. Use it as `import xframe_ckpt as xc`."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# A name is imported when it is first used, so that a quick job starts quickly.
_PUBLIC = {
    "checkpoint": "Checkpoint",
    "base.errors": "CheckpointError DiffError LayoutError MismatchError OutputError RuleError SourceError",
    "api.compare": "compare",
    "api.convert": "convert save",
    "api.diffs": "apply_diff load_diff_checkpoint make_diff",
    "api.load": "load set_state_dict state_dict",
    "api.manager": "CheckpointManager",
    "api.porting.match": "match",
    "api.reshard": "reshard",
    "api.restore": "restore",
    "api.rules": "Rules",
    "models.attachment": "attach rules_disabled suspended",
    "models.result": "LoadResult",
    "tensors.fusion": "fuse_qkv split_qkv",
    "tensors.shards": "merge split",
    "api.sources": "open",
    "api.porting.verify": "verify",
    "rules.fusing": "Fuse FuseQKV Rotary Split SplitQKV",
    "rules.single": "Cast Drop Permute Rename Reshape Tie Transpose",
    "tensors.backend": "Backend",
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names.split()}

if TYPE_CHECKING:
    from xframe_ckpt.api.compare import compare
    from xframe_ckpt.api.convert import convert, save
    from xframe_ckpt.api.diffs import apply_diff, load_diff_checkpoint, make_diff
    from xframe_ckpt.api.load import load, set_state_dict, state_dict
    from xframe_ckpt.api.manager import CheckpointManager
    from xframe_ckpt.api.porting.match import match
    from xframe_ckpt.api.porting.verify import verify
    from xframe_ckpt.api.reshard import reshard
    from xframe_ckpt.api.restore import restore
    from xframe_ckpt.api.rules import Rules
    from xframe_ckpt.api.sources import open
    from xframe_ckpt.base.errors import (
        CheckpointError,
        DiffError,
        LayoutError,
        MismatchError,
        OutputError,
        RuleError,
        SourceError,
    )
    from xframe_ckpt.checkpoint import Checkpoint
    from xframe_ckpt.models.attachment import attach, rules_disabled, suspended
    from xframe_ckpt.models.result import LoadResult
    from xframe_ckpt.rules.fusing import Fuse, FuseQKV, Rotary, Split, SplitQKV
    from xframe_ckpt.rules.single import Cast, Drop, Permute, Rename, Reshape, Tie, Transpose
    from xframe_ckpt.tensors.backend import Backend
    from xframe_ckpt.tensors.fusion import fuse_qkv, split_qkv
    from xframe_ckpt.tensors.shards import merge, split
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
    "rules_disabled",
    "save",
    "set_state_dict",
    "split",
    "split_qkv",
    "state_dict",
    "suspended",
    "verify",
]
