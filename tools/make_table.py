"""Write architectures.json from the installed transformers, diffusers and timm: `make table`, up to an hour of CPU.

With names (llama, diffusers/FluxTransformer2DModel, timm/resnet), print only those rows. After --update, write them.
"""

import ast
import collections
import inspect
import json
import multiprocessing
import re
import sys
from pathlib import Path

import torch
import transformers

import probing
import tiny
from xframe_ckpt.checkpoint import KEEP, OUT_IN
from xframe_ckpt.checkpoint.axes import unstacked
from xframe_ckpt.models.live import LiveModel
from xframe_ckpt.transforms.roles import families, table
from xframe_ckpt.transforms.roles.table import SECTIONS, UNKNOWN

_FORMS = {"Linear": "linear", "Embedding": "keep", "Conv1D": "in_out"}
# Settings that give a model other tensors, and that its default config may not have.
_VARIANTS = {"feed_forward_proj": "gated-gelu", "q_lora_rank": None}
_HEADS = re.compile(r"(lm_head|moe\.gate|mlp\.gate|[Rr]outer|Gate|Gating)\.weight")
_SWITCHES = re.compile(r".*(qk_?(layer)?_?norm|swiglu|gated|use_moe|enable_moe).*")


class Facts:
    """What the models of one architecture have shown, by section and folded key."""

    def __init__(self):
        self.labels = {section: collections.defaultdict(set) for section in SECTIONS}
        self.sides = collections.defaultdict(list)  # for each model, whether the input and the output are a width
        self.fields = {}

    def add_roles(self, model):
        own = LiveModel(model).parameters
        saved, widths = dict(own.entries), families.widths(own)
        if "" in own.libraries:
            with tiny.attempt():
                saved = own.libraries[""].on_save(own.entries)
        heads = _head_tensors(model, own)
        for key, entry in (dict(own.entries) | saved).items():
            name, is_built_in = table.folded(key), entry.layer in ("attention", "cross_attention", "recurrent")
            if len(entry.shape) not in (2, 3) or is_built_in:
                continue
            section = "matrices" if len(entry.shape) == 2 else "stacks"
            self.labels[section][name].add(_form(key, entry, entry.tensor in heads, key in saved))
            if entry.is_linear:
                self.sides[name].append([entry.shape[entry.axes.index(axis)] in widths for axis in ("in", "out")])
        if isinstance(model, transformers.PreTrainedModel):
            self._add_float32(model, own, saved)
        return own, saved

    def _add_float32(self, model, own, saved):
        lists = {"float16": "_keep_in_fp32_modules", "always": "_keep_in_fp32_modules_strict"}
        kept = {
            own[key]: label
            for label, name in lists.items()
            for pattern in getattr(model, name, None) or ()
            for key in own
            if re.search(pattern.replace("*", ".*"), key)
        }
        for key, entry in (dict(own.entries) | saved).items():
            self.labels["float32"][table.folded(key)].add(kept.get(entry.tensor))

    def add_vocabulary(self, model, own, saved):
        words, head = (getattr(_get(model, f"get_{side}_embeddings"), "weight", None) for side in ("input", "output"))
        state = model.state_dict(keep_vars=True)
        embeddings, heads = ([key for key in state if state[key] is weight] for weight in (words, head))
        if not embeddings or own.entries[embeddings[0]].layer != "embedding":
            return
        size, bias = len(words), [key for key in state if state[key].shape == (len(words),) and heads]
        if "final_logits_bias" in state:
            self.labels["cuts"][table.folded("final_logits_bias")].add("vocabulary 1")
        aliases = [key for key in own if own.entries[key].layer == "embedding" and own[key].shape == words.shape]
        aliases = [key for key in aliases if re.search(r"(embed_tokens|shared)\.weight", key)]
        tensors = {own[key] for key in (*embeddings, *aliases, *heads, *bias) if own[key].shape[0] == size}
        for key, entry in (dict(own.entries) | saved).items():
            if entry.tensor in tensors:
                self.labels["cuts"][table.folded(key)].add("vocabulary")
        linear = [key for key, e in saved.items() if e.is_linear and any(e.tensor == own[each] for each in heads)]
        if linear and own[heads[0]].shape == words.shape and "ties" not in self.fields:
            embedding = next(k for k, e in saved.items() if e.tensor == own[embeddings[0]] and not e.is_linear)
            self.fields["ties"] = {linear[0]: embedding.removeprefix(f"{model.base_model_prefix}.")}

    def add_cuts(self, model):
        found = probing.cuts(model)
        for key, label in found.items():
            if not (key.endswith(".bias") and key.removesuffix("bias") + "weight" in found):  # it follows its weight
                self.labels["cuts"][table.folded(key)].add(label)
        return sum(label == UNKNOWN for label in found.values())

    def add_source(self, modules):
        """Layers that only another config would build. A name that may be either kind of layer stays unknown."""
        forms = collections.defaultdict(set)
        for module in modules:
            for owner, name, form in _assigned_layers(module):
                forms[name].add((owner, form))
        built = {name.rpartition(".")[2] for name in self.labels["matrices"]}
        for name, found in forms.items():
            is_either = len(found) > len({owner for owner, _ in found})
            for known in self.labels["matrices"] if is_either else ():
                if known.endswith(f".{name}"):
                    self.labels["matrices"][known] = {UNKNOWN}
            if name not in built:
                self.labels["matrices"][name] = {form for _, form in found}

    def settled(self):
        """One label for each name."""
        found = {section: {} for section in SECTIONS}
        for section, by_name in self.labels.items():
            for name, labels in by_name.items():
                labels = labels - {"linear"} if "head" in labels and section == "matrices" else labels
                labels = labels - {UNKNOWN} if "vocabulary" in labels else labels
                label = next(iter(labels)) if len(labels) == 1 else UNKNOWN
                if section == "float32":
                    label = next(iter(sorted(labels - {None})), None)
                is_role = section in ("matrices", "stacks") and label not in ("keep", UNKNOWN, None)
                found[section][name] = f"{label} {self._side(name)}".strip() if is_role else label
        return found

    def _side(self, name):
        inputs, outputs = zip(*self.sides[name]) if self.sides[name] else ((), ())
        return "" if all(inputs) == all(outputs) else "reads" if all(inputs) else "writes"


