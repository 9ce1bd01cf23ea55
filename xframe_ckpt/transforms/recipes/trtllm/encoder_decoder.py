"""Encoder-decoder models in TensorRT-LLM's names. It repeats some tensors and drops others."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from xframe_ckpt.base import RuleError, some
from xframe_ckpt.checkpoint import KEEP, OUT_IN, Change, Checkpoint, Entry, Kind, ShardSpec
from xframe_ckpt.checkpoint.tree import Placeholder
from xframe_ckpt.rules import heads as head_counts
from xframe_ckpt.tensors import LAZY
from xframe_ckpt.tensors.shards import joined
from xframe_ckpt.transforms.lazy_ops import constant, is_all_zeros

TYPES = ("t5", "blip2", "bart", "nmt", "pix2struct")

_TYPE_OF_CONFIG = {
    "t5": "t5",
    "mt5": "t5",
    "blip-2": "blip2",
    "bart": "bart",
    "mbart": "bart",
    "pix2struct": "pix2struct",
}
_POSITION_OFFSET = 2  # BART and fairseq number their first position 2
# Weights that may be left over: copies of the embedding or the head, and tables that the model does not read.
_SPARE = re.compile(r"\.(embed_tokens|embed_positions|lm_head|output_projection|relative_attention_bias)\.weight\Z")


class _Names(NamedTuple):
    """Where one type keeps a layer's parts. "{mlp}" is 1 in an encoder and 2 in a decoder."""

    layer: str
    projections: tuple[str, str, str, str]
    attentions: tuple[str, str]  # self and cross
    norms: tuple[str, str, str]  # self, cross and MLP
    mlp: Mapping[str, str]
    final_norm: str


_GATED = {"wi": "fc", "wi_0": "fc", "wi_1": "gate", "wo": "proj"}
_T5 = _Names(
    "block.{n}.layer.",
    ("q", "k", "v", "o"),
    ("0.SelfAttention", "1.EncDecAttention"),
    ("0.layer_norm", "1.layer_norm", "{mlp}.layer_norm"),
    {f"{{mlp}}.DenseReluDense.{old}": new for old, new in _GATED.items()},
    "final_layer_norm",
)
_BART = _Names(
    "layers.{n}.",
    ("q_proj", "k_proj", "v_proj", "out_proj"),
    ("self_attn", "encoder_attn"),
    ("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm"),
    {"fc1": "fc", "fc2": "proj"},
    "layer_norm",
)
_PIX2STRUCT = _Names(
    "layer.{n}.",
    ("query", "key", "value", "output"),
    ("self_attention.attention", "encoder_decoder_attention.attention"),
    ("self_attention.layer_norm", "encoder_decoder_attention.layer_norm", "mlp.layer_norm"),
    {f"mlp.DenseReluDense.{old}": new for old, new in _GATED.items()},
    "final_layer_norm",
)
_NAMES = {"t5": _T5, "blip2": _T5, "bart": _BART, "nmt": _BART, "pix2struct": _PIX2STRUCT}


def _fairseq_settings(source: Checkpoint) -> Mapping[str, Any]:
    extras = source.extras
    settings = extras["cfg"].get("model") if isinstance(extras.get("cfg"), dict) else extras.get("args")
    return settings.attributes if isinstance(settings, Placeholder) else settings if isinstance(settings, dict) else {}


def weights_of(source: Checkpoint) -> Checkpoint | None:
    """The encoder-decoder in `source`, with its settings as the config and its type among them."""
    stated, settings = source.config.get("model_type"), _fairseq_settings(source)
    kind = "nmt" if "encoder_attention_heads" in settings or stated == "nmt" else _TYPE_OF_CONFIG.get(str(stated))
    if kind is None:
        return None
    text = source.config.get("text_config")
    config = {**source.config, **settings, **(text if isinstance(text, dict) else {}), "model_type": kind}
    if stated == "mt5":  # whatever its config says of ties
        config["scale_decoder_outputs"] = False
    prefix = next(
        (p for p in ("language_model.", "model/", "model.") if any(k.startswith(p + "decoder.") for k in source)), ""
    )
    heads = {key: entry for key, entry in source.entries.items() if key in ("lm_head.weight", "final_logits_bias")}
    part = source.select(prefix)
    entries = {key: entry.but(sources=(prefix + key,)) for key, entry in part.entries.items()}
    if old_head := entries.pop("decoder.embed_out", None):  # older fairseq's
        entries["decoder.output_projection.weight"] = old_head.with_axes(OUT_IN, Kind.RECIPE, "trtllm")
    return part.with_entries(entries | heads, config=config, skeleton={})


