"""Other trainers' checkpoints. ecosystem/trainers.py made the samples with the trainers themselves."""

import json
import pickle
import shutil

import numpy as np
import pytest

import stopped_run as run
import xframe_ckpt as xc
from kit import ROOT, SAMPLES, Framework, array, assert_close, assert_same, cli, needs_transformers, snapshot
from training import Run

FOLDER = SAMPLES / "trainers"
# By sample: its number of processes, and the job.
JOBS = {
    "trainer": "1 trainer",
    "lightning": "1 lightning",
    "zero1": "2 zero 1 bfloat16",
    "zero2": "2 zero 2",
    "zero3": "2 zero 3",
    "zero3-frozen": "3 zero 3 bfloat16",
    "nadam": "2 nadam",
    "elastic": "2 nadam elastic",
    "pipeline": "2 pipeline",
    "fsdp1": "2 fsdp1",
    "megatron": "1 megatron 1 1 1",
    "megatron-stages": "4 megatron 2 2 1",
    "megatron-experts": "4 megatron 2 1 2",
}


def arrays(source):
    return {key: tensor.numpy() for key, tensor in xc.open(source).items()}


def fresh_parts(fw):
    reference = run.llama(seed=1)
    if fw.is_torch:
        return dict(zip(("model", "optimizer", "scheduler"), (reference, *run.torch_optimizer(reference))))
    from paddle_llama import Llama

    model = Llama({**reference.config.to_dict(), "rope_theta": 10000.0})
    scheduler = fw.module.optimizer.lr.LambdaDecay(run.RATE, run.share_of_rate)
    optimizer = fw.module.optimizer.AdamW(scheduler, parameters=run.groups(model), weight_decay=run.DECAY)
    return {"model": model, "optimizer": optimizer}


def check_continues(fw, folder):
    parts = fresh_parts(fw)
    report = xc.restore(folder / "run", parts)
    assert report.ok and report.step == run.STOP
    model, optimizer = parts["model"], parts["optimizer"]
    for step in range(run.STOP, run.END):
        logits = model(fw.tensor(run.tokens(step)))
        run.loss(getattr(logits, "logits", logits)).backward()
        optimizer.step()
        optimizer.zero_grad() if fw.is_torch else optimizer.clear_grad()
        (parts["scheduler"] if fw.is_torch else optimizer._learning_rate).step()
    expected = arrays(folder / "end.safetensors")
    for key, weight in model.named_parameters():
        assert_close(fw.out_in(weight) if "_proj" in key else weight, expected[key])


@needs_transformers
@pytest.mark.parametrize("name", ["trainer", "lightning", "zero2", "zero3"])
def test_a_stopped_run_goes_on_as_it_would_have(other, torch, name):
    check_continues(other, FOLDER / name)


def check_weights(folder):
    found = arrays(folder / "run")
    for key, expected in arrays(folder / "weights.safetensors").items():
        assert_same(found.pop(key).astype("float32"), expected.astype("float32"))
    # zero_to_fp32 leaves out stage 1's frozen weights.
    assert list(found) == ["model.layers.0.mlp.up_proj.weight"] * (folder.name == "zero1")


@pytest.mark.parametrize("name", ["zero1", "zero3-frozen", "pipeline", "fsdp1"])
def test_the_weights_are_those_that_the_trainer_itself_gathers(name):
    check_weights(FOLDER / name)


def check_megatron(folder):
    """torch_dist has the whole tensors, as megatron-core itself puts them together."""
    whole = {
        key.replace("linear_qkv.layer_norm_", "~1").replace("linear_fc1.layer_norm_", "~2"): t
        for key, t in arrays(folder / "torch_dist").items()
    }
    whole = {
        key.replace("self_attention.~1", "input_layernorm.").replace("mlp.~2", "pre_mlp_layernorm."): t
        for key, t in whole.items()
    }
    assert_same(arrays(folder / "run"), whole)
    assert whole["decoder.layers.1.self_attention.linear_qkv.weight"].shape == (16, 8)


@pytest.mark.parametrize("name", ["megatron-stages", "megatron-experts"])
def test_megatrons_ranks_make_its_own_whole_tensors(name):
    check_megatron(FOLDER / name)


def edited_megatron(torch, name, folder, edit):
    """A copy of a sample, after `edit(saved, path)` has changed each rank's file."""
    shutil.copytree(FOLDER / name, folder)
    for path in folder.glob("run/*/*/*.pt"):
        edit(saved := torch.load(path, weights_only=False), path)
        torch.save(saved, path)
    return folder


