"""What a layer's name says, in words that different codebases share."""

import re
from collections.abc import Collection, Set

_SYNONYMS = {
    "q": "query wq",
    "k": "key wk",
    "v": "value wv",
    "out": "output o wo",
    "attn": "attention att mha",
    "cross": "crossattention encdec",
    "norm": "layernorm ln bn normalization batchnorm rmsnorm",
    "linear": "dense fc proj projection",
    "mlp": "ffn ff feedforward intermediate",
    "embed": "embedding embeddings emb embedder",
    "word": "words token tokens tok wte",
    "position": "pos positions wpe",
    "conv": "convolution",
    "shortcut": "downsample skip",
    "head": "classifier lm cls",
    "layer": "layers block blocks h",
}
_WORDS = {synonym: word for word, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}
_PHRASES = {
    "input_layernorm": "attn norm",
    "post_attention_layernorm": "mlp norm",
    "feed_forward": "mlp",
    "token_type": "type",
    "encoder_attn": "cross attn",
    "multihead_attn": "cross attn",
    "layer_norm": "norm",
}
# By convention a block's norms are numbered as its parts run.
_NUMBERED_NORM = re.compile(r"(?<![a-z])(norm|ln_?)(\d)$")
_LEAVES = {
    "gamma": "weight",
    "scale": "weight",
    "_weight": "weight",
    "beta": "bias",
    "_mean": "running_mean",
    "_variance": "running_var",
}


def leaf_word(leaf: str) -> str:
    return _LEAVES.get(leaf, leaf)


def words(name: str, names: Collection[str]) -> set[str]:
    """`names` are all the layers of its model."""
    text = name.lower()
    if numbered := _NUMBERED_NORM.search(text):
        parts = ("attn", "cross attn", "mlp") if f"{name[:-1]}3" in names else ("attn", "mlp")
        text += " " + " ".join(parts[int(numbered[2]) - 1 :][:1] if numbered[2] != "0" else ())
    for phrase, meaning in _PHRASES.items():
        text = text.replace(phrase, f" {meaning} ")
    return {_WORDS.get(word, word) for word in re.findall(r"[a-z]+", text)}


def contradict(a: Set[str], b: Set[str]) -> bool:
    """Whether two names are of different projections of an attention layer."""
    ours, theirs = (words & {"q", "k", "v", "out"} for words in (a, b))
    return bool(ours and theirs and not ours & theirs)
