"""What a user would write instead. Run as: peers.py JOB ARGUMENT..."""

import sys

from llama import is_linear


def to_paddle(source, output, dtype=None):
    import paddle
    from safetensors.paddle import load_file

    state = load_file(source)
    state = {key: value.T.contiguous() if is_linear(key) else value for key, value in state.items()}
    paddle.save({key: value.astype(dtype) for key, value in state.items()} if dtype else state, output)


def to_torch(source, output):
    import paddle
    from safetensors.paddle import save_file

    state = paddle.load(source)
    save_file({key: value.T.contiguous() if is_linear(key) else value for key, value in state.items()}, output)


def add(base, delta, output):
    from safetensors.torch import load_file, save_file

    state, change = load_file(base), load_file(delta)
    save_file({key: value + change[key] for key, value in state.items()}, output)


def split(source, folder, ranks):
    import os

    from safetensors.torch import load_file, save_file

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
