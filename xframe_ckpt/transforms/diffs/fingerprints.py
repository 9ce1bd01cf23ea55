"""Hashes of tensors, by which a diff knows its base and its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from xframe_ckpt.tensors import LazyTensor, executor, measures
from xframe_ckpt.tensors.gathered import Gatherer
from xframe_ckpt.tensors.leaves import one_for_each_file


@dataclass
class Fingerprints:
    """Reads each tensor once, however many links of a chain ask about it. A fingerprint has the dtype and shape."""

    gatherer: Gatherer | None = None  # for a base that is sharded across processes
    read: dict[LazyTensor, str] = field(default_factory=dict)
    # The fingerprints that diffs record for their results. A checksum vouches for the certain ones. None does for the
    # promised ones, so the chain's last link reads those tensors.
    certain: dict[LazyTensor, str] = field(default_factory=dict)
    promised: dict[LazyTensor, str] = field(default_factory=dict)

    def of(self, tensors: Mapping[str, LazyTensor]) -> dict[str, str]:
        found = {t: self.read.get(t) or self.certain.get(t) or self.promised.get(t, "") for t in tensors.values()}
        new = [tensor for tensor, known in found.items() if not known]
        for tensor in one_for_each_file(new):
            tensor.check()
        digests = (
            [self._gathered(self.gatherer, t) for t in new]
            if self.gatherer
            else executor.each(measures.fingerprint, new)
        )
        self.read |= {tensor: f"{tensor.dtype}{list(tensor.shape)}:{digest}" for tensor, digest in zip(new, digests)}
        return {key: found[tensor] or self.read[tensor] for key, tensor in tensors.items()}

    @staticmethod
    def _gathered(gatherer: Gatherer, tensor: LazyTensor) -> str:
        with gatherer.holding(tensor):
            return measures.fingerprint(tensor)