def _get(model, method):
    with tiny.attempt():
        return getattr(model, method)() if hasattr(model, method) else None


def _head_tensors(model, own):
    """Language-model heads and routers, which Paddle's libraries store in either orientation."""
    head = _get(model, "get_output_embeddings")
    layers = {f"{name}.weight": module for name, module in model.named_modules()}
    return {
        entry.tensor
        for key, entry in own.entries.items()
        if entry.is_linear and len(entry.shape) == 2
        if layers.get(key) is head or _HEADS.search(key) or _HEADS.search(f"{type(layers.get(key)).__name__}.weight")
    }


def _form(key, entry, is_head, is_saved):
    if entry.history and not entry.axes:  # saving has moved its values, and lost track of its axes
        return UNKNOWN if len(entry.shape) == 2 else None
    if key.endswith("lm_head.weight") and entry.axes == KEEP:  # the model has only the embedding that it is tied to
        return "head"
    if len(entry.shape) == 3:
        if not entry.is_linear:
            return None  # kernels and tables need no role
        return "in_out" if unstacked(entry.axes) != OUT_IN else "out_in" if is_saved else "linear"
    if entry.axes in (None, KEEP):
        return "keep"
    return "in_out" if entry.axes != OUT_IN else "head" if is_head else "linear"


def _assigned_layers(module):
    """The class, attribute and form of each `self.name = nn.Linear(...)` and the like."""
    tree = ast.parse(Path(module.__file__).read_text("utf-8"))
    for owner in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        for node in (node for node in ast.walk(owner) if isinstance(node, ast.Assign)):
            values = (node.value.body, node.value.orelse) if isinstance(node.value, ast.IfExp) else (node.value,)
            called = (ast.unparse(each.func).rpartition(".")[2] for each in values if isinstance(each, ast.Call))
            for form in filter(None, map(_FORMS.get, called)):
                if isinstance(node.targets[0], ast.Attribute):
                    yield owner.name, node.targets[0].attr, form


