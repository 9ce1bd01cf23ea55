"""The public `Rules`: a rule list that takes any source."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from xframe_ckpt.api import sources
from xframe_ckpt.api.boundary import public
from xframe_ckpt.api.sources import open_source
from xframe_ckpt.base import staging
from xframe_ckpt.checkpoint import Checkpoint, in_memory
from xframe_ckpt.formats import writing
from xframe_ckpt.formats.plan import FilePlan
from xframe_ckpt.rules import toml_form
from xframe_ckpt.rules.base import Rule
from xframe_ckpt.rules.sequence import RuleList
from xframe_ckpt.transforms.quantization.decoding import decoded_for
from xframe_ckpt.transforms.quantization.encoding import encoded
from xframe_ckpt.transforms.roles.inference import infer_roles


class Rules(RuleList):
    """Rules that run one after another. Takes rules, other `Rules` and the paths of rule files, in any nesting.

    >>> import numpy as np, xframe_ckpt as xc
    >>> rules = xc.Rules([xc.Transpose("fc.weight", to="head.weight")])
    >>> stored = rules.apply({"fc.weight": np.zeros((2, 3))})
    >>> stored["head.weight"].shape, list(rules.inverse().apply(stored))
    ((3, 2), ['fc.weight'])
    """

    files: Collection[Path] = ()  # those that `match` read to make the rules

    comments: Mapping[Rule, str] = MappingProxyType({})  # for the rule file

    def __str__(self) -> str:
        return toml_form.dumps(self, self.questions, self.comments)

    @property
    def ok(self) -> bool:
        """Whether no question is open."""
        return not self.questions

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Rules:
        return cls(Path(path))

    @public
    def write(self, path: str | os.PathLike[str]) -> None:
        """Save as TOML, replacing any file at `path`."""
        write_rules(self, path, overwrite=True)

    @public
    def apply(self, mapping: Mapping[Any, Any]) -> Any:
        """A new dict from a dict of live tensors, or a new Checkpoint from a Checkpoint.

        Tensors that no rule changes are the same objects. The rest are new, on their inputs' device.
        """
        source = open_source(mapping)
        result = encoded(self.run(infer_roles(decoded_for(source, self))))
        return result if isinstance(mapping, Checkpoint) else in_memory.to_mapping(result)

    @public
    def inverse(self, like: sources.Source = None) -> Rules:
        """The rules that undo these. Sizes, shapes and dtypes that they lack come from `like`, their source."""
        if like is None:
            return Rules(self.reversed_rules(), questions=self.questions)
        return Rules(self.inverse_on(infer_roles(decoded_for(open_source(like), self))))


def write_rules(rules: Rules, path: str | os.PathLike[str], *, overwrite: bool, dry_run: bool = False) -> None:
    target = staging.local_path(path)
    staging.check_not_sources([target], rules.files)
    staging.check_free([target], overwrite)
    if not dry_run:
        writing.write(
            {target.name: FilePlan.of(str(rules).encode())}, staging.file_stage(target, overwrite=overwrite), target
        )
