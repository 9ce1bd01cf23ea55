"""A small Llama in Paddle, with Hugging Face's key names.

    python examples/paddle_llama.py

loads SmolLM2's PyTorch weights straight into it and continues a sentence. Needs paddlepaddle, huggingface_hub
and tokenizers.
"""

import json

import paddle
from paddle import nn

import xframe_ckpt as xc


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias_attr=False)


class RMSNorm(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.weight = self.create_parameter([config["hidden_size"]])
        self.epsilon = config["rms_norm_eps"]

    def forward(self, x):
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.epsilon) * self.weight


class Attention(nn.Layer):
    def __init__(self, config):
        super().__init__()
        width, self.heads, self.kv_heads = (
            config["hidden_size"],
            config["num_attention_heads"],
            config["num_key_value_heads"],
        )
        self.head_size, self.theta = config.get("head_dim") or width // self.heads, config["rope_theta"]
        self.q_proj = linear(width, self.heads * self.head_size)
        self.k_proj = linear(width, self.kv_heads * self.head_size)
        self.v_proj = linear(width, self.kv_heads * self.head_size)
        self.o_proj = linear(self.heads * self.head_size, width)

    def by_head(self, x):
        x = x.reshape([0, 0, -1, self.head_size]).transpose([0, 2, 1, 3])
        return x.repeat_interleave(self.heads // x.shape[1], axis=1)

    def rotated(self, x):
        frequencies = self.theta ** -(paddle.arange(0, self.head_size, 2, dtype="float32") / self.head_size)
        angles = paddle.outer(paddle.arange(x.shape[2], dtype="float32"), frequencies).tile([1, 2])
        first, second = x.chunk(2, axis=-1)
        return x * angles.cos() + paddle.concat([-second, first], axis=-1) * angles.sin()

    def forward(self, x):
        q, k, v = (self.by_head(projection(x)) for projection in (self.q_proj, self.k_proj, self.v_proj))
        scores = paddle.matmul(self.rotated(q), self.rotated(k), transpose_y=True) / self.head_size**0.5
        future = paddle.full(scores.shape[-2:], float("-inf")).triu(1)
        mixed = nn.functional.softmax(scores + future) @ v
        return self.o_proj(mixed.transpose([0, 2, 1, 3]).flatten(2))


class MLP(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.gate_proj = linear(config["hidden_size"], config["intermediate_size"])
        self.up_proj = linear(config["hidden_size"], config["intermediate_size"])
        self.down_proj = linear(config["intermediate_size"], config["hidden_size"])

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.input_layernorm, self.self_attn = RMSNorm(config), Attention(config)
        self.post_attention_layernorm, self.mlp = RMSNorm(config), MLP(config)

    def forward(self, x):
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Layer):
    """The output head is the embedding."""

    def __init__(self, config):
        super().__init__()
        self.model = nn.Layer()
        self.model.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.model.layers = nn.Sequential(*(Block(config) for _ in range(config["num_hidden_layers"])))
        self.model.norm = RMSNorm(config)

    def forward(self, tokens):
        hidden = self.model.norm(self.model.layers(self.model.embed_tokens(tokens)))
        return paddle.matmul(hidden, self.model.embed_tokens.weight, transpose_y=True)


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    with open(hf_hub_download(name, "config.json")) as file, paddle.LazyGuard():
        model = Llama(json.load(file))
    print(xc.load(model, f"hf://{name}"))

    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokens = tokenizer.encode("The capital of France is").ids
    with paddle.no_grad():
        for _ in range(4):
            tokens.append(int(model(paddle.to_tensor([tokens]))[0, -1].argmax()))
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
