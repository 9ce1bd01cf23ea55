"""How two models' configs differ: for a diff to record and apply, and for an average to check."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from xframe_ckpt.base import MismatchError, some
from xframe_ckpt.checkpoint import Checkpoint, Format
from xframe_ckpt.checkpoint.companions import QUANTIZATION
from xframe_ckpt.tensors import dtypes

# These say how a model was stored, and not what it is. A diff has its own record of the quantization.
_OF_THE_FILE = re.compile(rf"_.*|\w+_version|tensor_parallel_(degree|rank)|{QUANTIZATION}")
_HARMLESS = re.compile(r"(torch_)?dtype|use_cache|architectures|initializer_range|\w*(dropout|pdrop)\w*")
_DECISIVE = re.compile(r"\w*(heads|n_head|head_dim|hidden_act|activation|activation_function)")
_ALIASES = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh", "gelu_python": "gelu"}
# What every live transformers model states, and its folder leaves out.
_DEFAULTS: dict[str, Any] = {
    "return_dict": True,
    "output_hidden_states": False,
    "output_attentions": False,
    "chunk_size_feed_forward": 0,
    "is_encoder_decoder": False,
    "id2label": {"0": "LABEL_0", "1": "LABEL_1"},
    "label2id": {"LABEL_0": 0, "LABEL_1": 1},
    "problem_type": None,
    "architectures": None,
    "dtype": None,
}


def between(base: Checkpoint, tuned: Checkpoint) -> dict[str, Any] | None:
    """The fields to set and to remove, as JSON. None if there are none, or no two configs of one kind."""
    if not (base.config and tuned.config) or base.config_name != tuned.config_name:
        return None
    old, new = _stated(base), _stated(tuned)
    names = [name for name in _differing(old, new) if name in new or name not in ("architectures", "dtype")]
    changed, removed = {name: new[name] for name in names if name in new}, [name for name in names if name not in new]
    return {"file": tuned.config_name, "set": changed, "remove": removed} if names else None


def applied(result: Checkpoint, changes: Mapping[str, Any]) -> Checkpoint:
    """`result` with the config that `between` has recorded, or else with a note of what to change."""
    changed, removed = dict(changes["set"]), list(changes["remove"])
    if not result.config or result.config_name != changes["file"]:
        names = [name for name in (*changed, *removed) if name != "architectures"]
        note = (
            f"The tuned model's config differs from its base's in {some(names, 12)}. This base has no "
            f"{changes['file']} to update, so make those changes yourself."
        )
        return result.noting(*[note] * bool(names))
    if "dtype" in changed and "torch_dtype" in result.config:
        changed["torch_dtype"] = changed["dtype"]
    config = {name: value for name, value in result.config.items() if name not in removed} | changed
    names = _differing(_plain(result.config), _plain(config))
    if _is_live(result):
        names = [name for name in names if name not in ("architectures", "dtype")]
        note = (
            f"The tuned model's config differs in {some(names, 12)}. A live model keeps its own config, so build the "
            "model again with the tuned one."
        )
    else:
        note = f"Changed {some(names, 12)} in the config, as the tuned model has them."
    return replace(result, config=config).noting(*[note] * bool(names))


def check_alike(models: Sequence[Checkpoint]) -> list[str]:
    """Refuse models whose weights mean different things. Returns a note of the other fields that they disagree on."""
    seen: dict[tuple[str, ...], tuple[Any, str]] = {}
    others = {}
    for model in models:
        for path, value in _fields(_plain(model.config)):
            first, label = seen.setdefault(path, (value, model.label))
            if _HARMLESS.fullmatch(path[-1]) or _ALIASES.get(str(first), first) == _ALIASES.get(str(value), value):
                continue
            if _DECISIVE.fullmatch(path[-1]) and None not in (first, value):
                raise MismatchError(
                    f"{'.'.join(path)} is {first!r} in the config of {label}, but {value!r} in that of {model.label}. "
                    "Their weights mean different things, so they cannot be averaged."
                )
            others[path[0] if path[0] in _DEFAULTS else ".".join(path)] = True
    return [f"The sources' configs differ in {some(list(others), 12)}. Kept the first source's."] * bool(others)


def _is_live(model: Checkpoint) -> bool:
    return model.origin.format is Format.MEMORY


def _stated(model: Checkpoint) -> dict[str, Any]:
    """The config as a folder of the model would have it."""
    config = _plain(model.config)
    if "torch_dtype" in config:
        config.setdefault("dtype", config.pop("torch_dtype"))
    if _is_live(model) and "dtype" in config:  # casting a model does not change its config
        floats = (t.dtype for t in model.values() if dtypes.kind(t.dtype) == "float" and dtypes.itemsize(t.dtype) > 1)
        config["dtype"] = next(floats, None)
    return {name: value for name, value in config.items() if value or name not in ("architectures", "dtype")}


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in config.items() if not _OF_THE_FILE.fullmatch(str(name))}
    return dict(json.loads(json.dumps(own, default=_storable, skipkeys=True)))


def _storable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value).removeprefix("torch.")


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    def differs(name: str) -> bool:
        a, b = (config.get(name, _DEFAULTS.get(name, ...)) for config in (old, new))
        return bool(_differing(a, b) if isinstance(a, dict) and isinstance(b, dict) else a != b)

    return [name for name in {**old, **new} if not _OF_THE_FILE.fullmatch(name) and differs(name)]


def _fields(config: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in config.items():
        if not _OF_THE_FILE.fullmatch(name):
            yield from _fields(value, (*path, name)) if isinstance(value, dict) else [((*path, name), value)]
