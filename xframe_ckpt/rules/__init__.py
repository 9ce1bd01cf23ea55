"""Reversible rules from one checkpoint's keys and tensors to another's."""

from xframe_ckpt.rules.base import Rule
from xframe_ckpt.rules.fusing import Fuse, FuseQKV, Rotary, Split, SplitQKV
from xframe_ckpt.rules.sequence import RuleList, RuleSource
from xframe_ckpt.rules.single import Cast, Drop, Permute, Rename, Reshape, Tie, Transpose

__all__ = [
    "Cast",
    "Drop",
    "Fuse",
    "FuseQKV",
    "Permute",
    "Rename",
    "Reshape",
    "Rotary",
    "Rule",
    "RuleList",
    "RuleSource",
    "Split",
    "SplitQKV",
    "Tie",
    "Transpose",
]
