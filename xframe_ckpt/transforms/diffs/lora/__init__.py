"""LoRA adapters of peft, PaddleNLP and PaddleFormers: merged into a base, or moved as they are.

`settings` and `parts` read either library's files into peft's terms, so the other modules know one form.
"""

from xframe_ckpt.transforms.diffs.lora.merging import apply
from xframe_ckpt.transforms.diffs.lora.parts import check_not_lone_adapter, is_adapter
from xframe_ckpt.transforms.diffs.lora.ties import check_ties

__all__ = ["apply", "check_not_lone_adapter", "check_ties", "is_adapter"]
