"""Finding how a model is cut across ranks by running it.

A block can be cut if each share of its last matrix's inputs depends on only some rows of the earlier ones. So keep one
share of that matrix, and see where the gradients are. What no kind of cut in `cutting` explains is "unknown".
"""

import contextlib
import inspect
import re
import types

import numpy as np
import torch
import transformers

import tiny
from xframe_ckpt.checkpoint import ShardSpec
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.rules import heads as head_counts
from xframe_ckpt.tensors import as_lazy
from xframe_ckpt.transforms.parallel import cutting
from xframe_ckpt.transforms.roles.table import UNKNOWN

TOKENS, MLP_SHARES = 16, 4
# The simplest first. With one KV head, or one for each head, "per group" is also "concat" or "per head".
_KINDS = {True: ("query", "kv", "qkv_per_group", "qkv_concat"), False: ("column", "gate_up")}
# A tensor's marks have, for each element, a bit for each share that needs it. The higher bits say what it is.
_SHARES, _BY_HEAD, _IS_LAST, _IS_UNKNOWN, _IS_SEEN = 0xFFFF, 1 << 16, 1 << 17, 1 << 18, 1 << 19


def cuts(model):
    """By key, as the model has them and as it saves them. A layer that is like an earlier one is left out."""
    own, config = LiveModel(model).parameters, model.config.to_dict()
    tensors, calls = model.state_dict(keep_vars=True), _captured_calls(model)
    marks = {key: np.zeros(tensor.shape, "int32") for key, tensor in tensors.items()}
    for key, entry in own.entries.items():
        marks[key] |= _IS_UNKNOWN * (entry.is_linear and not re.search(r"[._]\d+\.", key))
    for prefix, keys in _distinct_layers(own).items():
        layer = model.get_submodule(prefix)
        probe = _Probe(model, layer, {key: tensors[key] for key in keys}, own.entries, config)
        for key, mark in probe.marks(calls.get(layer), prefix).items():
            marks[key] |= mark | _IS_SEEN
    marked = {key: entry.but(tensor=as_lazy(marks[key])) for key, entry in own.entries.items()}
    saved = {}
    with tiny.attempt():
        saved = own.libraries[""].on_save(marked)
    labels = {key: _label(entry, head_counts.from_config(config, key)) for key, entry in (marked | saved).items()}
    return {key: label for key, label in labels.items() if label}


def _distinct_layers(own):
    """The keys of each numbered module that has two weights or more, but for those of such modules inside it."""
    counts, layers, distinct = {}, {}, {}
    around = {key: [key[: found.end()] for found in re.finditer(r"[._]\d+(?=\.)", key)] for key in own}
    for key, entry in own.entries.items():
        for prefix in around[key]:
            counts[prefix] = counts.get(prefix, 0) + entry.is_linear
    for key in own:
        if prefix := next((prefix for prefix in reversed(around[key]) if counts[prefix] > 1), None):
            layers.setdefault(prefix, []).append(key)
    for prefix, keys in layers.items():
        outline = re.sub(r"\d+", "", prefix), *((key[len(prefix) :], own[key].shape) for key in keys)
        distinct.setdefault(outline, prefix)
    return {prefix: layers[prefix] for prefix in distinct.values()}


def _captured_calls(model):
    """The arguments that each module gets when the model, or one of its towers, runs."""
    calls, ids = {}, torch.arange(3, 3 + TOKENS)[None]

    def capture(module, args, kwargs):
        if module not in calls:  # random tokens differ more than real ones, so fewer ReLUs stay off for all of them
            first = [torch.randn_like(x) if torch.is_tensor(x) and x.is_floating_point() else x for x in args[:1]]
            calls[module] = (*first, *args[1:]), kwargs

    hooks = [module.register_forward_pre_hook(capture, with_kwargs=True) for module in model.modules()]
    for tower in (each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)):
        names, size = inspect.signature(tower.forward).parameters, getattr(tower.config, "image_size", None)
        inputs = {name: ids for name in ("input_ids", "decoder_input_ids") if name in names}
        if "pixel_values" in names and not inputs and type(size) is int and size <= 256:
            inputs = {"pixel_values": torch.randn(1, 3, size, size)}
        if inputs and not all(each in calls for each in tower.children()):
            with tiny.attempt(), torch.no_grad():
                tower(**inputs, **({"use_cache": False} if "use_cache" in names else {}))
    for hook in hooks:
        hook.remove()
    return calls


def _invented_calls(layer, widths, head_size):
    """For a layer that did not run: the arguments that such layers usually take."""
    parameters = list(inspect.signature(layer.forward).parameters.values())[1:]
    for width in widths:
        for batch in ((1,), ()):
            for size in dict.fromkeys((head_size or 16, 16, 8)):
                usual = {
                    "position_embeddings": tuple(torch.rand(2, *batch, TOKENS, size)),
                    "cu_seqlens": torch.tensor([0, TOKENS], dtype=torch.int32),
                    "encoder_hidden_states": torch.randn(*batch, TOKENS, width),
                }
                needed = (
                    p for p in parameters if p.name in usual or (p.default is p.empty and p.kind < p.VAR_POSITIONAL)
                )
                yield (torch.randn(*batch, TOKENS, width),), {p.name: usual.get(p.name) for p in needed}


