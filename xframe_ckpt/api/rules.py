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
from xframe_ckpt.base import output_paths, staging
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
    """A read-only sequence of rules, which run one after another.

    Wherever a call takes `rules`, a plain list will do. Use this class to run rules on a dict, to invert them, or to
    read and write rule files. Printing it shows its rule file.

    Rules name tensors by key patterns. A pattern matches whole keys, and what it captures is filled into the rule's
    other patterns:

    - `*` matches any characters, including dots. The stars of the other patterns take them in order.
    - `{name}` matches one segment between dots, or a part of one, and `{name*}` matches several segments.
    - `{name+1}` and `{name-1}` are a captured number with an offset.
    - A backslash makes the next character literal.

    It is an error if two tensors end up with one key, or if a rule matches no key and is not `optional`.

    Args:
        rules: A rule, another `Rules`, the path of a rule file, or a list of these, which may be nested.
        questions: Open questions about the rules, as `xc.match` leaves them.

    Attributes:
        questions: The list of open questions. The rules refuse to run until it is empty.
        ok: True if there are no open questions.

    Example:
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
        """Read rules from a TOML rule file. This is a class method.

        Args:
            path: The path of a local file.

        Returns:
            A `Rules`, with the file's open questions.

        Raises:
            SourceError: The file cannot be read.
            RuleError: It is not a valid rule file.
        """
        return cls(Path(path))

    @public
    def write(self, path: str | os.PathLike[str]) -> None:
        """Write the rules, and any open questions, to a TOML rule file.

        Args:
            path: The path of a local file. A file that is already there is replaced.
        """
        write_rules(self, path, overwrite=True)

    @public
    def apply(self, mapping: Mapping[Any, Any]) -> Any:
        """Run the rules on a dict of tensors or on a `Checkpoint`, without changing it or converting its layout.

        Args:
            mapping: A dict of numpy, torch or Paddle tensors, or a `Checkpoint`.

        Returns:
            A new dict for a dict, or a new `Checkpoint` for a `Checkpoint`. Tensors that no rule changes are the same
            objects. The others are new, and are on their inputs' device.

        Raises:
            RuleError: A rule matches no key, or does not fit a tensor that it matches.
        """
        source = open_source(mapping)
        result = encoded(self.run(infer_roles(decoded_for(source, self))))
        return result if isinstance(mapping, Checkpoint) else in_memory.to_mapping(result)

    @public
    def inverse(self, like: sources.Source = None) -> Rules:
        """Make the rules that undo these.

        Args:
            like: A source in the form that these rules start from. It supplies the sizes, shapes and dtypes that
                undoing a `Fuse`, a `Reshape` or a `Cast` needs, if the rule does not state them.

        Returns:
            A new `Rules`.

        Raises:
            RuleError: A rule has no inverse, as with `Drop`, or needs `like`.
        """
        if like is None:
            return Rules(self.reversed_rules(), questions=self.questions)
        return Rules(self.inverse_on(infer_roles(decoded_for(open_source(like), self))))


def write_rules(rules: Rules, path: str | os.PathLike[str], *, overwrite: bool, dry_run: bool = False) -> None:
    target = output_paths.local_path(path)
    output_paths.check_not_sources([target], rules.files)
    output_paths.check_free([target], overwrite)
    if not dry_run:
        writing.write(
            {target.name: FilePlan.of(str(rules).encode())}, staging.file_stage(target, overwrite=overwrite), target
        )
