"""What each of an adapter's keys is. A live LoRA model's keys are read in the same way."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from xframe_ckpt.base import DiffError, some
from xframe_ckpt.checkpoint import Checkpoint, Entry
from xframe_ckpt.tensors import LazyTensor
from xframe_ckpt.transforms.diffs.lora.settings import USE_ITS_LIBRARY, Settings
from xframe_ckpt.transforms.lazy_ops import transposed

PEFT_PREFIX = "base_model.model."
TOKENS, MAGNITUDE = "tokens", "magnitude_vector"

_PREFIX = re.compile(r"(?:.*?(?<![^.])base_model\.(?:_\w+\.)*model\.)+", re.S)
_PART = re.compile(
    r"(?P<module>.+)\.(?:lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"|token_adapter\.trainable_tokens_delta)(?:\.(?P<name>[^.]+))??(?:\.(?P<leaf>weight|bias))?",
    re.S,
)
_HOLDERS = re.compile(r"\.(?:base_layer|token_adapter)(?![^.])")
_FUSED = re.compile(r"(qkv|query_key_value|W_pack)[^.]*\Z")
_OF_AN_ADAPTER = re.compile(r"(?<![^./])(?:lora[_.]|lokr_|hada_[wt]|ia3_l|vera_lambda|trainable_tokens_delta)")


def is_adapter(checkpoint: Checkpoint) -> bool:
    return checkpoint.origin.adapter_config is not None


def check_not_lone_adapter(link: Checkpoint, base: Checkpoint) -> None:
    """Without its config an adapter would pass for more tensors, and its trained biases for differences."""
    if key := next((key for key in link if key not in base and _OF_AN_ADAPTER.search(key)), None):
        raise DiffError(
            f"{link.label} holds an adapter's weights ({key!r}), which need their adapter_config.json or "
            "lora_config.json. Give the folder that peft, PaddleNLP or PaddleFormers saved."
        )


def plain(name: str) -> str:
    """A key or a module's name as it was before the library wrapped its layers."""
    return _HOLDERS.sub("", name)


def adapter_names(keys: Collection[str]) -> set[str]:
    """peft's live keys name their adapter, as in "lora_A.default.weight"."""
    return {found["name"] for found in map(_PART.fullmatch, keys) if found and found["name"]}


class Keys(NamedTuple):
    layers: dict[str, dict[str, str]]  # by module and part. LoRAs on one module's parameters nest in "base_layer".
    whole: dict[str, str]  # by the base's name for each
    copies: set[str]  # those of `whole` whose keys say that they are copies
    originals: dict[str, str]  # what a copy was made from, which the layers that were tied to it still use

    @classmethod
    def of(cls, keys: Collection[str], adapter_name: str) -> "Keys":
        found = cls({}, {}, set(), {})
        for key in keys:
            name = key[prefix.end() :] if (prefix := _PREFIX.match(key)) else key
            if part := _PART.fullmatch(name):
                if part["name"] in (None, adapter_name):
                    kind = f"{part['part']}.bias" if part["leaf"] == "bias" else part["part"] or TOKENS
                    found.layers.setdefault(part["module"], {})[kind] = key
            elif ".modules_to_save." in name:
                module, _, rest = name.partition(".modules_to_save.")
                name = plain(f"{module}.{rest.removeprefix(f'{adapter_name}.')}")
                found.whole[name] = key
                found.copies.add(name)
            elif ".original_module." in name:
                found.originals[plain(name.replace(".original_module.", "."))] = key
            else:
                found.whole.setdefault(plain(name), key)
        return found


@dataclass(frozen=True)
class Adapter:
    """In peft's terms, whichever library saved it: A is [rank, in], and B is [out, rank]."""

    label: str
    settings: Settings
    layers: dict[str, dict[str, LazyTensor]]
    whole: dict[str, Entry]  # trained or resized tensors, which replace the base's. They are in the library's layout.
    copies: set[str]
    originals: dict[str, LazyTensor]
    keys: Keys  # where the source has each tensor

    @classmethod
    def of(cls, source: Checkpoint) -> "Adapter":
        settings, names = Settings.of(source), sorted(adapter_names(source))
        if len(names) > 1:
            raise DiffError(f"{source.label} holds several adapters: {some(names)}. Save each by itself.")
        keys = Keys.of(source, names[0] if names else "default")
        strange = [key for name, key in keys.whole.items() if _OF_AN_ADAPTER.search(name)]
        if settings.is_paddle:
            strange += [key for parts in keys.layers.values() for key in parts.values() if source[key].ndim != 2]
        if strange:
            raise DiffError(
                f"{source.label} has {strange[0]!r}, from a variant of LoRA that is not implemented. {USE_ITS_LIBRARY}"
            )
        if not (keys.layers or keys.whole):
            raise DiffError(f"{source.label} holds no tensors, so it would change nothing. Save the adapter again.")
        layers = {
            module: {
                part: transposed(source[key]) if settings.is_paddle else source[key] for part, key in parts.items()
            }
            for module, parts in keys.layers.items()
        }
        whole = {name: source.entries[key] for name, key in keys.whole.items()}
        originals = {name: source[key] for name, key in keys.originals.items()}
        copies = keys.copies | set(filter(settings.is_a_copy, whole))
        return cls(source.label, settings, layers, whole, copies, originals, keys)

    def targets(self, module: str) -> list[str]:
        """The keys that this module's LoRA may be for."""
        name = plain(module)
        return list(dict.fromkeys([*self.settings.parameters(name), f"{name}.weight", f"{name}.in_proj_weight"]))

    def check_not_fused(self) -> None:
        """For a job across frameworks, whose libraries may give one name to different orders of the heads."""
        if fused := [module for module in self.layers if _FUSED.search(module)]:
            raise DiffError(
                f"{self.label} adapts {some(fused, 3)}, whose queries, keys and values the other framework may order "
                "differently. Merge it into the base that it was trained on, and convert that with a recipe."
            )

    @property
    def names(self) -> list[str]:
        return [*(key for module in self.layers for key in self.targets(module)), *self.whole]
