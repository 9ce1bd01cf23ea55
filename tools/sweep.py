"""Every architecture that builds small, through each job with no help: `make sweep`, or `sweep.py llama timm/resnet18`.

The oracle is the model itself: a saved matrix must be transposed exactly when a Linear, a router or an expert holds it.
"""

import collections
import copy
import json
import multiprocessing
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import torch
from safetensors.torch import load_file, save_file

import tiny
import xframe_ckpt as xc

JOBS = ("load", "convert", "convert without a framework", "convert back without our metadata")
# Built-in layers whose keys change, which tests/test_stock_layers.py checks.
_RENAMED = re.compile(r"in_proj_(weight|bias)|parametrizations|weight_(g|v|u|orig)$|_[ih]h_l\d|running_|num_batches")


def build(name):
    """A model with random values, or None."""
    library, _, own = name.partition("/")
    with tiny.attempt(30):
        if library == "timm":
            return tiny.randomized(tiny.import_timm().create_model(own, num_classes=10))
        if library == "diffusers":
            return tiny.small_diffusers_model(tiny.diffusers_classes()[own])
        config_class = tiny.config_classes()[name]
        model_class = tiny.model_classes(config_class)[0]
        with tiny.attempt(30):
            return tiny.with_random_values(model_class, tiny.small(config_class(), depth=4))
        return tiny.with_random_values(model_class, tiny.small(config_class()))
    return None


def save(model, name, folder):
    if name.startswith("timm/"):  # as on the Hub
        folder.mkdir()
        save_file(
            {k: t.contiguous() for k, t in model.state_dict().items()}, folder / "model.safetensors", {"format": "pt"}
        )
        (folder / "config.json").write_text(json.dumps({"architecture": name[5:], "num_classes": 10}))
    else:
        model.save_pretrained(folder)
    (file,) = folder.glob("*.safetensors")
    return {key: tensor for key, tensor in load_file(file).items() if not _RENAMED.search(key)}


def _fingerprint(tensor):
    return round(tensor.detach().double().sum().item(), 9)  # the order of the sum changes with a transpose


def in_paddle(model, saved):
    """The matrices that a Paddle twin would save. Saving renames and splits tensors, so they are traced by value."""
    owners = collections.defaultdict(list)
    for prefix, module in model.named_modules(remove_duplicate=False):
        for leaf, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            is_router = re.search("(Router|Gate|Gating|QuantLinear)$", type(module).__name__)
            is_linear = leaf == "weight" and (isinstance(module, torch.nn.Linear) or bool(is_router))
            owners[tensor.shape, _fingerprint(tensor)].append((f"{prefix}.{leaf}", is_linear))
            if is_linear and tensor.shape != tensor.shape[::-1]:  # a Linear that is saved transposed, as an embedding
                owners[tensor.shape[::-1], _fingerprint(tensor)].append((f"{prefix}.{leaf}", False))
    expected = {}
    for key, tensor in saved.items():
        if tensor.ndim == 2 and tensor.is_floating_point():
            found = owners.get((tensor.shape, _fingerprint(tensor)), [(key, key.endswith("weight"))])
            answers = {is_linear for name, is_linear in found if name == key} or {each for _, each in found}
            is_linear = bool(re.search(r"(head|embed_out)\.weight", key)) if len(answers) > 1 else answers.pop()
            is_linear |= key.endswith(".lm_head.weight")  # even where transformers loads it into an embedding
            expected[key] = np.ascontiguousarray(tensor.float().numpy().T if is_linear else tensor.float().numpy())
    return expected


def check_load(model, folder, saved):
    fresh = tiny.randomized(copy.deepcopy(model))
    xc.load(fresh, folder)
    return [key for key, tensor in fresh.state_dict().items() if not tensor.equal(model.state_dict()[key])]


def check_convert(model, folder, saved):
    xc.convert(folder, folder.parent / "out.pdparams", dtype="float32", overwrite=True)
    written = paddle.load(str(folder.parent / "out.pdparams"), return_numpy=True)
    return [key for key, array in in_paddle(model, saved).items() if not np.array_equal(written.get(key, array), array)]


def check_convert_alone(model, folder, saved):
    with mock.patch.dict(sys.modules, torch=None):  # as if it were not installed
        return check_convert(model, folder, saved)


def check_convert_back(model, folder, saved):
    state = {key: tensor.float().numpy() for key, tensor in saved.items()} | in_paddle(model, saved)
    next(folder.glob("*.safetensors")).unlink()
    paddle.save(state, str(folder / "model_state.pdparams"))
    xc.convert(folder, folder.parent / "back.safetensors")
    written = load_file(folder.parent / "back.safetensors")
    return [key for key, tensor in saved.items() if key in written and not written[key].equal(tensor.float())]


def outcomes(name):
    """By job, "right", "refused" or "wrong", with the details. Empty for a model that does not build or save."""
    tiny.quiet()
    found, saved = {}, None
    with tempfile.TemporaryDirectory() as temporary:
        model, folder = build(name), Path(temporary, "model")
        with tiny.attempt(60):
            saved = save(model, name, folder)
        checks = (check_load, check_convert, check_convert_alone, check_convert_back)
        for job, check in zip(JOBS, checks) if saved else ():
            try:
                wrong = check(model, folder, saved)
                found[job] = ("wrong", wrong[:3]) if wrong else ("right", "")
            except xc.CheckpointError as error:
                found[job] = "refused", " ".join(str(error).split())[:400]
            except Exception as error:  # one crash must not end the sweep
                found[job] = "wrong", repr(error)[:400]
    return found


def all_names():
    timm = tiny.import_timm()
    small = re.compile(r"atto|femto|pico|nano|tiny|xxs|_xs|_t\b|test|b0|small|050|18")
    firsts = (next(filter(small.search, timm.list_models(module=module)), None) for module in timm.list_modules())
    others = [*(f"diffusers/{name}" for name in tiny.diffusers_classes()), *(f"timm/{n}" for n in firsts if n)]
    return [*tiny.config_classes(), *others]


def main():
    tiny.quiet()
    names, totals = sys.argv[1:] or all_names(), collections.defaultdict(collections.Counter)
    with multiprocessing.get_context("spawn").Pool() as pool:
        for name, found in zip(names, pool.imap(outcomes, names, 4)):
            for job, (outcome, details) in found.items():
                totals[name.partition("/")[0] if "/" in name else "transformers", job][outcome] += 1
                if outcome != "right":
                    print(name, job, outcome, details, sep=" | ", flush=True)
    for (library, job), counts in totals.items():
        print(f"{library}, {job}: {counts['right']} right, {counts['refused']} refused, {counts['wrong']} wrong")
    return any(counts["wrong"] for counts in totals.values())


if __name__ == "__main__":
    sys.exit(main())