def transformers_facts(kind, config_class):
    facts, classes, default = Facts(), [], None
    with tiny.attempt():
        classes = tiny.model_classes(config_class)
        default = config_class()
    for index, model_class in enumerate(classes if default else ()):
        makers = [lambda: tiny.small(default, depth=1), lambda: tiny.small(default), lambda: default]
        for make in makers if index else makers[1:]:
            with tiny.attempt():
                model = tiny.on_meta(model_class, make())
                facts.add_vocabulary(model, *facts.add_roles(model))
                if index:  # the body is known by now, and one small model shows the head
                    break
    if classes and default:
        _add_all_cuts(facts, classes[0], default)
        parts = (part.get("model_type") for part in list(table.sections(default.to_dict()))[1:])
        facts.fields["uses"] = sorted({part for part in parts if part and part != kind})
        if getattr(default, "tie_word_embeddings", False) and "ties" in facts.fields:
            facts.fields["is_tied"] = True
    with tiny.attempt():
        facts.add_source([tiny.modeling_module(config_class)] if classes else [])
    return facts


def _add_all_cuts(facts, model_class, default):
    stated = {name: value for part in table.sections(default.to_dict()) for name, value in part.items()}
    others = {name: value for name, value in _VARIANTS.items() if name in stated}
    others |= {name: not value for name, value in stated.items() if type(value) is bool and _SWITCHES.fullmatch(name)}
    for changes in [{}, others] if others else [{}]:
        tries = []
        # A latent attention has no groups, though its config has the field. Some heads must add up to the width.
        for options in ({}, {"kv_heads": None} if "kv_lora_rank" in stated else {"is_square": True}):
            with tiny.attempt(60):
                model = tiny.with_random_values(model_class, tiny.small(default, **options, **changes))
                model.set_attn_implementation("eager")
                model.set_experts_implementation("eager")
                facts.add_roles(model)
                own = Facts()
                tries.append((own.add_cuts(model), len(tries), own))
            is_latent, has_run = "kv_lora_rank" in stated, tries and "row" in set().union(*own.labels["cuts"].values())
            if (tries and not tries[-1][0]) or (not is_latent and (has_run or "head_dim" not in stated)):
                break
        for name, labels in min(tries)[2].labels["cuts"].items() if tries else ():
            facts.labels["cuts"][name] |= labels


def diffusers_facts(name):
    facts, model_class = Facts(), tiny.diffusers_classes()[name]
    depths = {key: 2 for key in inspect.signature(model_class).parameters if re.fullmatch(r"num_.*layers", key)}
    for options in (depths, {}):
        with tiny.attempt(), torch.device("meta"):
            facts.add_roles(model_class(**options))
            break
    facts.add_source([sys.modules[model_class.__module__]])
    facts.fields["float32_modules"] = sorted(model_class._keep_in_fp32_modules or ())
    return facts


def timm_facts(module):
    """One row serves all the architectures of one of timm's modules."""
    facts, timm = Facts(), tiny.import_timm()
    for name in timm.list_models(module=module):
        with tiny.attempt(), torch.device("meta"):
            facts.add_roles(timm.create_model(name, num_classes=10))
    facts.add_source([sys.modules[f"timm.models.{module}"]])
    return facts


def shared_facts(library):
    """The layers that a library's models share."""
    facts, prefix = Facts(), {"diffusers": "diffusers.models.", "timm": "timm.layers."}[library]
    tiny.diffusers_classes() if library == "diffusers" else tiny.import_timm()
    names = sorted(name for name in sys.modules if name.startswith(prefix) and "flax" not in name)
    facts.add_source(sys.modules[name] for name in names if name.count(".") == 2)
    return facts


def facts_of(name):
    tiny.quiet()
    library, _, own = name.partition("/")
    if library not in ("diffusers", "timm"):
        facts = transformers_facts(name, tiny.config_classes()[name])
    elif not own:
        facts = shared_facts(library)
    else:
        facts = (diffusers_facts if library == "diffusers" else timm_facts)(own)
        facts.fields["uses"] = [library]
    return facts.settled(), facts.fields