def converted(source: Checkpoint) -> Checkpoint:
    """Keys start with "encoder/" or "decoder/". `source` comes from `weights_of`, in torch's layout."""
    kind = source.config["model_type"]
    components = ("decoder",) if kind == "pix2struct" else ("encoder", "decoder")
    entries = {f"{name}/{key}": entry for name in components for key, entry in _Component(source, name).entries.items()}
    _check_all_taken(source, entries, components)
    bias = source.get("final_logits_bias")
    if bias is not None and not is_all_zeros(bias):
        source = source.noting(
            "final_logits_bias is not zero, and TensorRT-LLM's model has none, so its logits will differ by that bias."
        )
    return source.with_entries(entries, folder=None)


def _check_all_taken(source: Checkpoint, taken: Mapping[str, Entry], components: tuple[str, ...]) -> None:
    """A variant with one more layer, such as an extra norm or an adapter, would build and compute something else."""
    used = {key for entry in taken.values() for key in entry.sources}
    own = (key for key in source if key.partition(".")[0] in components and key.endswith((".weight", ".bias")))
    if left := [
        key for key in own if used.isdisjoint(source.entries[key].sources or (key,)) and not _SPARE.search(key)
    ]:
        raise RuleError(
            f"TensorRT-LLM's model has no counterpart for {some(left)} of {source.label}. "
            "If your model does not use them, remove them with a Drop rule.",
            keys=left,
        )


