"""Deciding whether to transpose each weight, by comparing its axes in the source with those that the target needs."""

import re
from dataclasses import replace

from xframe_ckpt.base import LayoutError
from xframe_ckpt.checkpoint import IN_OUT, KEEP, LINEAR_AXES, OUT_IN, Axes, Change, Checkpoint, Entry, Evidence, Kind
from xframe_ckpt.checkpoint.axes import role_of, swapped
from xframe_ckpt.rules.stacking import expert_axis, stacked_along
from xframe_ckpt.tensors import Unshaped
from xframe_ckpt.transforms.roles import families
from xframe_ckpt.transforms.roles.survey import by_shape, needs_axes, transposed_like
from xframe_ckpt.transforms.roles.unknown import looks_linear
from xframe_ckpt.transforms.target import Target

_NAMED_AS_WEIGHT = re.compile(r"weight|\.w_\d")


class Orienter:
    """`results` has each weight as the target needs it, or None for the `unknown` ones."""

    def __init__(self, source: Checkpoint, target: Target) -> None:
        self.source, self._target = source, target
        self._same_layout = source.layout == target.layout
        self._families = families.recognise(source)
        self._embeddings = {entry.tensor for entry in target.entries.values() if entry.axes == KEEP}
        weights = {
            key: entry
            for key, entry in source.entries.items()
            if (needs_axes(key, entry) or len(entry.shape) == 3 == len(target.entries.get(key, entry).axes or ()))
            and not entry.transposed_by_rule
        }
        paired = [(entry, target.entries[key]) for key, entry in weights.items() if key in target.entries]
        self._doubtful_votes = {by_shape(*pair) for pair in paired if self._is_doubtful(*pair)} - {None}
        exceptions = {axes for pair in paired if (axes := self._unlike_default(*pair))}
        self._default_holds = not exceptions
        self._likely = exceptions.pop() if len(exceptions) == 1 else LINEAR_AXES.get(source.layout or "", OUT_IN)
        self.results = {key: self._orient(key, entry) for key, entry in weights.items()}
        self.unknown = [key for key, entry in self.results.items() if entry is None]

    def propose(self, key: str) -> Axes:
        entry, wanted = self.source.entries[key], self._target.entries.get(key)
        if entry.axes:
            return entry.axes
        if wanted and wanted.is_linear:  # as the same layer, with the same attached rules, would store it
            return swapped(self._likely) if wanted.transposed_by_rule else self._likely
        return self._likely if looks_linear(key, self.source) else KEEP

    def guess(self, key: str) -> Entry:
        """What the weight becomes if the user accepts the proposal."""
        entry = self.source.entries[key]
        stated = entry.with_axes(stacked_along(self.propose(key), expert_axis(entry)), Kind.USER)
        made_in = "" if self._same_layout else self.source.layout or ""
        return replace(self._orient(key, stated) or stated, evidence=Evidence(Kind.GUESS, made_in))

    def _orient(self, key: str, entry: Entry) -> Entry | None:
        if wanted := self._target.entries.get(key):
            return self._for_model(key, entry, wanted)
        if self._target.is_live or self._same_layout or entry.axes == KEEP:
            return entry
        axes = self._axes_in_file(key, entry) if entry.axes else None
        return entry.with_axes_in_order(axes) if axes else None

    def _axes_in_file(self, key: str, entry: Entry) -> Axes | None:
        """How a file in the target's layout should store a linear weight."""
        default = LINEAR_AXES.get(self._target.layout or "")
        if entry.round_trip.axes not in (None, KEEP):
            return entry.round_trip.axes
        for family in self._families:
            if (role := family.role(key, len(entry.shape))) is None:
                continue
            if len(entry.shape) == 3 and role.form != "linear" and self._target.layout != "torch":
                return default if entry.known_by(Kind.USER) else entry.axes  # the model is published with this stack
            if (axes := role.axes(self._target.layout)) in (KEEP, default):
                return default
            if family.is_named or "model_type" not in self.source.config:
                return axes
            return default if entry.known_by(Kind.USER) else None  # another class with that family's keys
        return default

    def _for_model(self, key: str, entry: Entry, wanted: Entry) -> Entry | None:
        self._check_earlier_guess(key, entry, wanted)
        is_embedding = entry.layer == "embedding" or Change.TIED in entry.changes
        if entry.axes == KEEP and is_embedding and wanted.is_linear and not entry.known_by(Kind.USER):
            entry = entry.with_axes(OUT_IN, Kind.TIE)  # as an output head, it is [out, in]
        if KEEP in (entry.axes, wanted.axes) or not (wanted.axes or len(wanted.shape) == len(entry.shape)):
            return replace(entry, axes=entry.axes or KEEP, evidence=entry.evidence if entry.axes else wanted.evidence)
        if self._is_doubtful(entry, wanted):
            votes = self._doubtful_votes if (fits := by_shape(entry, wanted)) is None else {fits}
            is_stacked_alike = expert_axis(entry) in (None, expert_axis(wanted))
            return self._by_shape(entry, wanted, *votes) if len(votes) == 1 and is_stacked_alike else None
        if wanted.axes is None:
            return self._for_custom_layer(entry, wanted)
        if entry.axes is None:
            axes = self._default_for(entry, wanted)
            if axes is None:
                could_fit = entry.shape in (wanted.shape, transposed_like(wanted.shape, wanted)) or isinstance(
                    wanted.tensor, Unshaped
                )
                return None if could_fit else entry  # the load will refuse its shape
            entry = entry.with_axes(axes, Kind.DEFAULT, self.source.layout or "same")
        if entry.known_by(Kind.USER) and expert_axis(wanted) and expert_axis(entry) == 0 and len(entry.sources) < 2:
            entry = self._with_experts_placed(key, entry, wanted)
        return entry.with_axes_in_order(wanted.axes[-len(entry.shape) :])

    def _with_experts_placed(self, key: str, entry: Entry, wanted: Entry) -> Entry:
        """A role does not say where a stack's experts are: they may come first, or be where the model has them."""
        other = entry.but(axes=stacked_along(entry.axes or (), expert_axis(wanted)))
        fitting = [each for each in (entry, other) if each.with_axes_in_order(wanted.axes or ()).shape == wanted.shape]
        if len(fitting) > 1:
            raise LayoutError(
                f"The experts in {key!r} of {self.source.label} may lie along axis 0, or along axis "
                f"{expert_axis(wanted)} as the model's do, and the shape fits both. Split them with an Unstack rule "
                "on the right axis, and then Stack them as the model does.",
                keys=[key],
            )
        return fitting[0] if fitting else entry

    def _for_custom_layer(self, entry: Entry, wanted: Entry) -> Entry | None:
        if self._same_layout and not entry.known_by(Kind.CONTESTED):
            return entry
        if (fits := by_shape(entry, wanted)) is not None:
            return self._by_shape(entry, wanted, fits)
        if entry.known_by(Kind.USER):
            return entry.with_axes_in_order(LINEAR_AXES.get(self._target.layout or "", OUT_IN))
        return None if entry.shape == wanted.shape else entry

    @staticmethod
    def _by_shape(entry: Entry, wanted: Entry, transpose: bool | None) -> Entry:
        entry, order = (
            replace(entry, evidence=Evidence(Kind.SHAPE)),
            transposed_like(tuple(range(len(entry.shape))), wanted),
        )
        return entry.permuted(order, "transposed", changes=entry.changes ^ Change.TRANSPOSED) if transpose else entry

    def _default_for(self, entry: Entry, wanted: Entry) -> Axes | None:
        if wanted.tensor in self._embeddings and entry.shape == wanted.shape:
            return wanted.axes
        if self._same_layout:  # if it is not square, a wrong default fails the check of shapes
            return wanted.axes if self._default_holds or entry.shape != transposed_like(entry.shape, wanted) else None
        # A bare parameter that a rule has renamed, such as CLIP's "proj", may be used as x @ w or as x @ w.T.
        is_bare = bool(entry.sources) and not any(map(_NAMED_AS_WEIGHT.search, entry.sources))
        if is_bare and entry.shape == swapped(entry.shape):
            return None
        return LINEAR_AXES.get(self.source.layout or "") if self._default_holds else None

    def _is_doubtful(self, entry: Entry, wanted: Entry) -> bool:
        """Whether only shapes can tell if it needs transposing, because the usual evidence allows both answers."""
        if not wanted.is_linear:
            return False
        is_unknown_stack = len(entry.shape) == 3 and entry.axes is None and not entry.known_by(Kind.STACK)
        if entry.known_by(Kind.CONTESTED) or (is_unknown_stack and not self._same_layout):
            return True  # no framework has a default order for stacked experts
        if self._same_layout:  # Paddle's name table calls paddle.compat.nn.Linear "linear" too.
            # An architecture's usual axes do not hold for a model that was saved with attached rules.
            by_names = (Kind.NAME_TABLE, *((Kind.FAMILY, Kind.CLASS, Kind.NAME) if wanted.transposed_by_rule else ()))
            return any(map(entry.known_by, by_names)) and entry.is_linear and wanted.axes != entry.axes
        return wanted.transposed_by_rule and entry.axes is None  # saved with the same rules, or by a built-in layer

    def _unlike_default(self, entry: Entry, wanted: Entry) -> Axes | None:
        """The weight's axes, if its shape shows that they are not the default. Within a layout, that is the model's."""
        if wanted.axes not in (OUT_IN, IN_OUT) or wanted.transposed_by_rule or wanted.tensor in self._embeddings:
            return None
        if entry.axes:
            shown = entry.axes if entry.known_by(Kind.BIAS) else None
        else:
            shown = {False: wanted.axes, True: swapped(wanted.axes or ()), None: None}[by_shape(entry, wanted)]
        default = wanted.axes if self._same_layout else LINEAR_AXES.get(self.source.layout or "")
        return None if shown == default else shown

    def _check_earlier_guess(self, key: str, entry: Entry, wanted: Entry) -> None:
        is_known = (
            wanted.axes
            and not wanted.known_by(Kind.GUESS)
            and not (wanted.is_linear and wanted.tensor in self._embeddings)
        )
        if not (is_known and entry.evidence and entry.evidence.kind in (Kind.GUESS, Kind.AGREEMENT)):
            return
        if entry.is_linear != wanted.is_linear:
            claim = f"is {'a' if entry.is_linear else 'not a'} linear weight"
        elif entry.evidence.detail == self._target.layout and entry.round_trip.axes not in (None, wanted.axes):
            claim = f"was {role_of(entry.round_trip.axes or ())}"
        else:
            return
        raise LayoutError(
            f"{self.source.label} was converted with a guess that {key!r} {claim}, and the model shows that the guess "
            "was wrong. Use the checkpoint that it was converted from.",
            keys=[key],
        )