def shortest_endings(labels, least, used):
    """For each label, endings that no name with another label has. `used(name)` is what other rows say of it."""
    by_ending = collections.defaultdict(set)
    for name, label in labels.items():
        for _, ending in table.endings(name):
            by_ending[ending].add(label)
    chosen = {}
    for name, label in labels.items():
        length, theirs = used(name)
        # Where a layer's cuts are unknown, a family with the same keys must not answer either.
        if label is None or theirs == [label] or (label == UNKNOWN and not theirs and (least == 1 or "#" not in name)):
            continue
        words = dict(reversed(list(table.endings(name))))
        fitting = (
            ending
            for size, ending in sorted(words.items())
            if (size > length and sum(not re.fullmatch(r"#|\d+", part) for part in ending.split(".")) >= least)
            or (size > length and label == "vocabulary")
            if by_ending[ending] == {label} and ending != "bias"
        )
        chosen[next(fitting, name)] = label
    # An ending that was chosen for one name may now speak for another, which the other rows had right.
    for name, label in labels.items():
        first = next(((size, chosen[ending]) for size, ending in table.endings(name) if ending in chosen), None)
        if first and first[1] != (label or UNKNOWN) and first[0] >= used(name)[0]:
            chosen[name] = label or UNKNOWN
    grouped = collections.defaultdict(list)
    for ending, label in sorted(chosen.items()):
        grouped[label].append(ending)
    return {label: " ".join(endings) for label, endings in sorted(grouped.items())}


def row(name, all_facts, rows):
    if name not in rows:
        settled, fields = all_facts[name]
        rows[name] = {}  # two types may each be the other's default tower
        uses = [other for other in fields.get("uses", ()) if other in all_facts and row(other, all_facts, rows)]
        others, data = [table.Architecture(other, rows[other]) for other in uses], {}
        for section, labels in settled.items():
            least = 2 if section == "cuts" else 1  # a matrix's name alone does not say what block it is in
            data[section] = shortest_endings(labels, least, lambda key, s=section: table.longest(others, s, key))
        rows[name] = {field: value for field, value in {**data, **fields, "uses": uses}.items() if value}
    return rows[name]


def all_names():
    timm_modules = tiny.import_timm().list_modules()
    libraries = {"diffusers": tiny.diffusers_classes(), "timm": timm_modules}
    return [*tiny.config_classes(), *libraries, *(f"{lib}/{name}" for lib in libraries for name in libraries[lib])]


def rows_for(names):
    """With the rows that they use."""
    all_facts, rows = {}, {}
    for name in (waiting := list(names)):
        if name not in all_facts and (name.startswith(("diffusers", "timm")) or name in tiny.config_classes()):
            all_facts[name] = facts_of(name)
            waiting += all_facts[name][1].get("uses", ())
    return {name: row(name, all_facts, rows) for name in names}


def write(rows, old=()):
    """`old` are the table's rows that stay, unless `rows` have others."""
    by_name, lines, first = dict(old), {}, {}
    for name, data in rows.items():
        modules = name.startswith("timm/")
        for each in [f"timm/{m}" for m in tiny.import_timm().list_models(module=name[5:])] if modules else [name]:
            by_name[each] = data
    for name, data in by_name.items():
        if data:
            text = json.dumps(data, separators=(",", ":"))
            lines[name] = json.dumps(first[text]) if first.setdefault(text, name) != name else text
    table.PATH.write_text("{\n" + ",\n".join(f"{json.dumps(name)}: {text}" for name, text in lines.items()) + "\n}\n")


def update(names):
    """Also the rows that use these, because they say only what these do not."""
    old = {name: table.architecture(name).data for name in json.loads(table.PATH.read_text())}
    users = [name for name, data in old.items() if set(data.get("uses", ())) & set(names)]
    write(rows_for([*names, *users]), old)


def main():
    tiny.quiet()
    if sys.argv[1:2] == ["--update"]:
        update(sys.argv[2:])
        return
    if sys.argv[1:]:
        print(json.dumps(rows_for(sys.argv[1:]), indent=1))
        return
    names = all_names()
    with multiprocessing.get_context("spawn").Pool() as pool:
        all_facts, rows = dict(zip(names, pool.map(facts_of, names, 4))), {}
    write({name: row(name, all_facts, rows) for name in names})


if __name__ == "__main__":
    main()
