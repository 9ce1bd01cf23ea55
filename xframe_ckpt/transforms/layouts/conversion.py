"""The layout step: transposes a matrix exactly where its source's role and its destination's differ."""

from dataclasses import replace

from xframe_ckpt.base.errors import LayoutError
from xframe_ckpt.checkpoint import KEEP, OUT_IN, Checkpoint, Entry, Was
from xframe_ckpt.checkpoint.entry import FLIPPED, LINEAR_ROLE
from xframe_ckpt.rules.single import RESHAPED_LINEAR
from xframe_ckpt.rules.table import Table
from xframe_ckpt.tensors.leaves import Unshaped
from xframe_ckpt.transforms.layouts import builtin_layers as spellings
from xframe_ckpt.transforms.layouts import weight_norm
from xframe_ckpt.transforms.layouts.attention import respell_attention
from xframe_ckpt.transforms.layouts.recurrent import respell_recurrent
from xframe_ckpt.transforms.roles import families
from xframe_ckpt.transforms.roles import inference as evidence
from xframe_ckpt.transforms.roles import unknown as unsettled
from xframe_ckpt.transforms.roles.names import NAME_TABLE
from xframe_ckpt.transforms.roles.unknown import Ways
from xframe_ckpt.transforms.target import Aim

_BY_SHAPE = "the destination's shape"

Decision = tuple[Entry, bool]  # the entry with its role, and whether to transpose it


def layout_step(
    checkpoint: Checkpoint, aim: Aim, *, guess: bool = False, ways: Ways = unsettled.ALL_WAYS
) -> Checkpoint:
    """`checkpoint` has been through `with_evidence`."""
    table = Table(checkpoint)
    for respell in (spellings.respell_norms, spellings.respell_parametrized, respell_attention, respell_recurrent):
        respell(table, aim)
    spellings.reshape_flattened(table, aim)

    respelled = table.checkpoint()
    _check_reshaped(respelled, aim)
    decider = _Decider(respelled, aim)
    decisions = {key: decider.decide(key, entry) for key, entry in decider.matrices.items()}
    open_keys = [key for key, decision in decisions.items() if decision is None]
    if open_keys and not guess:
        raise unsettled.refusal(respelled, open_keys, aim.entries, decider.likely_role, ways)
    before = dict(table.entries)
    for key, decision in decisions.items():
        entry, transpose = decision or decider.guess(key)
        before[key] = entry
        if entry.is_linear and checkpoint.layout != aim.layout:
            entry = replace(entry, home={**entry.home, "role": entry.role})
        table.put(key, {key: entry.transposed() if transpose else entry})
    notes = weight_norm.follow_directions(table, aim, before)
    if open_keys:
        notes.append(unsettled.guess_note(open_keys))
    return replace(table.checkpoint(), layout=aim.layout).noting(*notes)


def _check_reshaped(source: Checkpoint, aim: Aim) -> None:
    """A linear weight that a rule has reshaped, on either side, is past transposing."""
    for key, entry in source.entries.items():
        wanted = aim.entries.get(key)
        if wanted and wanted.reason == RESHAPED_LINEAR and source.layout not in (None, aim.layout):
            raise LayoutError(
                f"The model's attached rules reshape the linear weight {key!r}, so it cannot change layouts. Load from "
                "the source's own names inside xc.suspended, or with layout='same' if both store the same values."
            )
        if len(entry.shape) == 2 or entry.turned or not (entry.is_linear or (wanted and wanted.is_linear)):
            continue
        have = entry.role or (
            wanted.role if wanted and source.layout == aim.layout else LINEAR_ROLE.get(source.layout or "")
        )
        want = wanted.role if wanted and wanted.is_linear else OUT_IN if wanted and wanted.layer == "conv" else None
        if None not in (have, want) and have != want:
            raise LayoutError(
                f"{key!r} is a {have} weight that a rule reshapes, and its destination needs {want}. "
                "Put a Transpose rule before the Reshape."
            )


