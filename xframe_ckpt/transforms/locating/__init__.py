"""Finding each part in a checkpoint: a model's weights, their moving average, an optimizer's state.

Nothing here reads a tensor or runs a rule. Where two places fit and no name tells them apart, that is an error.
"""

from xframe_ckpt.transforms.locating.models import Wanted, locate, locate_all
from xframe_ckpt.transforms.locating.places import Location
from xframe_ckpt.transforms.locating.states import locate_state

__all__ = ["Location", "Wanted", "locate", "locate_all", "locate_state"]
