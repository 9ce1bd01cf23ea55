"""A weight whose scheme we do not know is copied with its scales, and nothing else is done to it."""

import json
from types import SimpleNamespace

import pytest
from safetensors.numpy import save_file

import xframe_ckpt as xc
from kit import SAMPLES, Framework, assert_same, cli, listing, noise, values
from xframe_ckpt.checkpoint.entry import QuantizedError

# What stands for one weight of [8, 8].
SCHEMES = {
    "hqq": {"W_q": ((4, 8), "uint8"), "scale": ((8, 1), "float32"), "zero": ((8, 1), "float32")},
    "quanto": {"weight._data": ((8, 8), "float8_e4m3fn"), "weight._scale": ((8, 1), "float32")},
    "tensorrt": {"weight": ((8, 8), "float8_e4m3fn"), "weights_scaling_factor": ((1,), "float32")},
    "sparse": {"weight": ((8, 8), "int8"), "weight_scale": ((8, 1), "float16"), "bitmask_scale": ((8,), "float16")},
}


@pytest.fixture(params=SCHEMES)
def quantized(request, tmp_path):
    state = {f"{layer}.{leaf}": noise(*kind) for layer in "ab" for leaf, kind in SCHEMES[request.param].items()}
    xc.convert({**state, "norm.weight": values((8,))}, tmp_path / "q.pt", layout="torch")
    return tmp_path / "q.pt"


def test_it_is_copied_renamed_and_diffed_exactly(quantized, tmp_path):
    source = xc.open(quantized)
    xc.convert(quantized, tmp_path / "copy.safetensors", rules=xc.Rename("*", "model.*"))
    assert_same(xc.open(tmp_path / "copy.safetensors").select("model"), source)
    tuned = {key: noise(tensor.shape, tensor.dtype, 1) for key, tensor in source.items()}
    assert_same(xc.apply_diff(quantized, xc.make_diff(quantized, tuned)), tuned)
    roles = {facts["role"] for facts in json.loads(cli("inspect", quantized, "--json").stdout)["tensors"].values()}
    assert roles == {"quantized", None}


def test_whatever_needs_its_values_is_refused(quantized, tmp_path):
    keys, out = list(xc.open(quantized)), tmp_path / "out.safetensors"
    codes = keys[0].removeprefix("a.")
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    save_file(
        {"a.lora_A.weight": values((2, 8)), "a.lora_B.weight": values((8, 2))},
        tmp_path / "lora" / "adapter_model.safetensors",
    )
    before = listing(tmp_path)
    for job in (
        lambda: xc.convert(quantized, out, dtype="bfloat16"),
        lambda: xc.convert(quantized, out, to="paddle", guess=True),
        lambda: xc.save(quantized, out, rules=xc.Cast(keys[0], "float32")),
        lambda: xc.save(quantized, out, rules=xc.Transpose(keys[0])),
        lambda: xc.save(quantized, out, rules=xc.Fuse([f"a.{codes}", f"b.{codes}"], "ab.weight", dim=0)),
        lambda: xc.save(quantized, out, rules=[xc.Drop(key) for key in keys[1:] if key.startswith("a.")]),
        lambda: xc.reshard(quantized, tmp_path / "two", 2, plan={"norm.weight": "column"}),
        lambda: xc.apply_diff(quantized, {"a.weight": values((8, 8))}),
        lambda: xc.apply_diff(quantized, tmp_path / "lora"),
    ):
        with pytest.raises(QuantizedError):
            job()
    assert listing(tmp_path) == before


def test_it_loads_only_into_a_model_that_holds_the_same_tensors(quantized, torch):
    fw = Framework("torch")
    model = fw.holder(a=fw.linear(8, 8, False), b=fw.linear(8, 8, False), norm=torch.nn.RMSNorm(8))
    with pytest.raises(QuantizedError):
        xc.load(model, quantized, strict=False, on_mismatch="skip")
    state = torch.load(quantized)
    if not any(key.count(".") > 1 for key in state):
        model.a, model.b = fw.holder(), fw.holder()
        for key in state.keys() - {"norm.weight"}:
            getattr(model, key[0]).register_buffer(key[2:], torch.zeros_like(state[key]))
        assert xc.load(model, quantized).ok
        assert_same(model.state_dict(), state)


