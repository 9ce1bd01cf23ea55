"""Checkpoints that belong to the model, not to the framework. Use it as `import xframe_ckpt as xc`."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# A name is imported when it is first used, so that a quick job starts quickly.
_PUBLIC = {
    "checkpoint": "Checkpoint",
    "base.errors": "CheckpointError DiffError LayoutError MismatchError OutputError RuleError SourceError",
    "api.compare": "compare",
    "api.convert": "convert save",
    "api.diffs": "apply_diff average load_diff_checkpoint make_diff",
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
    "rules.stacking": "Stack Unstack",
    "rules.weight_norm": "FoldWeightNorm",
    "tensors.backend": "Backend",
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names.split()}
__all__ = sorted(_MODULES)

if TYPE_CHECKING:
    from xframe_ckpt.api.compare import compare as compare
    from xframe_ckpt.api.convert import convert as convert, save as save
    from xframe_ckpt.api.diffs import (
        apply_diff as apply_diff,
        average as average,
        load_diff_checkpoint as load_diff_checkpoint,
        make_diff as make_diff,
    )
    from xframe_ckpt.api.load import load as load, set_state_dict as set_state_dict, state_dict as state_dict
    from xframe_ckpt.api.manager import CheckpointManager as CheckpointManager
    from xframe_ckpt.api.porting.match import match as match
    from xframe_ckpt.api.porting.verify import verify as verify
    from xframe_ckpt.api.reshard import reshard as reshard
    from xframe_ckpt.api.restore import restore as restore
    from xframe_ckpt.api.rules import Rules as Rules
    from xframe_ckpt.api.sources import open as open
    from xframe_ckpt.base.errors import (
        CheckpointError as CheckpointError,
        DiffError as DiffError,
        LayoutError as LayoutError,
        MismatchError as MismatchError,
        OutputError as OutputError,
        RuleError as RuleError,
        SourceError as SourceError,
    )
    from xframe_ckpt.checkpoint import Checkpoint as Checkpoint
    from xframe_ckpt.models.attachment import attach as attach, rules_disabled as rules_disabled, suspended as suspended
    from xframe_ckpt.models.result import LoadResult as LoadResult
    from xframe_ckpt.rules.fusing import (
        Fuse as Fuse,
        FuseQKV as FuseQKV,
        Rotary as Rotary,
        Split as Split,
        SplitQKV as SplitQKV,
    )
    from xframe_ckpt.rules.single import (
        Cast as Cast,
        Drop as Drop,
        Permute as Permute,
        Rename as Rename,
        Reshape as Reshape,
        Tie as Tie,
        Transpose as Transpose,
    )
    from xframe_ckpt.rules.stacking import Stack as Stack, Unstack as Unstack
    from xframe_ckpt.rules.weight_norm import FoldWeightNorm as FoldWeightNorm
    from xframe_ckpt.tensors.backend import Backend as Backend
    from xframe_ckpt.tensors.fusion import fuse_qkv as fuse_qkv, split_qkv as split_qkv
    from xframe_ckpt.tensors.shards import merge as merge, split as split
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
