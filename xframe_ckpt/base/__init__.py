"""What every other package needs: errors, text, signals, process groups, files and staged output."""

from xframe_ckpt.base.errors import (
    CheckpointError,
    DiffError,
    Fix,
    LayoutError,
    MismatchError,
    OutputError,
    RuleError,
    SourceError,
    about,
    check_choice,
    warn,
)
from xframe_ckpt.base.process_group import SINGLE_PROCESS, ProcessGroup
from xframe_ckpt.base.storage import LocalFile, SourceFile
from xframe_ckpt.base.text import a_type, count, did_you_mean, folded, folded_table, printable, some, table
