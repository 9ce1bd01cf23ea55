"""Megatron's "torch_dist" format: a distributed checkpoint of torch's, with whole tensors."""

import re
from collections.abc import Sequence
from functools import partial

from xframe_ckpt.base.paths import AnyPath
from xframe_ckpt.checkpoint import Checkpoint
from xframe_ckpt.formats import distributed
from xframe_ckpt.formats.reading import parsing
from xframe_ckpt.tensors import LAZY
from xframe_ckpt.transforms.trainers.megatron import optimizer as optimizers
from xframe_ckpt.transforms.trainers.megatron.common import FIRST_OF_MLP, args_of, checkpoint_of, without_padding
from xframe_ckpt.transforms.trainers.state import Tensors, check_present, contents


def read(folder: AnyPath, names: Sequence[str]) -> Checkpoint:
    check_present(folder, [".metadata", "common.pt"], "Megatron")
    stored, common = distributed.read_folder(folder, names), contents(folder / "common.pt")
    assert stored is not None

    def under(prefix: str) -> Tensors:
        own = {key[len(prefix) :]: t for key, t in stored.items() if key.startswith(prefix) and "/" not in key}
        own = {key: tensor for key, tensor in own.items() if not re.match(r"(chained_\d+\.)?optimizer\.", key)}
        return without_padding(_unstacked(own), args_of(common))

    with parsing(folder):
        weights = under("")
    optimizer = partial(optimizers.from_torch_dist, folder, common, weights, under)
    return checkpoint_of(weights, folder, stored.files, common, optimizer)


def _unstacked(tensors: Tensors) -> Tensors:
    """torch_dist stacks layers, and experts, under one key. It may also store gate and up apart."""
    for stack, member in ((r"(?<=layers\.)(?!\d)", "{}."), (r"(?<=experts\.)experts\.(?!\d)", "local_experts.{}.")):
        found: Tensors = {}
        for key, tensor in tensors.items():
            if re.search(stack, key):
                found |= {
                    re.sub(stack, member.format(n), key): LAZY.select(tensor, n, 0) for n in range(tensor.shape[0])
                }
            else:
                found[key] = tensor
        tensors = found
    halves = {key[:-2] for key in tensors if key.endswith("_w") and FIRST_OF_MLP.search(key[:-2])}
    joined = {key: LAZY.concat([tensors.pop(f"{key}_w"), tensors.pop(f"{key}_v")], 0) for key in halves}
    return tensors | joined
