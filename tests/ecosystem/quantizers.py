"""Quantizes models with each scheme's own library, which `make test-ecosystem` installs.

    quantizers.py samples FOLDER              tiny models, as in tests/samples/quantized
    quantizers.py live FOLDER                 loads into models that bitsandbytes runs
    quantizers.py real MODEL SCHEME FOLDER    a pretrained model, and its logits

Each scheme writes a folder, and returns the real values of its weights as the library itself computes them.
"""

import importlib
import json
import sys
import types
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from kit import ROOT, TOKENS, array, digest
from tiny_models import transformers_model

LIBRARIES = ROOT / ".venv-quantizers"
sys.path.append(str(LIBRARIES))


def module_alone(name):
    """Without its packages' __init__ files, which need a GPU or an older transformers."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), types.ModuleType(".".join(parts[:depth])))
        package.__path__ = [str(LIBRARIES.joinpath(*parts[:depth]))]
    return importlib.import_module(name)


def by_layer(quantize, settings):
    """A scheme from a function that gives one Linear's stored tensors and real values."""

    def scheme(model, folder):
        state, real = dict(model.state_dict()), {}
        for name, layer in model.named_modules():
            if name.endswith("_proj"):
                stored, real[f"{name}.weight"] = quantize(layer)
                del state[f"{name}.weight"]
                state |= {f"{name}.{leaf}": tensor.contiguous() for leaf, tensor in stored.items()}
        model.config.quantization_config = settings
        model.config.save_pretrained(folder)
        save_file(state, folder / "model.safetensors", {"format": "pt"})
        return real

    return scheme


def ranges(weight, bits, groups):
    """Scales and zero points for rounding to nearest, with the weight clamped to them. AutoGPTQ has no zero of 0."""
    columns = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([end(each, 1) for each in columns], 1) for end in (torch.amin, torch.amax))
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1)
    weight.clamp_(*(((end - zeros) * scales)[:, groups] for end in (0, 2**bits - 1)))
    return scales, zeros


def gptq(bits, size, shuffled=False):
    def quantize(layer):
        library = module_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
        inputs, groups = layer.in_features, torch.arange(layer.in_features, dtype=torch.int32) // size
        if shuffled:  # layers with the same inputs get the same order
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
        scales, zeros = ranges(layer.weight, bits, groups)
        packed = library.QuantLinear(bits, size, inputs, layer.out_features, False)
        packed.pack(layer.half(), scales, zeros, groups)
        return packed.state_dict(), packed(torch.eye(inputs).half()).T

    return by_layer(quantize, {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": shuffled})


def awq(layer):
    library = module_alone("awq.modules.linear.gemm")
    scales, zeros = ranges(layer.weight, 4, torch.arange(layer.in_features) // 16)
    packed = library.WQLinear_GEMM.from_linear(layer, 4, 16, scales=scales.T, zeros=zeros.T)
    return packed.state_dict(), library.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 16).T


def fp8(**settings):
    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 16), **settings)

    def quantize(layer):
        from transformers.integrations import finegrained_fp8 as library

        quantizer = types.SimpleNamespace(quantization_config=config)
        stored = library.Fp8Quantize(quantizer)._quantize_one("a.weight", layer.weight)
        real = library.Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)
        return {key.removeprefix("a."): tensor for key, tensor in stored.items()}, real

    return by_layer(quantize, config.to_dict())


