"""Why we believe that a weight's axes are what we say. Code tests the kind; only reports use the sentence."""

from enum import IntEnum, auto
from typing import NamedTuple


class Kind(IntEnum):
    """From the weakest to the strongest."""

    CONTESTED = auto()  # the axes are unknown, and the default of the layout must not stand in for them
    RESHAPED = auto()
    GUESS = auto()
    AGREEMENT = auto()
    DEFAULT = auto()
    SHAPE = auto()
    NAME = auto()
    FAMILY = auto()
    CLASS = auto()
    NAME_TABLE = auto()
    BIAS = auto()
    RECIPE = auto()
    RECORD = auto()
    KERNEL = auto()
    STACK = auto()
    TIE = auto()
    PROGRAM = auto()
    LAYER = auto()
    USER = auto()


_SENTENCES = {
    Kind.CONTESTED: "nothing, because {}",
    Kind.RESHAPED: "a reshape, which lost its role",
    Kind.GUESS: "a guess from its name",
    Kind.AGREEMENT: "its bias, and the file's other Linears",
    Kind.STACK: "the tensors that it was stacked from",
    Kind.DEFAULT: "the default of the {} layout",
    Kind.SHAPE: "the destination's shape",
    Kind.NAME: "its name, which a built-in layer gives",
    Kind.FAMILY: "the {} family",
    Kind.CLASS: "the architecture {}",
    Kind.NAME_TABLE: "Paddle's name table",
    Kind.BIAS: "its bias's length",
    Kind.RECIPE: "the {} recipe",
    Kind.RECORD: "the xframe metadata in the file",
    Kind.KERNEL: "a convolution's order, outputs first",
    Kind.TIE: "its tie to an embedding",
    Kind.PROGRAM: "its use in the program",
    Kind.LAYER: "its layer, {}",
    Kind.USER: "the role that you gave",
}


class Evidence(NamedTuple):
    kind: Kind
    detail: str = ""  # the family, class or layer; for a guess, the layout that it was converted from

    def __str__(self) -> str:
        return _SENTENCES[self.kind].format(self.detail)

    def once_saved(self) -> "Evidence":
        """Saving makes nothing stronger, so a guess stays a guess. What was stronger is now only what a file says."""
        return self if self.kind < Kind.RECORD else Evidence(Kind.RECORD)


UNKNOWN_LAYOUT = Evidence(Kind.CONTESTED, "it comes from a source that does not say its layout")