class _Component:
    def __init__(self, source: Checkpoint, name: str) -> None:
        self._source, self._name, self._kind = source, name, source.config["model_type"]
        self._names, self._heads = _NAMES[self._kind], _head_count(source.config, name)
        self.entries: dict[str, Entry] = {}
        self._embed()
        numbers = (re.match(rf"{name}\.(?:block|layers?)\.(\d{{1,4}})\.", key) for key in source)
        for number in range(1 + max((int(found[1]) for found in numbers if found), default=0)):
            self._layer(number)
        self._copy(f"{name}.{self._names.final_norm}", "transformer.ln_f", needed=self._names is not _BART)
        if name == "decoder":
            heads = ("lm_head", "decoder.lm_head", "decoder.output_projection", "shared", "decoder.embed_tokens")
            self.entries["lm_head.weight"] = replace(self._first(heads), cut=ShardSpec("vocabulary", 0))
            if self._names is not _BART:
                self.entries["rel_attn_table"] = self._relative_table()

    def _first(self, layers: tuple[str, ...]) -> Entry:
        key = next((f"{layer}.weight" for layer in layers if f"{layer}.weight" in self._source), None)
        if key is None:
            raise RuleError(
                f"{self._source.label} is not a whole {self._kind} encoder-decoder: it lacks {some(layers)}."
            )
        return replace(self._source.entries[key], sources=self._sources(key), cut=ShardSpec("replicated"), tie=None)

    def _sources(self, *keys: str) -> tuple[str, ...]:
        return tuple(source for key in keys for source in self._source.entries[key].sources or (key,))

    def _copy(self, old: str, new: str, cut: ShardSpec | None = None, *, needed: bool = True) -> None:
        if needed or f"{old}.weight" in self._source:
            self.entries[f"{new}.weight"] = replace(self._first((old,)), cut=cut or ShardSpec("replicated"))
        if bias := self._source.entries.get(f"{old}.bias"):
            follows = cut if cut and cut.axis == 0 else ShardSpec("replicated")
            self.entries[f"{new}.bias"] = replace(bias, sources=self._sources(f"{old}.bias"), cut=follows)

    def _embed(self) -> None:
        words = self.entries["transformer.vocab_embedding.weight"] = self._first(
            (f"{self._name}.embed_tokens", "shared")
        )
        self._copy(f"{self._name}.layernorm_embedding", "transformer.ln_embed", needed=False)
        if self._names is not _BART or self._source.config.get("no_token_positional_embeddings"):
            return
        if self._kind == "nmt" and f"{self._name}.embed_positions.weight" not in self._source:
            table = _sinusoids(most_positions(self._source.config), words.shape[1])
            positions = Entry(LAZY.cast(constant(table), words.tensor.dtype), KEEP, history=("computed",))
        else:
            positions = self._first((f"{self._name}.embed_positions",))
        rest = LAZY.take(positions.tensor, range(_POSITION_OFFSET, positions.shape[0]), 0)
        self.entries["transformer.position_embedding.weight"] = positions.after("first two rows removed", rest)

    def _layer(self, number: int) -> None:
        names, is_decoder = self._names, self._name == "decoder"
        old, new = f"{self._name}.{names.layer.format(n=number)}", f"transformer.layers.{number}."
        attentions = ("self_attention", "cross_attention") if is_decoder else ("attention",)
        for attention, theirs, norm in zip(names.attentions, attentions, names.norms):
            self._fuse([f"{old}{attention}.{part}" for part in names.projections[:3]], f"{new}{theirs}.qkv")
            self._copy(f"{old}{attention}.{names.projections[3]}", f"{new}{theirs}.dense", ShardSpec("row", 1))
            self._copy(old + norm, f"{new}{theirs}_layernorm")
        self._copy(old + names.norms[2].format(mlp=1 + is_decoder), f"{new}mlp_layernorm")
        for part, theirs in names.mlp.items():
            cut = ShardSpec("row", 1) if theirs == "proj" else ShardSpec("column", 0)
            self._copy(old + part.format(mlp=1 + is_decoder), f"{new}mlp.{theirs}", cut, needed=theirs == "proj")
        if names is not _BART:
            self.entries[f"{new}{attentions[0]}.rel_attn_table"] = self._relative_table()

    def _fuse(self, layers: list[str], new: str) -> None:
        first = self._first((layers[0],))
        for leaf in ("weight", "bias"):
            if (keys := [f"{layer}.{leaf}" for layer in layers])[0] in self._source:
                self.entries[f"{new}.{leaf}"] = Entry(
                    joined([self._source[key] for key in keys], 0),
                    first.axes if leaf == "weight" else None,
                    cut=ShardSpec("qkv_concat", 0, self._heads, self._heads),
                    sources=self._sources(*keys),
                    history=("fused",),
                    changes=Change.FUSED,
                )

    def _relative_table(self) -> Entry:
        """The first layer's, which serves them all."""
        first = f"{self._name}.{self._names.layer.format(n=0)}{self._names.attentions[0]}.relative_attention_bias"
        return replace(self._first((first,)).transposed(), cut=ShardSpec("column", 0))


def _head_count(config: Mapping[str, Any], component: str) -> int:
    heads = head_counts.number(config, (f"{component}_attention_heads", "num_heads"))
    if heads is None:
        raise RuleError(f"The config does not give the {component}'s number of attention heads.")
    return heads


def most_positions(config: Mapping[str, Any]) -> int:
    return head_counts.number(config, ("max_source_positions", "max_position_embeddings")) or 1024


def _sinusoids(positions: int, width: int) -> Any:
    """fairseq's table, which its checkpoints leave out: all the sines, then all the cosines."""
    rates = np.exp(np.arange(width // 2) * -math.log(10000) / (width // 2 - 1))
    angles = np.outer(np.arange(positions + _POSITION_OFFSET), rates)
    return np.hstack([np.sin(angles), np.cos(angles), np.zeros((len(angles), width % 2))]).astype(np.float32)