def test_float8_without_scales_and_scales_beside_floats_are_ordinary(tmp_path):
    state = {"a.weight": values((4, 4), "float8_e4m3fn"), "b.weight": values((4, 4)), "b.scale": values((4,))}
    xc.convert(state, tmp_path / "a.pt", layout="torch", dtype="float32")
    assert_same(xc.open(tmp_path / "a.pt"), {key: value.astype("float32") for key, value in state.items()})


@pytest.mark.filterwarnings("ignore")
def test_torchscripts_packed_weights_are_not_dropped(torch, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.LayerNorm(3))
    torch.jit.save(
        torch.jit.script(torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})), tmp_path / "a.pt"
    )
    assert any(key.startswith("0.") for key in xc.open(tmp_path / "a.pt"))
    with pytest.raises(xc.SourceError, match="packed"):
        xc.convert(tmp_path / "a.pt", tmp_path / "b.safetensors")


def test_plain_values_never_go_under_the_old_scales(torch):
    model, plain = torch.nn.Module(), {"weight": torch.ones(4, 4)}
    model.register_buffer("weight", torch.ones(4, 4).to(torch.float8_e4m3fn))
    model.register_buffer("weight_scale", torch.ones(1))
    for source in (plain, [model, plain]):
        with pytest.raises(QuantizedError):
            xc.load(model, source, strict=False)


def damaged(name, folder, change, **settings):
    state = {key: tensor.numpy() for key, tensor in xc.open(SAMPLES / "quantized" / name).items()}
    config = json.loads((SAMPLES / "quantized" / name / "config.json").read_text())
    config["quantization_config"] |= settings
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    xc.save({key: new for key, old in state.items() if (new := change(key, old)) is not None}, folder / "model.pt")
    return folder


@pytest.mark.parametrize("fault", ["missing", "short"])
@pytest.mark.parametrize(
    ("name", "leaf"),
    [
        ("fp8-block", "weight_scale_inv"),
        ("int8-channel", "weight_scale"),
        ("gptq-4", "scales"),
        ("gptq-8-shuffled", "g_idx"),
        ("awq", "qzeros"),
        ("packed-4-zeros", "weight_zero_point"),
        ("nvfp4", "weight_scale"),
        ("bnb-fp4", "weight.absmax"),
        ("bnb-int8", "SCB"),
    ],
)
def test_scales_that_are_missing_or_do_not_fit_are_named(name, leaf, fault, tmp_path):
    def change(key, tensor):
        return tensor if not key.endswith(f"o_proj.{leaf}") else tensor[:-1] if fault == "short" else None

    source = damaged(name, tmp_path / "source", change)
    for job in (
        lambda: xc.convert(source, tmp_path / "out.safetensors", dtype="bfloat16"),
        lambda: xc.reshard(source, tmp_path / "out", 2),
    ):
        with pytest.raises(QuantizedError, match="o_proj"):
            job()
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("fp8-block", {"quant_method": "next-year"}, "next-year"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "marlin"),
        ("awq", {"version": "gemv"}, "gemv"),
    ],
)
def test_an_unknown_variant_is_named_and_can_still_be_copied(name, settings, cause, tmp_path):
    source = damaged(name, tmp_path / "source", lambda key, tensor: tensor, **settings)
    with pytest.raises(QuantizedError, match=cause):
        xc.convert(source, tmp_path / "out.safetensors", dtype="bfloat16")
    xc.convert(source, tmp_path / "out.safetensors", layout="torch")
    assert_same(xc.open(tmp_path / "out.safetensors"), xc.open(source))


def test_a_model_with_another_block_size_refuses_scales_of_the_same_shape(torch, tmp_path):
    model, state = (
        torch.nn.Module(),
        {"weight": torch.ones(192, 192).to(torch.float8_e4m3fn), "weight_scale": torch.ones(2, 2)},
    )
    for key, tensor in state.items():
        model.register_buffer(key, tensor.clone())
    model.config = SimpleNamespace(quantization_config={"quant_method": "fp8", "weight_block_size": [96, 96]})
    torch.save(state, tmp_path / "model.pt")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    with pytest.raises(QuantizedError, match="block size"):
        xc.load(model, tmp_path)
