"""Every architecture of transformers, diffusers and timm, built small or on the meta device."""

import contextlib
import copy
import functools
import importlib
import inspect
import re
import signal
import sys
import types
import warnings

import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

MOST_VALUES = 30_000_000
HEADS, KV_HEADS, TOWER_HEADS, WORDS, WIDTH = 8, 2, 4, 200, 64
# By a pattern for a config's field. Sizes differ, so that no two axes can be taken for each other.
_SIZES = {
    r".*vocab_size.*|n_words": WORDS,
    r".*(key_value|kv)_heads": KV_HEADS,
    r"decoder_.*heads": TOWER_HEADS,
    r".*attention_heads|n_heads?|.*num_heads": HEADS,
    r"qk_head_dim": 32,
    r".*head_dim|d_kv|d_head|kv_channels|head_size": 16,
    r"rotary_dim|block_size": 4,
    r".*(moe|expert).*(intermediate|ffn).*": 48,
    r".*intermediate_size.*|.*ffn_dim|d_ff|n_inner|d_inner|.*ffn_hidden_size|dim_feedforward|mlp_dim|dff": 96,
    r".*_lora_rank": 24,
    r".*hidden_size|d_model|n_embd|.*embed_dim|dim|hidden_dim|emb_dim|embedding_size|projection_dim": WIDTH,
    r"max_position_embeddings|n_positions|max_(source|target)_positions|n_ctx": 80,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 6,
    r"num_experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group": 1,
}
_UNSET_BY_DEFAULT = ("num_experts_per_tok", "shared_intermediate_size")  # though published models have them
_DEPTH = re.compile(r".*num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|depth")
_LANGUAGE_MODEL = ("text_config", "llm_config", "language_config", "thinker_config")


def quiet():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)


@contextlib.contextmanager
def attempt(seconds=20):
    """Many classes need a package that is absent, or refuse a small config. The callers go on without them."""

    def give_up(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        with contextlib.suppress(Exception):
            yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


@functools.cache
def config_classes():
    """By model type, with the towers' types, which AutoConfig may not list."""
    found, waiting = {}, []
    for kind in CONFIG_MAPPING:
        with attempt():
            waiting.append((kind, CONFIG_MAPPING[kind]))
    for kind, config_class in waiting:
        if kind and kind not in found:
            found[kind] = config_class
            waiting += [(getattr(part, "model_type", ""), part) for part in config_class.sub_configs.values()]
    return dict(sorted(found.items()))


def modeling_module(config_class):
    return importlib.import_module(config_class.__module__.replace(".configuration_", ".modeling_"))


def model_classes(config_class):
    """Those that take this config, with the one for text generation first, and then the one without a head."""
    module = modeling_module(config_class)
    found = [
        value
        for name, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, transformers.PreTrainedModel)
        if value.__module__ == module.__name__ and value.config_class is config_class and "PreTrained" not in name
    ]
    endings = ("ForConditionalGeneration", "ForCausalLM", "LMHeadModel", "ForMaskedLM", "Model", "")
    return sorted(found, key=lambda each: [each.__name__.endswith(ending) for ending in endings].index(True))


def small(config, *, depth=None, kv_heads=KV_HEADS, heads=HEADS, is_square=False, **changes):
    """A copy with small sizes. It keeps its depth unless told, since layers of one model may be of several kinds."""
    return type(config)(**_small_fields(config, depth, kv_heads, heads, is_square, changes))


def _small_fields(config, depth, kv_heads, heads, is_square, changes):
    fields, stated = {}, config.to_dict()
    for name, value in stated.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(
            part := getattr(config, name, None) if type(value) is dict else None, transformers.PreTrainedConfig
        ):
            own_heads = heads if name in _LANGUAGE_MODEL else TOWER_HEADS
            derived = {key: item for key, item in value.items() if key not in ("layer_types", "mlp_layer_types")}
            own = _small_fields(part, depth, kv_heads, own_heads, is_square, changes)
            fields[name] = {**(derived if depth else value), **own}
        elif name in changes:
            fields[name] = changes[name]
        elif size == KV_HEADS and "heads" in name and type(value) is not list:
            fields[name] = kv_heads or heads
        elif name == "head_dim" and (is_square or value is None):
            fields[name] = WIDTH // heads
        elif (type(value) is int and size and value > 0) or (name in _UNSET_BY_DEFAULT and not value):
            fields[name] = heads if size == HEADS else size
        elif type(value) is int and depth and _DEPTH.fullmatch(name):
            fields[name] = min(value, depth)
        elif re.fullmatch(r".*token_(id|index)|pad_index", name) and value is not None:
            fields[name] = value if type(value) is int and value < WORDS else 1
        elif name in ("hidden_sizes", "conv_dim", "embed_dims", "tdnn_dim") and isinstance(value, list | tuple):
            fields[name] = [max(8, each // 64 * 8) for each in value]
    return fields


def on_meta(model_class, config):
    with torch.device("meta"), no_init_weights():
        return model_class(copy.deepcopy(config))


def with_random_values(model_class, config):
    _check_small(on_meta(model_class, config))
    torch.manual_seed(0)
    with no_init_weights():
        model = model_class(copy.deepcopy(config))
    model.tie_weights()
    return randomized(model)


def _check_small(model):
    if sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers())) > MOST_VALUES:
        raise OverflowError("too large")


def small_diffusers_model(model_class):
    options = {}
    for name, parameter in inspect.signature(model_class).parameters.items():
        if re.fullmatch(r"num_.*(layers|heads)", name) and type(parameter.default) is int:
            options[name] = min(parameter.default, 2)
        elif name.endswith("block_out_channels") and isinstance(parameter.default, tuple):
            options[name] = (32,) * len(parameter.default)
    with torch.device("meta"):
        _check_small(model_class(**options))
    return randomized(model_class(**options))


def randomized(model):
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.normal_(0.5 if tensor.ndim < 2 else 0, 0.1)
    return model.eval()


@functools.cache
def import_timm():
    """timm imports torchvision, which has no build for the CPU build of torch, but makes its models without it."""

    class Absent(types.ModuleType):
        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (torch.nn.Module,), {})

    parts = ("", ".ops", ".ops.misc")
    absent = {f"torchvision{part}": Absent("torchvision") for part in parts if "timm" not in sys.modules}
    sys.modules.update(absent)
    sys.modules.setdefault("timm.data", data := types.ModuleType("timm.data"))
    data.__getattr__ = lambda name: (0.5, 0.5, 0.5) if name.isupper() else Absent("").__getattr__(name)
    try:
        return importlib.import_module("timm")
    finally:
        for name in absent:  # transformers must not take it for the real one
            del sys.modules[name]


@functools.cache
def diffusers_classes():
    diffusers = importlib.import_module("diffusers")
    found = {}
    for name in dir(diffusers.models):
        with attempt():
            if issubclass(value := getattr(diffusers.models, name), diffusers.ModelMixin):
                found[name] = value
    return found
