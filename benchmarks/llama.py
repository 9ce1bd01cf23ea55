"""The checkpoint that the benchmarks use, and models of its shape. At 22 layers in bfloat16 it is 2.2 GB."""

import os

import numpy as np

WIDTH = int(os.environ.get("LLAMA_WIDTH", 2048))  # the tests narrow it, in every process at once
MLP, VOCABULARY, HEADS, KV_HEADS = WIDTH * 11 // 4, WIDTH * 125 // 8, 32, 4
KV = WIDTH // HEADS * KV_HEADS


def config(layers):
    return {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": MLP,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "num_hidden_layers": layers,
        "vocab_size": VOCABULARY,
    }


def shapes(layers):
    """By layer name, as torch stores them."""
    found = {"model.embed_tokens": (VOCABULARY, WIDTH)}
    for n in range(layers):
        block = {f"self_attn.{name}_proj": (KV if name in "kv" else WIDTH, WIDTH) for name in "qkvo"}
        block |= {"mlp.gate_proj": (MLP, WIDTH), "mlp.up_proj": (MLP, WIDTH), "mlp.down_proj": (WIDTH, MLP)}
        block |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
        found |= {f"model.layers.{n}.{name}": shape for name, shape in block.items()}
    return found | {"model.norm": (WIDTH,), "lm_head": (VOCABULARY, WIDTH)}


def parameters(layers):
    return sum(int(np.prod(shape)) for shape in shapes(layers).values())


def is_linear(key):
    return "_proj" in key or "lm_head" in key


def windows(layers, make_pool):
    """Every tensor is a different window on one pool of random numbers, so any size fits in memory."""
    found = shapes(layers)
    pool = make_pool(VOCABULARY * WIDTH + len(found))
    return {
        f"{name}.weight": pool[start : start + np.prod(shape)].reshape(shape)
        for start, (name, shape) in enumerate(found.items())
    }


def weights(layers, dtype, seed, scale):
    import ml_dtypes

    random, dtype = np.random.default_rng(seed), getattr(ml_dtypes, dtype, dtype)
    return windows(layers, lambda size: (random.standard_normal(size, dtype="float32") * scale).astype(dtype))


def build(framework, layers, dtype, device="cpu"):
    """A model with the checkpoint's keys, whose memory has been touched, as a trained or initialised one's has."""
    nn, is_torch = framework.nn, framework.__name__ == "torch"
    container = nn.Module if is_torch else nn.Layer
    if is_torch:
        framework.set_default_dtype(getattr(framework, dtype))
        linear, embedding, norm = (lambda o, i: nn.Linear(i, o, bias=False)), nn.Embedding, nn.RMSNorm
    else:
        framework.set_default_dtype(dtype)
        nn.initializer.set_global_initializer(nn.initializer.Constant(1.0))
        linear, embedding = (lambda o, i: nn.Linear(i, o, bias_attr=False)), nn.Embedding
        norm = lambda size: nn.LayerNorm(size, bias_attr=False)  # noqa: E731
    model = container()
    for name, shape in shapes(layers).items():
        *path, leaf = name.split(".")
        parent = model
        for part in path:
            if not hasattr(parent, part):
                setattr(parent, part, container())
            parent = getattr(parent, part)
        with framework.device("meta") if is_torch else framework.no_grad():
            setattr(parent, leaf, (linear if is_linear(name) else embedding if len(shape) == 2 else norm)(*shape))
    if is_torch:
        for parameter in model.to_empty(device=device).parameters():
            parameter.data.fill_(1)
    return model