def modelopt(layer):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, overall = NVFP4QTensor.quantize(layer.weight, 16)
    real = packed.dequantize(torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16})
    return {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": overall}, real


def compressed(preset, **changes):
    def scheme(model, folder):
        from compressed_tensors import ModelCompressor, quantization
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        group = quantization.preset_name_to_scheme(preset, ["Linear"])
        group.weights = args = group.weights.model_copy(update=changes)
        config = quantization.QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"])
        quantization.apply_quantization_config(model.bfloat16(), config)
        layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
        for layer in layers.values():
            weight, grid = layer.weight, layer.weight_scale.shape
            block = args.block_structure or (1, args.group_size or weight.shape[1])
            rows, columns = weight.shape if len(grid) == 1 else block
            padding = (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows)
            blocks = torch.nn.functional.pad(weight, padding).unfold(0, rows, rows).unfold(1, columns, columns)
            low, high = blocks.amin((2, 3)).reshape(grid), blocks.amax((2, 3)).reshape(grid)
            found = {"input_scale": torch.tensor([0.5])}
            if hasattr(layer, "weight_global_scale"):
                found["weight_global_scale"] = generate_gparam(weight.min().float(), weight.max().float())
            found["weight_scale"], found["weight_zero_point"] = calculate_qparams(
                low, high, args, found.get("weight_global_scale")
            )
            for name in found.keys() & dict(layer.named_parameters()).keys():
                getattr(layer, name).data = found[name].to(getattr(layer, name).dtype)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(folder)
        compressor.decompress_model(model)
        return {f"{name}.weight": layer.weight for name, layer in layers.items()}

    return scheme


def bitsandbytes(**settings):
    def scheme(model, folder):
        from bitsandbytes import functional

        model.save_pretrained(folder)
        config = transformers.BitsAndBytesConfig(**settings)
        model = type(model).from_pretrained(folder, quantization_config=config, device_map="cpu")
        model.save_pretrained(folder)
        weights = {key: value for key, value in model.named_parameters() if not value.is_floating_point()}
        if config.load_in_8bit:  # it multiplies by 1/127, which is one more rounding in float32
            return {key: functional.int8_vectorwise_dequant(w.data, w.SCB).bfloat16() for key, w in weights.items()}
        return {key: functional.dequantize_4bit(w.data, w.quant_state) for key, w in weights.items()}

    return scheme


def gpt_oss(model, folder):
    """transformers quantizes only on a GPU, so the codes and exponents are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.GptOssConfig(vocab_size=24, num_hidden_layers=1, **sizes, **heads)
    state, real = dict(transformers.GptOssForCausalLM(config).bfloat16().state_dict()), {}
    for key in [key for key in state if key.endswith("_proj")]:
        experts, inputs, outputs = state.pop(key).shape
        state[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        state[f"{key}_scales"] = torch.randint(118, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
        real[key] = convert_moe_packed_tensors(state[f"{key}_blocks"], state[f"{key}_scales"])
    config.quantization_config = transformers.Mxfp4Config().to_dict()
    config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return real


four_bits = partial(bitsandbytes, load_in_4bit=True)
SCHEMES = {
    "fp8-block": fp8(),
    "fp8-ue8m0": fp8(scale_fmt="ue8m0"),
    "fp8-partial-blocks": compressed("FP8_BLOCK", block_structure=[24, 24]),
    "fp8-channel": compressed("FP8_DYNAMIC"),
    "fp8-tensor": compressed("FP8"),
    "int8-channel": compressed("W8A8"),
    "gptq-4": gptq(4, 16),
    "gptq-3": gptq(3, 32),
    "gptq-2-partial-group": gptq(2, 48),
    "gptq-8-shuffled": gptq(8, 16, shuffled=True),
    "awq": by_layer(awq, {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm", "zero_point": True}),
    "packed-4": compressed("W4A16", group_size=32),
    "packed-4-zeros": compressed("W4A16_ASYM", group_size=16),
    "packed-3": compressed("W3A16", group_size=32),
    "mxfp4": compressed("MXFP4A16"),
    "nvfp4": compressed("NVFP4A16"),
    "nvfp4-modelopt": by_layer(modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "bnb-nf4": four_bits(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "bnb-fp4": four_bits(bnb_4bit_quant_type="fp4"),
    "bnb-int8": bitsandbytes(load_in_8bit=True),
    "gpt-oss": gpt_oss,
}


def samples(folder):
    expected = {}
    for name, scheme in SCHEMES.items():
        width = 128 if name == "bnb-nf4" else 64  # so that two ranks get whole blocks
        model = transformers_model("llama", hidden_size=width, intermediate_size=width, num_hidden_layers=1)
        real = {key: array(tensor) for key, tensor in scheme(model, Path(folder, name)).items()}
        expected[name] = {key: [value.dtype.name, digest(value)] for key, value in real.items()}
        Path(folder, name, "generation_config.json").unlink(missing_ok=True)
    Path(folder, "expected.json").write_text(json.dumps(expected))


def real(source, name, folder):
    """The logits are those of the quantized folder, as transformers loads it with the scheme's library."""
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    SCHEMES[name](load(source), Path(folder))
    model = load(folder, device_map="cpu")
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # or bitsandbytes computes in bfloat16, where the CPU can
    logits = model(torch.tensor(TOKENS)).logits
    save_file({"logits": logits.float()}, Path(folder).with_suffix(".logits"))


def live(folder):
    import xframe_ckpt as xc

    tokens = torch.arange(8)[None]
    for name in ("bnb-nf4", "bnb-fp4", "bnb-int8"):
        paths = [Path(folder, f"{name}-{seed}") for seed in range(2)]
        for seed, path in enumerate(paths):
            SCHEMES[name](transformers_model("llama", seed, hidden_size=128, intermediate_size=128), path)
        model, other = (transformers.LlamaForCausalLM.from_pretrained(path, device_map="cpu") for path in paths)
        assert not model(tokens).logits.equal(other(tokens).logits)
        logits = other(tokens).logits
        xc.save(other, Path(folder, f"{name}.safetensors"))  # which must not disturb a model that has run
        assert (other(tokens).logits - logits).abs().max() < 0.02 * logits.abs().max(), name
        other = transformers.LlamaForCausalLM.from_pretrained(paths[1], device_map="cpu")
        assert xc.load(model, paths[1]).ok
        assert model(tokens).logits.equal(other(tokens).logits), name


if __name__ == "__main__":
    with torch.no_grad():
        globals()[sys.argv[1]](*sys.argv[2:])