def test_megatrons_mlp_is_gated_whichever_argument_made_it_so(torch, tmp_path):
    def as_geglu(saved, path):
        vars(saved["args"]).update(swiglu=False, gated_linear_unit=False, quick_geglu=True)

    check_megatron(edited_megatron(torch, "megatron-stages", tmp_path / "copy", as_geglu))


def test_megatrons_experts_with_their_own_tensor_parallel_size_are_refused(torch, tmp_path):
    """With no expert parallelism, each tensor rank then holds every expert whole."""

    def with_whole_experts(saved, path):
        vars(saved["args"]).update(num_experts=2, expert_tensor_parallel_size=1)

    with pytest.raises(xc.SourceError, match="expert_tensor_parallel_size of 1"):
        xc.open(edited_megatron(torch, "megatron-stages", tmp_path / "copy", with_whole_experts) / "run")


def test_megatrons_drifted_copies_follow_the_replicas_option(torch, tmp_path):
    key = "decoder.final_layernorm.weight"

    def drift(saved, path):
        if path.parent.name == "mp_rank_01_001":
            saved["model"][key] += 1

    folder = edited_megatron(torch, "megatron-stages", tmp_path / "copy", drift)
    with pytest.raises(xc.MismatchError, match="replicas='first'"):
        xc.convert(folder / "run", tmp_path / "out.safetensors")
    expected = arrays(folder / "torch_dist")[key]
    assert_same(xc.open(folder / "run", replicas="first")[key], expected)
    assert_close(xc.open(folder / "run", replicas="mean")[key], expected + 0.5)


@needs_transformers
def test_the_megatron_recipe_gives_megatrons_logits(torch, tmp_path):
    from transformers import AutoModelForCausalLM

    xc.convert(FOLDER / "megatron/run", tmp_path / "hf", to="torch", recipe="megatron")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert_close(model(torch.arange(8)[None]).logits, arrays(FOLDER / "megatron/logits.safetensors")["logits"])
    xc.convert(tmp_path / "hf", tmp_path / "back", to="torch", recipe="megatron")
    assert_same(arrays(tmp_path / "back"), arrays(FOLDER / "megatron/run"))


@needs_transformers
def test_megatrons_optimizer_follows_its_weights_through_the_recipe(torch, tmp_path):
    """Each rank gets torch's own Adam with Megatron's two groups, and a first moment that is its weights."""
    from transformers import AutoModelForCausalLM

    folder = shutil.copytree(FOLDER / "megatron-stages/run", tmp_path / "run")
    for path in folder.glob("*/*/*.pt"):
        saved = torch.load(path, weights_only=False)
        weights = [torch.nn.Parameter(t.clone()) for t in saved["model"].values() if isinstance(t, torch.Tensor)]
        adam = torch.optim.AdamW([{"params": [p for p in weights if p.ndim == n]} for n in (2, 1)], betas=(0.0, 0.5))
        for weight in weights:
            weight.grad = weight.detach().clone()
        adam.step()
        torch.save({**saved, "optimizer": adam.state_dict()}, path)
    xc.convert(folder, tmp_path / "hf", to="torch", recipe="megatron")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    adam = torch.optim.AdamW(model.parameters())
    assert xc.restore(folder, {"model": model, "optimizer": adam}, recipe="megatron").step == 3
    for weight in model.parameters():
        assert_same(adam.state[weight]["exp_avg"], weight)


@pytest.mark.parametrize(
    ("name", "pattern", "named"),
    [
        ("zero2", "*rank_1_*optim*", "zero_pp_rank_1"),
        ("zero3-frozen", "*rank_2_*model_states.pt", "zero_pp_rank_2"),
        ("pipeline", "mp_rank_01*", "mp_rank_01"),
        ("fsdp1", "*rank1.pt", "rank 1"),
        ("megatron-stages", "mp_rank_01_001/*", "mp_rank_01_001"),
    ],
)
def test_a_missing_rank_is_named(name, pattern, named, tmp_path):
    (path,) = shutil.copytree(FOLDER / name / "run", tmp_path / "run").rglob(pattern)
    path.unlink()
    with pytest.raises(xc.SourceError, match=named):
        xc.open(tmp_path / "run")


def test_a_run_is_an_ordinary_source(tmp_path):
    assert "DeepSpeed" in cli("inspect", FOLDER / "zero3/run").stdout
    xc.convert(FOLDER / "zero3-frozen/run", tmp_path / "a.pdparams")
    key = "model.layers.0.self_attn.q_proj.weight"
    assert_same(xc.open(tmp_path / "a.pdparams")[key], arrays(FOLDER / "zero3-frozen/weights.safetensors")[key].T)


