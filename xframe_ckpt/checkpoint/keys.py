"""What a key's segments mean, in any model."""

import re

EXTRA_STATE = "_extra_state"  # torch's key for whatever else a layer wants saved, of any type

# The tensors that hold a layer's weight, by how their keys end.
WEIGHT = re.compile(r"(?<![^./])(parametrizations\.weight\.original1?|weight(_v|_orig)?)\Z")

_WRAPPER = re.compile(r"(?<![^./])(?:module|_orig_mod|_layers|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def parent(key: str) -> str:
    """The key up to and including its last separator."""
    return key[: max(key.rfind("."), key.rfind("/")) + 1]


def container(key: str) -> str:
    """The prefix of the dict or list that holds the key."""
    return key[: key.rfind("/") + 1]


def unwrapped(key: str) -> str:
    """The key without the segments that wrappers such as DataParallel and torch.compile put in, at any depth."""
    return _WRAPPER.sub("", key)
