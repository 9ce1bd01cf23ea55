"""One small training run, which each trainer stops at step 10 and which then goes on to step 30."""

import numpy as np

STOP, END, RATE, DECAY = 10, 30, 2e-3, 0.1
# Sizes that two ranks cannot share equally, square weights, grouped KV heads and a tie.
SIZES = {
    "vocab_size": 17,
    "hidden_size": 8,
    "intermediate_size": 11,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def llama(seed=0):
    from tiny_models import transformers_model

    return transformers_model("llama", seed, **SIZES, tie_word_embeddings=True, pad_token_id=None).train()


def tokens(step):
    return np.random.default_rng(step).integers(17, size=(2, 8))


def loss(logits):
    return (logits - logits.detach().cos()).square().mean()


def groups(model):
    named = [(key, p) for key, p in model.named_parameters() if p.requires_grad]
    return [
        {"params": [p for key, p in named if "norm" not in key]},
        {"params": [p for key, p in named if "norm" in key], "weight_decay": 0.0},
    ]


def share_of_rate(step):
    return 1 - step / END


def torch_optimizer(model):
    from torch import optim

    optimizer = optim.AdamW(groups(model), RATE, weight_decay=DECAY)
    return optimizer, optim.lr_scheduler.LambdaLR(optimizer, share_of_rate)


def with_nadam():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 3)
    return model, torch.optim.NAdam([{"params": [model.weight]}, {"params": [model.bias], "betas": (0.5, 0.9)}])