@needs_transformers
def test_lightnings_average_goes_to_the_average(torch):
    parts, (path,) = {"model": run.llama(1), "ema": run.llama(2)}, FOLDER.glob("lightning/run/*/*.ckpt")
    xc.restore(path, parts)
    for part, name in (("model", "current_model_state"), ("ema", "state_dict")):
        assert_same(snapshot(parts[part]), xc.open(path).select(f"{name}/net"))


@pytest.mark.parametrize("suite", ["PaddleOCR", "PaddleClas", "PaddleDetection"])
def test_paddles_suites(paddle, other, suite, tmp_path):
    """Their own calls of paddle.save, repeated."""
    old, stem = (
        Run(Framework("paddle"), "adam").train(3),
        str(tmp_path / ("7" if suite == "PaddleDetection" else "latest")),
    )
    weights, state = old.model.state_dict(), old.optimizer.state_dict()
    average = {key: value.detach() * 0.5 for key, value in weights.items()}
    files = {
        "PaddleOCR": {".pdparams": weights, ".pdopt": state},
        "PaddleClas": {".pdparams": weights, ".ema.pdparams": average, ".pdopt": [state], ".pdstates": {"epoch": 7}},
        "PaddleDetection": {".pdparams": average, ".pdema": weights, ".pdopt": {**state, "last_epoch": 7}},
    }
    for suffix, saved in files[suite].items():
        paddle.save(saved, stem + suffix)
    if suite == "PaddleOCR":
        (tmp_path / "latest.states").write_bytes(pickle.dumps({"epoch": 7}, 2))
    new, ema = Run(other, "adam"), Run(other, "adam").model
    report = xc.restore(tmp_path, {**new.parts, "ema": ema})
    assert (report.values.get("last_epoch") or report.values["states"]["epoch"]) == 7
    assert_same(ema[0].bias, (weights if suite == "PaddleOCR" else average)["0.bias"])
    new.steps = old.steps
    assert_close(new.train(5).model[0].bias, old.train(5).model[0].bias)


def paddle_llama_run(paddle):
    parts = fresh_parts(Framework("paddle"))
    run.loss(parts["model"](paddle.to_tensor(run.tokens(0)))).backward()
    parts["optimizer"].step()
    state = parts["optimizer"].state_dict()
    slots = {
        key: {name[len(p.name) + 1 :]: array(t) for name, t in state.items() if name.startswith(f"{p.name}_")}
        for key, p in parts["model"].state_dict().items()
    }
    return snapshot(parts["model"]), slots


def write_paddlenlp(paddle, form, folder, weights, slots):
    """As PaddleFormers' source says. Its trainer does not run on a CPU."""
    (folder / "config.json").write_text(json.dumps(run.llama().config.to_dict()))
    flat = {
        f"{key}{'/' if form == 'unified' else '.'}{name}": t for key, own in slots.items() for name, t in own.items()
    }
    if form == "unified":
        xc.convert(
            {key: t.T if "_proj" in key else t for key, t in weights.items()}, folder, layout="torch", to="torch"
        )
        xc.save(flat, folder / "optimizer-00001-of-00001.safetensors")
        index = {"weight_map": dict.fromkeys(flat, "optimizer-00001-of-00001.safetensors")}
        (folder / "optimizer.safetensors.index.json").write_text(json.dumps(index))
    elif form == "flex":
        for name, state in (("model_state", weights), ("optimizer_state", flat)):
            paddle.distributed.save_state_dict({k: paddle.to_tensor(t) for k, t in state.items()}, str(folder / name))
    else:
        (folder / "config.json").write_text(
            json.dumps(
                run.llama().config.to_dict() | {"num_key_value_heads": 2, "head_dim": 2, "num_attention_heads": 4}
            )
        )
        for tp, pp in np.ndindex(2, 2):
            write_paddlenlp_rank(form, folder, tp, pp, weights, slots)


def write_paddlenlp_rank(form, folder, tp, pp, weights, slots):
    def share(key, tensor):
        axis = 0 if "o_proj" in key or "down_proj" in key or "embed" in key else 1
        return np.array_split(tensor, 2, axis)[tp] if tensor.ndim == 2 else tensor

    own = {key: share(key, t) for key, t in weights.items() if ("layers.1" in key or key == "model.norm.weight") == pp}
    names = {key: f"linear_{number}.w_0" for number, key in enumerate(own)}  # the same in every process
    (folder / f"model_state.tp0{tp}_pp0{pp}.pdparams").write_bytes(
        pickle.dumps({**own, "StructuredToParameterName@@": names})
    )
    for shard in range(2):
        state = {}
        for number, key in enumerate(own):
            for name, tensor in slots[key].items():
                if form == "sharding V2":
                    padded = np.append(share(key, tensor), np.zeros(3, "float32"))
                    state[f"{names[key]}_{name}"] = tensor if "pow" in name else np.array_split(padded, 2)[shard]
                elif number % 2 == shard:
                    state[f"{names[key]}_{name}"] = share(key, tensor)
        (folder / f"optimizer.tp0{tp}_pp0{pp}_shard0{shard}.pdopt").write_bytes(pickle.dumps(state))


