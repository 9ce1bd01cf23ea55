"""A quantized weight is copied with its scales, and nothing else is done to it."""

import json

import pytest
from safetensors.numpy import save_file

import xframe_ckpt as xc
from kit import Framework, assert_same, cli, listing, noise, values
from xframe_ckpt.checkpoint.entry import QuantizedError

# What stands for one weight of [8, 8].
SCHEMES = {
    "fp8": {"weight": ((8, 8), "float8_e4m3fn"), "weight_scale_inv": ((2, 2), "float32")},
    "int8": {"weight": ((8, 8), "int8"), "SCB": ((8,), "float32")},
    "nf4": {"weight": ((32, 1), "uint8"), "weight.absmax": ((1,), "float32"), "weight.quant_map": ((16,), "float32")},
    "gptq": {"qweight": ((1, 8), "int32"), "qzeros": ((1, 1), "int32"), "scales": ((1, 8), "float16")},
    "nf4 in bfloat16": {"weight": ((16, 1), "bfloat16"), "weight.quant_state.bitsandbytes__nf4": ((9,), "uint8")},
    "hqq": {"W_q": ((4, 8), "uint8"), "scale": ((8, 1), "float32"), "zero": ((8, 1), "float32")},
    "quanto": {"weight._data": ((8, 8), "float8_e4m3fn"), "weight._scale": ((8, 1), "float32")},
    "tensorrt": {"weight": ((8, 8), "float8_e4m3fn"), "weights_scaling_factor": ((1,), "float32")},
    "packed": {"weight_packed": ((8, 1), "int32"), "weight_scale": ((8, 1), "float16")},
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