def _first_tensor(call):
    return next(x for x in (*call[0], *call[1].values()) if torch.is_tensor(x))


def _with_encoder_states(layer, call):
    """A decoder that runs without its encoder skips its cross-attention. None if the call has no place for them."""
    names, (args, kwargs), name = list(inspect.signature(layer.forward).parameters), call, "encoder_hidden_states"
    if name not in names or not _first_tensor(call).is_floating_point():
        return None
    at, states = names.index(name), torch.randn_like(_first_tensor(call))
    return ((*args[:at], states, *args[at + 1 :]), kwargs) if at < len(args) else (args, {**kwargs, name: states})


class _Probe:
    def __init__(self, model, layer, tensors, entries, config):
        self.model, self.layer, self.entries, self.config = model, layer, entries, config
        self.tensors = {key: t.requires_grad_() for key, t in tensors.items() if t.is_floating_point()}
        self.weights = [key for key in self.tensors if entries[key].is_linear]
        self.call, self.used = None, set()

    def marks(self, call, prefix):
        order = self._weights_in_order_of_use(call)
        if not order:
            return dict.fromkeys(self.tensors, _IS_UNKNOWN)
        marks, blocks = {}, []
        ends = [key for key in reversed(order) if self._size(key, "out") == self.width]
        for at, key in enumerate([*ends, order[-1]]):  # a layer that is one block may change the width
            if key not in marks and not (blocks and at == len(ends)) and (found := self._block(key)):
                marks |= {other: _IS_UNKNOWN if other in marks else mark for other, mark in found.items()}
                blocks.append(_common_parent(found))
        # What is left is whole on every rank if it serves a block that is cut, or stands alone.
        left = [key for key in self.tensors if key not in marks]
        loose = [key for key in left if not any(key.startswith(b) for b in blocks if b != f"{prefix}.")]
        parents = [key.rsplit(".", 2)[0] for key in loose if key in self.weights]
        unknown = {f"{parent}." for parent in parents if parents.count(parent) > 1}
        writers = [key for key in loose if key in self.weights and self._size(key, "out") == self.width]
        gates = {
            p for p in unknown if any(b.startswith(p) for b in blocks) and not any(k.startswith(p) for k in writers)
        }
        is_unknown = {
            key: key.startswith(tuple(unknown - gates)) if key in loose else self._may_be_by_head(key, marks)
            for key in left
        }
        return marks | {key: _IS_UNKNOWN * is_unknown[key] for key in left}

    def _may_be_by_head(self, key, marks):
        """A tensor that the run did not use, such as a decay between chunks, has shown nothing.

        A matrix that is shaped like its neighbours' heads, and that every share needs whole, fits no runtime's layers.
        """
        shape, block = self.tensors[key].shape, key.rsplit(".", 2)[0]
        if key not in self.weights:
            return key not in self.used and head_counts.from_config(self.config, key).heads in shape
        by_head = (other for other in self.weights if np.any(marks.get(other, 0) & _BY_HEAD))
        return any(other.rsplit(".", 2)[0] == block and self.tensors[other].shape == shape for other in by_head)

    def _size(self, key, axis):
        return self.entries[key].shape[self.entries[key].axes.index(axis)]

    def _owner(self, key):
        return self.model.get_submodule(key.rpartition(".")[0])

    def _weights_in_order_of_use(self, call):
        widths = dict.fromkeys(self._size(key, "in") for key in self.weights[:3])
        invented = _invented_calls(self.layer, widths, head_counts.from_config(self.config, self.weights[0]).size)
        for each in (*filter(None, [call]), *invented):
            if order := self._order_in(each):
                other = _with_encoder_states(self.layer, each)
                return self._order_in(other if other and set(self._order_in(other)) > set(order) else each)
        return []

    def _order_in(self, call):
        self.call, order = call, []
        with contextlib.ExitStack() as hooks, tiny.attempt():
            for key in self.weights:
                hooks.enter_context(self._owner(key).register_forward_hook(lambda *_, key=key: order.append(key)))
            self._run()
            self.width = _first_tensor(call).shape[-1]
            return order
        return []

    def _run(self):
        self.layer(*(x.clone() if torch.is_tensor(x) else x for x in self.call[0]), **self.call[1])

    def _block(self, last):
        """The marks of the block that ends in this weight, if one does."""
        size, axis = self._size(last, "in"), self.entries[last].axes.index("in")
        one, other = self._needed(last, range(1)), self._needed(last, range(size - 1, size))
        weights = (key for key in self.weights if key in one and key in other)
        partial = [key for key in weights if (self._rows(key, one) != self._rows(key, other)).any()]
        if not partial:
            return {}
        by_head = any(self._rows(key, one).sum() > 2 for key in partial)
        count = head_counts.from_config(self.config, last).heads if by_head else MLP_SHARES
        if not count or size % count or count > 16:
            return dict.fromkeys([last, *partial], _IS_UNKNOWN)
        shares = [self._needed(last, range(size // count * at, size // count * (at + 1))) for at in range(count)]
        # If one input needs far less than its share does, the block has more heads than the config seems to say.
        if by_head and 2 * sum(self._rows(k, one).sum() for k in partial) <= sum(
            self._rows(k, shares[0]).sum() for k in partial
        ):
            return dict.fromkeys([last, *partial], _IS_UNKNOWN)
        along = (1 << np.arange(size) // (size // count)).astype("int32")
        marks = {last: np.expand_dims(along, [a for a in range(self.tensors[last].ndim) if a != axis]) | _IS_LAST}
        for key in {key for share in shares for key in share}:
            bits = sum(share[key].astype("int32") << at for at, share in enumerate(shares) if key in share)
            # Embeddings, routers and ReLUs leave gaps, so an axis is judged by all that lies across it.
            lines = [
                np.bitwise_or.reduce(bits, tuple(set(range(bits.ndim)) - {a}), keepdims=True) for a in range(bits.ndim)
            ]
            everyone = (1 << count) - 1
            if key in self.weights:
                lines = [lines[self.entries[key].axes.index("out")]]
            if cut := [line for line in lines if ((line != everyone) & (line != 0)).any()]:
                marks[key] = cut[0] | _BY_HEAD * by_head
        return marks

    def _rows(self, key, needed):
        axis = self.entries[key].axes.index("out")
        return needed[key].any(tuple(set(range(needed[key].ndim)) - {axis}))

    def _needed(self, last, inputs):
        """The elements of each tensor that these inputs of the weight `last` depend on."""
        weight, outputs = self.tensors[last], []
        axis, before = self.entries[last].axes.index("in"), weight.detach().clone()
        weight.data.zero_().narrow(axis, inputs.start, len(inputs)).copy_(
            before.narrow(axis, inputs.start, len(inputs))
        )
        with self._owner(last).register_forward_hook(lambda *call: outputs.append(call[2])), self._plain_norms(last):
            self._run()
        others = {key: tensor for key, tensor in self.tensors.items() if key != last}
        loss = sum((out * torch.randn_like(out)).sum() for out in outputs if torch.is_tensor(out))
        has_gradients = getattr(loss, "requires_grad", False)  # a token selector runs without them
        found = torch.autograd.grad(loss, list(others.values()), allow_unused=True) if has_gradients else ()
        weight.data.copy_(before)
        needed = {key: (grad != 0).numpy() for key, grad in zip(others, found) if grad is not None and grad.any()}
        self.used.update(needed)
        return needed

    @contextlib.contextmanager
    def _plain_norms(self, last):
        """A norm inside a block may span all the heads. A runtime sums its statistics over the ranks, and cuts it."""
        block = self.model.get_submodule(last.rsplit(".", 2)[0])
        norms = [m for m in block.children() if "Norm" in type(m).__name__ and block is not self.layer]
        norms = [norm for norm in norms if getattr(norm, "weight", None) is not None]
        for norm in norms:
            norm.forward = types.MethodType(_scaled, norm)
        try:
            yield
        finally:
            for norm in norms:
                del norm.forward


def _scaled(norm, x, gate=None):
    return x * norm.weight * (1 if gate is None else gate) + (getattr(norm, "bias", None) is not None and norm.bias)


def _common_parent(keys):
    parts = zip(*(key.split(".")[:-1] for key in keys))
    return "".join(f"{same[0]}." for same in _while_alike(parts))


def _while_alike(rows):
    for row in rows:
        if len(set(row)) > 1:
            return
        yield row


def _label(entry, known):
    """The kind of cut that gives each share just the elements that it needs."""
    marks = entry.tensor.numpy()
    flags, bits = int(np.bitwise_or.reduce(marks, None)) if marks.size else 0, marks & _SHARES
    if flags & _IS_UNKNOWN or not bits.any():
        return UNKNOWN if flags & _IS_UNKNOWN else "replicated" if flags & _IS_SEEN else None
    axes = [axis for axis in range(bits.ndim) if np.diff(bits, axis=axis).any()]
    if len(axes) != 1:
        return UNKNOWN
    line, by_head = np.moveaxis(bits, axes[0], 0).reshape(bits.shape[axes[0]], -1)[:, 0], bool(flags & _BY_HEAD)
    name = entry.axes[axes[0]] if entry.is_linear else None
    if flags & _IS_LAST or name == "in":
        return "row" if name == "in" else UNKNOWN
    count = known.heads if by_head else MLP_SHARES
    for kind in _KINDS[by_head]:
        cut = ShardSpec(kind, 0, *(known[:2] if by_head else ()))
        with tiny.attempt():
            held = np.zeros_like(line)
            for rank in range(count):
                held[cutting.shard(as_lazy(np.arange(len(line))), cut, count, rank).numpy()] |= 1 << rank
            if ((line == held) | (line == 0)).all() and (line != 0).mean() > 0.7:
                return kind if name or bits.ndim == 1 else f"{kind} {axes[0]}"
    return UNKNOWN