@needs_transformers
@pytest.mark.parametrize("form", ["sharding V1", "sharding V2", "unified", "flex"])
def test_paddlenlps_trainers(paddle, torch, form, tmp_path, monkeypatch):
    monkeypatch.setitem(run.SIZES, "intermediate_size", 12)
    weights, slots = paddle_llama_run(paddle)
    write_paddlenlp(paddle, form, tmp_path, weights, slots)
    parts = fresh_parts(Framework("torch"))
    xc.restore(tmp_path, {name: parts[name] for name in ("model", "optimizer")})
    for key, parameter in parts["model"].named_parameters():
        state, turn = parts["optimizer"].state[parameter], np.transpose if "_proj" in key else np.asarray
        assert_same(parameter, turn(weights[key]))
        assert_same(state["exp_avg_sq"], turn(slots[key]["moment2_0"]))
        assert state["step"] == 1
    if form == "sharding V1":
        drifted = {**weights, "model.norm.weight": weights["model.norm.weight"] + 1}
        write_paddlenlp_rank(form, tmp_path, 1, 1, drifted, slots)
        assert_same(xc.open(tmp_path, replicas="first")["model.norm.weight"], weights["model.norm.weight"])
        for path in tmp_path.glob("*_pp01*"):
            path.unlink()
        with pytest.raises(xc.SourceError, match="lacks its last pipeline stage"):
            xc.open(tmp_path)


