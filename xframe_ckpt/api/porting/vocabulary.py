"""What a layer's name says, in words that different codebases share."""

import re
from collections.abc import Collection, Set

_SYNONYMS = {
    "q": "query wq",
    "k": "key wk",
    "v": "value wv",
    "out": "output o wo",
    "attn": "attention att mha sa",
    "cross": "crossattention encdec",
    "norm": "layernorm ln bn normalization batchnorm rmsnorm",
    "linear": "dense fc proj projection",
    "mlp": "ffn ffw ff feedforward intermediate",
    "embed": "embedding embeddings emb embedder",
    "word": "words token tokens tok wte",
    "position": "pos positions wpe",
    "type": "types segment segments",
    "conv": "convolution",
    "shortcut": "downsample skip",
    "head": "classifier lm cls",
    "layer": "layers block blocks h",
    "up": "ups",
    "down": "downs",
    "pre": "before",
    "post": "after",
}
# These say what kind of layer it is, or that it is in a stack, and not which one it is.
_KINDS = {"linear", "conv", "norm", "w", "wi", "c", "to", "lin", "self", "final", "f"}
_STRUCTURE = {"layer", "model", "transformer", "backbone", "stage", "stages", "features", "net", "module"}
# Names with different words of one group are of different layers.
_OPPOSITES = (
    {"q", "k", "v", "out"},
    {"gate", "up", "down"},
    {"pre", "post"},
    {"attn", "mlp"},
    {"encoder", "decoder"},
    {"word", "position", "type"},
)
_WORDS = {synonym: word for word, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}
_PHRASES = {
    "input_layernorm": "pre attn norm",
    "feed_forward": "mlp",
    "token_type": "type",
    "encoder_attn": "cross attn",
    "multihead_attn": "cross attn",
    "layer_norm": "norm",
}
# By convention a block's norms are numbered as its parts run.
_NUMBERED_NORM = re.compile(r"(?<![^.])(norm|ln_?)([123])$")
_AFTER_ATTENTION = re.compile(r"post_(attention|attn)_(layer)?norm$")
_AROUND_MLP = [
    f"{when}_{mlp}_{norm}"
    for when in ("pre", "post")
    for mlp in ("feedforward", "mlp", "ffw")
    for norm in ("layernorm", "norm")
]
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
    parent = name[: name.rfind(".") + 1]
    if (numbered := _NUMBERED_NORM.search(text)) and f"{name[:-1]}4" not in names:
        parts = ("attn", "cross attn", "mlp") if f"{name[:-1]}3" in names else ("attn", "mlp")
        text += " " + parts[int(numbered[2]) - 1]
    if not any(parent + sibling in names for sibling in _AROUND_MLP):  # then this is the MLP's only norm
        text = _AFTER_ATTENTION.sub("pre mlp norm", text)
    text = re.sub(r"(?<=\d\.)output\.", "mlp.", text)  # BERT's
    text = re.sub(r"\Afc\Z", "head", text)
    for phrase, meaning in _PHRASES.items():
        text = text.replace(phrase, f" {meaning} ")
    return plain_words(text)


def plain_words(text: str) -> set[str]:
    return {_WORDS.get(word, word) for word in re.findall(r"[a-z]+", text.lower())}


def telling(words: Set[str]) -> Set[str]:
    """Those that say which layer it is."""
    return words - _KINDS - _STRUCTURE


def contradict(a: Set[str], b: Set[str]) -> bool:
    return any(a & group and b & group and not a & b & group for group in _OPPOSITES)
