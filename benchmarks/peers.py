"""The fastest scripts that we found a user could write instead. Run as: peers.py JOB ARGUMENT...

None imports Paddle, which is slow to start and to transpose bfloat16. Its file is a pickle of numpy arrays, in which
uint16 stands for bfloat16.
"""

import os
import pickle
import sys

import torch
from llama import is_linear
from safetensors.torch import load_file, save_file


def converted(key, tensor, dtype=None):
    # In two steps, because torch's fast transpose does not cast.
    tensor = tensor.T.contiguous() if is_linear(key) else tensor
    return tensor.to(getattr(torch, dtype)) if dtype else tensor


def paddle_arrays(source, dtype=None):
    state = {key: converted(key, tensor, dtype) for key, tensor in load_file(source).items()}
    return {key: (t.view(torch.uint16) if t.dtype == torch.bfloat16 else t).numpy() for key, t in state.items()}


def to_paddle(source, output, dtype=None):
    with open(output, "wb") as file:
        pickle.dump(paddle_arrays(source, dtype), file, protocol=4)  # the highest that paddle.save allows


def to_torch(source, output, dtype=None):
    with open(source, "rb") as file:
        state = pickle.load(file)
    state.pop("StructuredToParameterName@@", None)
    for key in state:  # in place, so that each tensor reuses the memory of the last
        tensor = torch.from_numpy(state[key])
        state[key] = converted(key, tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor, dtype)
    save_file(state, output)


def add(base, delta, output):
    state, change = load_file(base), load_file(delta)
    save_file({key: value + change[key] for key, value in state.items()}, output)


def split(source, folder, ranks):
    def shard(key, value, rank):
        return value if value.ndim == 1 else value.chunk(int(ranks), int("o_proj" in key or "down_proj" in key))[rank]

    state = load_file(source)
    os.mkdir(folder)
    for rank in range(int(ranks)):
        save_file(
            {key: shard(key, value, rank).contiguous() for key, value in state.items()},
            f"{folder}/rank{rank}.safetensors",
        )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