class _Decider:
    def __init__(self, source: Checkpoint, aim: Aim) -> None:
        self._source, self._aim = source, aim
        self._same_layout = source.layout == aim.layout
        self._families = families.recognise(source)
        self._embeddings = {entry.tensor for entry in aim.entries.values() if entry.role == KEEP}
        self.matrices = {
            key: entry for key, entry in source.entries.items() if evidence.is_matrix(key, entry) and not entry.turned
        }
        doubtful = {key: entry for key, entry in self.matrices.items() if self._is_doubtful(key, entry)}
        self._doubtful_votes = {self._by_shape(entry, aim.entries[key]) for key, entry in doubtful.items()} - {None}
        shown = {self._against_default(key, entry) for key, entry in self.matrices.items()} - {None}
        self._default_holds = not shown
        self.likely_role = (shown.pop() if len(shown) == 1 else None) or LINEAR_ROLE.get(source.layout or "", OUT_IN)

    def decide(self, key: str, entry: Entry) -> Decision | None:
        wanted = self._aim.entries.get(key)
        if wanted is not None:
            return self._for_model(key, entry, wanted)
        if self._aim.is_model or self._same_layout or entry.role == KEEP:
            return entry, False
        return (entry, entry.role != self._default_role(key, entry)) if entry.role else None

    def guess(self, key: str) -> Decision:
        entry = replace(
            self.matrices[key],
            role=unsettled.proposal(key, self.likely_role, self._aim.entries.get(key)),
            reason=evidence.STATED,
        )
        _, transpose = self.decide(key, entry) or (entry, False)
        return replace(entry, reason=unsettled.GUESSED), transpose

    def _default_role(self, key: str, entry: Entry) -> str | None:
        """How a file in the aim's layout should store a linear weight."""
        claimed = (family.role(kind, self._aim.layout) for family in self._families if (kind := family.kind(key)))
        known = (entry.home.get("role"), *claimed, LINEAR_ROLE.get(self._aim.layout or ""))
        return next((role for role in known if role not in (None, KEEP)), None)

    def _for_model(self, key: str, entry: Entry, wanted: Entry) -> Decision | None:
        is_embedding = entry.layer == "embedding" or Was.TIED in entry.was
        if entry.role == KEEP and is_embedding and wanted.is_linear and entry.reason != evidence.STATED:
            entry = replace(entry, role=OUT_IN, reason="its tie to an embedding")  # as an output head, it is [out, in]
        if KEEP in (entry.role, wanted.role) or not (wanted.role or len(wanted.shape) == 2):
            return replace(entry, role=entry.role or KEEP, reason=entry.reason or wanted.reason), False
        if self._is_doubtful(key, entry):
            fits = self._by_shape(entry, wanted)
            votes = self._doubtful_votes if fits is None else {fits}
            return (replace(entry, reason=_BY_SHAPE), bool(next(iter(votes)))) if len(votes) == 1 else None
        if wanted.role is None:  # a custom layer's
            if self._same_layout:
                return entry, False
            if (fits := self._by_shape(entry, wanted)) is not None:
                return replace(entry, reason=_BY_SHAPE), fits
            if entry.reason == evidence.STATED:
                return entry, entry.role != LINEAR_ROLE.get(self._aim.layout or "")
            return None if entry.shape == wanted.shape else (entry, False)
        if entry.role is None:
            role = self._default_for(entry, wanted)
            if role is None:
                could_fit = entry.shape in (wanted.shape, wanted.shape[::-1]) or isinstance(wanted.tensor, Unshaped)
                return None if could_fit else (entry, False)
            entry = replace(entry, role=role, reason=f"the default of the {self._source.layout} layout")
        return entry, entry.role != wanted.role

    def _default_for(self, entry: Entry, wanted: Entry) -> str | None:
        if wanted.tensor in self._embeddings and entry.shape == wanted.shape:
            return wanted.role
        if self._same_layout:  # one that is not square answers for itself, by fitting or not
            return wanted.role if self._default_holds or entry.shape != entry.shape[::-1] else None
        return LINEAR_ROLE.get(self._source.layout or "") if self._default_holds else None

    def _is_doubtful(self, key: str, entry: Entry) -> bool:
        """Whether only shapes can tell, because the usual evidence fits both ways."""
        wanted = self._aim.entries.get(key)
        if wanted is None or not wanted.is_linear:
            return False
        if self._same_layout:  # the name table calls paddle.compat.nn.Linear "linear" too
            return entry.reason == NAME_TABLE and entry.is_linear and wanted.role != entry.role
        return wanted.turned and entry.role is None  # stored by a twin with the same rules, or by a stock layer

    @staticmethod
    def _by_shape(entry: Entry, wanted: Entry) -> bool | None:
        """Whether to transpose, if only one way fits."""
        fits = {entry.shape: False, entry.shape[::-1]: True}
        return fits.get(wanted.shape) if len(fits) == 2 else None

    def _against_default(self, key: str, entry: Entry) -> str | None:
        """This matrix's role, if that is not the default: its layout's own, or within one layout, the model's."""
        wanted = self._aim.entries.get(key)
        if wanted is None or not wanted.is_linear or wanted.turned or wanted.tensor in self._embeddings:
            return None
        if entry.role:
            shown = entry.role if entry.reason == evidence.BIAS else None
        else:
            shown = {False: wanted.role, True: FLIPPED[wanted.role], None: None}[self._by_shape(entry, wanted)]
        default = wanted.role if self._same_layout else LINEAR_ROLE.get(self._source.layout or "")
        return None if shown == default else shown