@needs_transformers
def test_accelerate_and_its_wrappers(torch, tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    old, new, plain = (Run(Framework("torch"), "cosine") for _ in range(3))
    old.model, old.optimizer, old.scheduler = accelerator.prepare(*old.parts.values())
    old.train(3)
    accelerator.save_state(tmp_path / "checkpoints/checkpoint_0")
    new.model, new.optimizer, new.scheduler = accelerator.prepare(*new.parts.values())
    expected = snapshot(old.train(3).model)
    for each in (new, plain):
        each.steps = 3
        assert xc.restore(tmp_path, each.parts).ok
        assert_same(snapshot(each.train(3).model), expected)


def check_nadam(folder):
    model, optimizer = run.with_nadam()
    if folder.name == "elastic":
        with pytest.raises(xc.SourceError, match="elastic_checkpoint.*leave the optimizer out"):
            xc.restore(folder / "run", {"model": model, "optimizer": optimizer})
        assert xc.restore(folder / "run", {"model": model}).ok
    else:
        assert xc.restore(folder / "run", {"model": model, "optimizer": optimizer}).ok
        for name, expected in arrays(folder / "reference/slots.safetensors").items():
            key, slot = name.split(".")
            assert_close(optimizer.state[model.get_parameter(key)][slot], expected)
    assert_close(model.weight, arrays(folder / "weights.safetensors")["weight"])


@pytest.mark.parametrize("name", ["nadam", "elastic"])
def test_zero_with_nadam(torch, name):
    check_nadam(FOLDER / name)


@pytest.mark.parametrize("layer", ["layer_00", "layer_03"])
def test_a_missing_pipeline_layer_is_named(tmp_path, layer):
    ignore = shutil.ignore_patterns("*optim_states.pt", f"{layer}*")
    with pytest.raises(xc.SourceError, match=f"lacks '?{layer}"):
        xc.open(shutil.copytree(FOLDER / "pipeline/run", tmp_path / "run", ignore=ignore))


@pytest.mark.parametrize(
    ("steps", "latest"),
    [
        ({"last": 4, "last-v1": 12, "epoch=0-step=4": 4}, "last-v1"),
        ({"epoch=0-step=4": 4, "epoch=0-step=4-v2": 4, "epoch=0-step=4-v10": 4}, "epoch=0-step=4-v10"),
        ({"last": 4, "epoch=1-step=8": 8}, "epoch=1-step=8"),
        ({"last": 12, "last-v1": 4}, None),
    ],
)
def test_the_latest_of_lightnings_files(torch, tmp_path, steps, latest):
    for name, step in steps.items():
        torch.save({"global_step": step, "state_dict": {"w": torch.ones(1)}}, tmp_path / f"{name}.ckpt")
    if latest:
        assert xc.open(tmp_path).files[0].stem == latest
    else:
        with pytest.raises(
            xc.SourceError, match="last-v1.ckpt is from the latest run, but last.ckpt has a higher step"
        ):
            xc.open(tmp_path)


@needs_transformers
def test_lightnings_average_goes_to_an_averaged_model(torch):
    model, inner = (torch.nn.ModuleDict({"net": run.llama(seed=1)}) for _ in range(2))
    average = torch.optim.swa_utils.AveragedModel(inner)
    assert xc.restore(FOLDER / "lightning/run", {"model": model, "ema": average}).ok
    saved = torch.load(next((FOLDER / "lightning").rglob("*.ckpt")), weights_only=False)
    assert_same(average.module.state_dict(), saved["state_dict"])
    assert average.n_averaged == saved["averaging_state"]["n_averaged"] > 0


@needs_transformers
def test_an_optimizer_of_experts_that_transformers_stacks(torch, tmp_path):
    import transformers

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_local_experts": 2}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    models = [transformers.MixtralForCausalLM(config) for _ in range(2)]
    old, new = (torch.optim.AdamW(model.parameters()) for model in models)
    for weight in models[0].parameters():
        weight.grad = torch.randn_like(weight)
    old.step()
    models[0].save_pretrained(tmp_path)
    torch.save(old.state_dict(), tmp_path / "optimizer.pt")
    assert xc.restore(tmp_path, {"model": models[1], "optimizer": new}).ok
    torch.testing.assert_close(new.state_dict()["state"], old.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize("width", [2, 3])
def test_accelerates_further_models(torch, tmp_path, width):
    def build():
        a, b = torch.nn.Linear(2, 2), torch.nn.Linear(2, width)
        return a, b, torch.optim.Adam(a.parameters()), torch.optim.Adam(b.parameters())

    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    (a, b, for_a, for_b), (new_a, new_b, new_for_a, _), average = build(), build(), torch.nn.Linear(2, 2)
    accelerator.prepare(a, b, for_b, for_a)
    accelerator.register_for_checkpointing(average)
    for model, optimizer in ((a, for_a), (b, for_b)):
        model(torch.randn(3, 2)).sum().backward()
        optimizer.step()
    folder = accelerator.save_state(tmp_path / "run")
    assert "model_1.safetensors" in str(xc.convert(folder, tmp_path / "a.safetensors"))
    assert xc.restore(folder, {"model_1": new_b}).ok
    assert_same(snapshot(new_b), snapshot(b))
    parts = {"model": new_a, "ema": torch.nn.Linear(2, 2), "optimizer": new_for_a}
    with pytest.raises(xc.MismatchError, match="custom_checkpoint_0"):
        xc.restore(folder, parts)
    select = {"ema": "custom_checkpoint_0"}
    if width == 2:
        with pytest.raises(xc.MismatchError, match="order of prepare"):
            xc.restore(folder, parts, select=select)
        select["optimizer"] = "optimizer_1"
    assert xc.restore(folder, parts, select=select).ok
    assert_same(snapshot(parts["ema"]), snapshot(average))
    assert_same(new_for_a.state[new_a.weight]["exp_avg"], for_a.state[a.weight]["exp_avg"])


@pytest.mark.ecosystem
@pytest.mark.parametrize("name", JOBS)
def test_with_the_trainer_itself(name, torch, tmp_path):
    from launching import launch

    (ranks, *job), folder = JOBS[name].split(), tmp_path / name
    folder.mkdir()
    status, printed = launch("torch", ranks, folder, ROOT / "tests/ecosystem/trainers.py", *job)
    assert status == 0, printed[-3000:]
    if (folder / "end.safetensors").exists():
        check_continues(Framework("torch"), folder)
    elif (folder / "reference/slots.safetensors").exists():
        check_nadam(folder)
    elif (folder / "weights.safetensors").exists():
        check_weights(folder)
    elif (folder / "torch_dist").exists():
        check_megatron(folder)
    else:
        assert_close(*(arrays(each / "logits.safetensors")["logits"] for each in (folder, FOLDER / name)))


def test_a_model_at_the_top_of_a_run_is_said_not_to_be_its_latest_step(tmp_path):
    for name, value in (("", 4.0), ("checkpoint-4", 4.0), ("checkpoint-12", 12.0)):
        xc.save({"bias": np.array([value])}, tmp_path / "run" / name / "model.safetensors")
    report = xc.save(tmp_path / "run", tmp_path / "out.npz")
    assert np.load(report.path)["bias"] == 4 and "checkpoint-12" in report.notes[0]
