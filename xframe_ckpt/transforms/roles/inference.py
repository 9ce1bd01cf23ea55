"""Finding out how a source stores each matrix.

Some evidence is proof: the user's word, a live layer, our record, a bias's length. A family or Paddle's name table
only makes claims, and one claim shown false voids the rest: the keys may be a look-alike's.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from xframe_ckpt.base.errors import LayoutError, check_choice
from xframe_ckpt.checkpoint import IN_OUT, KEEP, OUT_IN, ROLES, Checkpoint, Entry
from xframe_ckpt.checkpoint.entry import LINEAR_ROLE
from xframe_ckpt.rules.patterns import first_match
from xframe_ckpt.tensors import dtypes
from xframe_ckpt.transforms.roles import families
from xframe_ckpt.transforms.roles import names as stock_names
from xframe_ckpt.transforms.roles.families import Family

STATED = "the role that you gave"
BIAS = "its bias's length"

_LAYOUT_OF_ROLE = {role: layout for layout, role in LINEAR_ROLE.items()}


class _Claim(NamedTuple):
    family: Family
    kind: str
    measured: str | None  # what its shape says


def is_matrix(key: str, entry: Entry) -> bool:
    """Whether it could be a linear weight, so that it needs a role."""
    could_be = dtypes.kind(entry.tensor.dtype) in ("float", "complex") or key.endswith("weight")
    return len(entry.shape) == 2 and entry.shape != (1, 1) and could_be


def with_stated_roles(checkpoint: Checkpoint, roles: Mapping[str, str]) -> Checkpoint:
    """The first pattern that matches a matrix wins."""
    if not isinstance(roles, Mapping) or not all(isinstance(text, str) for text in roles):
        raise LayoutError(f"roles must map key patterns to one of {', '.join(ROLES)}.")
    for text, role in roles.items():
        check_choice(f"The role of {text!r}", role, ROLES, LayoutError)
    entries = dict(checkpoint.entries)
    for key, entry in entries.items() if roles else ():
        if len(entry.shape) == 2 and entry.reason != STATED and not entry.turned:
            stated = first_match(roles, key)
            entries[key] = replace(entry, role=stated, reason=STATED) if stated else entry
    return checkpoint.with_entries(entries)


def with_evidence(checkpoint: Checkpoint, target: Checkpoint | None = None) -> Checkpoint:
    """Settle all the roles that can be, and the layout if the source did not say it."""
    entries = {key: stock_names.informed(key, entry, checkpoint) for key, entry in checkpoint.entries.items()}
    matrices = {key: entry for key, entry in entries.items() if is_matrix(key, entry) and not entry.turned}
    claims = _family_claims(checkpoint, matrices)
    kept = {key for key, entry in matrices.items() if entry.role == KEEP or _kind(claims, key) == "keep"}
    proofs = {key: role for key in matrices if key not in kept and (role := _role_by_bias(key, checkpoint))}
    # An output head takes the embedding's shape in either layout, so it says nothing about the other matrices.
    kept_shapes = {matrices[key].shape for key in kept}
    telling = {
        key: role
        for key, entry in matrices.items()
        if (role := proofs.get(key) or (claims[key].measured if key in claims else None))
        and _kind(claims, key) != "heads"
        and (key in claims or entry.shape not in kept_shapes)
    }
    layout = checkpoint.layout or _inferred_layout(checkpoint, telling, claims, target)
    refuted = {
        claim.family
        for key, claim in claims.items()
        if key in telling and claim.family.role(claim.kind, layout) not in (None, telling[key])
    }
    table_holds = not any(matrices[key].layer == "linear" and role == OUT_IN for key, role in telling.items())
    for key, entry in matrices.items():
        claim = claims.get(key)
        found: tuple[str | None, str] = (proofs.get(key), BIAS)
        if claim and (claim.kind == "keep" or claim.family not in refuted):
            found = _claimed_role(claim, layout) or proofs.get(key), f"the {claim.family.name} family"
        if found[0] is None and entry.layer == "linear" and entry.name and table_holds:
            found = IN_OUT, stock_names.NAME_TABLE
        if entry.role is None and found[0]:
            entries[key] = replace(entry, role=found[0], reason=found[1])
    return checkpoint.with_entries(entries, layout=layout)


def _kind(claims: Mapping[str, _Claim], key: str) -> str | None:
    return claims[key].kind if key in claims else None


def _family_claims(checkpoint: Checkpoint, matrices: Mapping[str, Entry]) -> dict[str, _Claim]:
    claims: dict[str, _Claim] = {}
    for family in families.recognise(checkpoint) if matrices else ():
        widths = family.widths(checkpoint)
        for key, entry in matrices.items():
            if key not in claims and (kind := family.kind(key)):
                claims[key] = _Claim(family, kind, families.role_by_width(kind, entry.shape, widths))
    return claims


def _claimed_role(claim: _Claim, layout: str | None) -> str | None:
    if claim.kind == "heads":  # Paddle's libraries store them either way
        return claim.measured or (OUT_IN if layout == "torch" else None)
    return claim.family.role(claim.kind, layout)


def _role_by_bias(key: str, checkpoint: Checkpoint) -> str | None:
    weight = stock_names.WEIGHT.search(key)
    bias = checkpoint.get(key[: weight.start()] + "bias") if weight else None
    rows, columns = checkpoint[key].shape
    if bias is None or rows == columns:
        return None
    return {(rows,): OUT_IN, (columns,): IN_OUT}.get(bias.shape)


def _inferred_layout(
    checkpoint: Checkpoint, telling: Mapping[str, str], claims: Mapping[str, _Claim], target: Checkpoint | None
) -> str | None:
    """The layout that all the evidence points to, if there is one."""
    votes = stock_names.layout_votes(checkpoint)
    for key, role in telling.items():
        if key not in claims or claims[key].family.role(claims[key].kind, None) is None:
            votes.add(_LAYOUT_OF_ROLE[role])
    if not votes and target is not None and target.layout in LINEAR_ROLE:
        embeddings = {entry.tensor for entry in target.entries.values() if entry.role == KEEP}
        (other,) = LINEAR_ROLE.keys() - {target.layout}
        for key, wanted in target.entries.items():
            shape = checkpoint[key].shape if key in checkpoint else ()
            usable = wanted.is_linear and wanted.tensor not in embeddings and not wanted.turned
            if usable and shape != shape[::-1] and not checkpoint.entries[key].turned:
                votes.add({wanted.shape: str(target.layout), wanted.shape[::-1]: other}.get(shape, ""))
    votes.discard("")
    return votes.pop() if len(votes) == 1 else None
