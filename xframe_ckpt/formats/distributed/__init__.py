"""The folders that torch.distributed.checkpoint and paddle.distributed write, seen as whole tensors."""

import re
from collections.abc import Sequence
from dataclasses import replace

from xframe_ckpt.base.paths import AnyPath, is_file
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats import folders
from xframe_ckpt.formats.distributed import paddle_folder, torch_folder
from xframe_ckpt.formats.distributed.common import read_metadata
from xframe_ckpt.formats.reading import parsing

_PADDLE_METADATA = re.compile(r"(\d{1,9})\.metadata")


def read_folder(folder: AnyPath, names: Sequence[str]) -> Checkpoint | None:
    """None unless the folder is a distributed checkpoint."""
    saves = sorted((int(found[1]), name) for name in names if (found := _PADDLE_METADATA.fullmatch(name)))
    paths = [folder / (saves[-1][1] if saves else ".metadata")]
    if not is_file(paths[0]):
        if not any(name.endswith(".distcp") for name in names):
            return None
        paths = [folder / name for name in torch_folder.metadata_of_ranks(folder, names)]
    with parsing(paths[0]):
        states = [read_metadata(path) for path in paths]
        checkpoint = paddle_folder.read(folder, states[0]) if saves else torch_folder.read(folder, states)
    return folders.with_companions(replace(checkpoint, label=str(folder), files=(*checkpoint.files, *paths)), folder)
