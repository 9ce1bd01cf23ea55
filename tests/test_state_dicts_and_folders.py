"""A saved folder as the base, with a state dict of the same model after it. The oracle is from_pretrained's output."""

import copy

import pytest

import xframe_ckpt as xc
from kit import assert_close, needs_transformers
from tiny_models import small_model, transformers_llava, transformers_model
from xframe_ckpt.transforms.roles import classes

pytestmark = [needs_transformers, pytest.mark.slow]

# Saving renames ViT's and LLaVA's keys, unstacks Mixtral's experts, and leaves out the others' tied keys.
MODELS = {"vit": {}, "llava": {}, "mixtral": {}, "llama": {"tie_word_embeddings": True}, "t5": {}}


class Pair:
    def __init__(self, torch, name, folder):
        self.torch, self.folder, self.base = torch, folder, folder / "base"
        self.old, self.new = (
            transformers_llava(seed) if name == "llava" else transformers_model(name, seed, **MODELS[name])
            for seed in (0, 1)
        )
        self.old.save_pretrained(self.base)

    def saved(self, state):
        self.torch.save(state, path := self.folder / "state.pt")
        return path

    def tuned(self, form):
        if form == "step":
            xc.CheckpointManager(self.folder / "run").save(1, {"model": self.new})
            return self.folder / "run"
        if form == "paddle":
            return xc.convert(self.new, self.folder / "tuned.pdparams").path
        state = {"module." * (form == "wrapped") + key: value for key, value in self.new.state_dict().items()}
        if form == "cloned":
            return {key: value.clone() for key, value in state.items()}
        return self.new if form == "live" else self.saved(state)

    def delta(self):
        return {key: self.new.state_dict()[key] - value for key, value in self.old.state_dict().items()}

    def check(self, result, share=1.0):
        """`result` is `share` of the way from the old model to the new."""
        xc.convert(result, self.folder / "out", to="torch")
        found, info = type(self.old).from_pretrained(self.folder / "out", output_loading_info=True)
        assert not any(info.values())
        expected = copy.deepcopy(self.old)
        for own, new in zip(expected.parameters(), self.new.parameters()):
            own.data.lerp_(new.data, share)
        assert_close(self._output(found), self._output(expected), 1e-4)

    def _output(self, model):
        ids, config = self.torch.arange(3, 9)[None], model.config
        if model.main_input_name == "pixel_values":
            size = config.image_size
            return model(self.torch.linspace(-1, 1, 3 * size * size).reshape(1, 3, size, size))[0]
        return model(ids, **({"decoder_input_ids": ids} if config.is_encoder_decoder else {}))[0]


@pytest.fixture(params=MODELS)
def pair(request, torch, tmp_path):
    return Pair(torch, request.param, tmp_path)


forms = pytest.mark.parametrize("form", ["file", "live", "step", "wrapped", "cloned", "paddle"])


@forms
def test_a_state_dict_replaces_a_folders_tensors(pair, form):
    pair.check([pair.base, pair.tuned(form)])


@forms
def test_a_scaled_diff_reaches_every_tensor(pair, form):
    xc.save(xc.make_diff(pair.base, pair.tuned(form), mode="add"), diff := pair.folder / "diff.safetensors")
    pair.check(xc.apply_diff(pair.base, diff, scale=0.25), 0.25)


@forms
def test_an_exact_diff(pair, form):
    pair.check(xc.apply_diff(pair.base, xc.make_diff(pair.base, pair.tuned(form))))


@forms
def test_an_average(pair, form):
    pair.check(xc.average([pair.base, pair.tuned(form)], weights=[3, 1]), 0.25)


@pytest.mark.parametrize("mode", ["exact", "add", "compact"])
@pytest.mark.parametrize("form", ["file", "paddle"])
def test_a_diff_of_a_tied_folder_applies_to_the_live_model(torch, tmp_path, form, mode):
    pair = Pair(torch, "llama", tmp_path)
    xc.load_diff_checkpoint(pair.old, xc.make_diff(pair.base, pair.tuned(form), mode=mode), ())
    for found, expected in zip(pair.old.parameters(), pair.new.parameters()):
        assert_close(found, expected)


@pytest.mark.parametrize("is_delta", [False, True])
@pytest.mark.parametrize(("name", "start"), [("llama", "lm_head"), ("t5", "encoder.")])
def test_a_tied_tensor_under_its_other_name_alone(torch, tmp_path, name, start, is_delta):
    pair = Pair(torch, name, tmp_path)
    part = {key: value.clone() for key, value in pair.new.state_dict().items() if key.startswith(start)}
    pair.new = copy.deepcopy(pair.old)
    pair.new.load_state_dict(part, strict=False)
    pair.check(xc.apply_diff(pair.base, {key: pair.delta()[key] for key in part}) if is_delta else [pair.base, part])


def test_part_of_a_tensor_that_is_saved_fused_is_refused(tmp_path):
    model = small_model("dinov2", use_swiglu_ffn=True)
    model.save_pretrained(tmp_path)
    with pytest.raises(xc.DiffError, match="only part of"):
        xc.open([tmp_path, {key: value for key, value in model.state_dict().items() if "gate_proj" in key}])


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "qwen3_moe"])
def test_a_recipe_does_not_take_a_qwen_with_no_config_for_llama(tmp_path, name):
    with pytest.raises(xc.RuleError, match="config"):
        xc.convert(transformers_model(name).state_dict(), tmp_path / "a.pdparams", recipe="paddleformers")


def test_an_average_that_starts_from_the_state_dict(pair):
    result = xc.average([pair.tuned("file"), pair.base], weights=[1, 3])
    model = copy.deepcopy(pair.old)
    assert xc.load(model, result).ok
    for found, old, new in zip(model.parameters(), pair.old.parameters(), pair.new.parameters()):
        assert_close(found, old.lerp(new, 0.25))


def test_a_delta_of_state_dicts(pair):
    result = xc.apply_diff(pair.base, pair.saved(pair.delta()), scale=0.5)
    assert set(result) == set(xc.open(pair.base))
    pair.check(result, 0.5)


def test_a_compact_diff_holds_no_tensor_whole(pair):
    diff = xc.make_diff(pair.base, pair.tuned("file"), mode="compact")
    assert all(key.endswith("::compact") for key in diff)
    pair.check(xc.apply_diff(pair.base, diff))


@pytest.mark.parametrize("base", ["", "model.safetensors"])
@pytest.mark.parametrize("embedding", ["trained", "frozen"])
def test_a_tied_head_of_a_delta_with_no_class_to_ask(torch, tmp_path, monkeypatch, base, embedding):
    pair = Pair(torch, "llama", tmp_path)
    if embedding == "frozen":
        pair.new.lm_head.weight.data.copy_(pair.old.lm_head.weight)
    monkeypatch.setattr(classes, "_torch_adapter", lambda: None)
    xc.save(xc.apply_diff(pair.base / base, pair.saved(pair.delta())), tmp_path / "a.safetensors")
    assert xc.load(pair.old, tmp_path / "a.safetensors").ok
    assert_close(pair.old.lm_head.weight, pair.new.lm_head.weight)


def test_a_delta_that_unties_the_head_adds_to_the_embeddings_values(torch, tmp_path):
    pair = Pair(torch, "llama", tmp_path)
    pair.new = transformers_model("llama", 1, tie_word_embeddings=False)
    result = xc.apply_diff(pair.base, pair.delta())
    for key in ("lm_head.weight", "model.embed_tokens.weight"):
        assert_close(result[key].numpy(), pair.new.state_dict()[key])


def test_the_body_alone_replaces_the_body(torch, tmp_path):
    pair = Pair(torch, "llama", tmp_path)
    pair.check([pair.base, pair.saved(pair.new.model.state_dict())])


def test_renamed_keys_are_refused_with_no_class_to_ask(torch, tmp_path, monkeypatch):
    pair = Pair(torch, "mixtral", tmp_path)
    monkeypatch.setattr(classes, "_torch_adapter", lambda: None)
    with pytest.raises(xc.DiffError, match="Install torch and transformers"):
        xc.open([pair.base, pair.tuned("file")])


def test_new_tensors_are_reported(torch, tmp_path):
    pair = Pair(torch, "llama", tmp_path)
    report = xc.save([pair.base, {"projector.weight": torch.ones(2, 3)}], tmp_path / "out")
    assert "new tensors: 'projector.weight'" in str(report)


def test_the_export_of_a_wrapped_model_says_what_to_select(torch, tmp_path):
    pair = Pair(torch, "llama", tmp_path)
    xc.save({"model": torch.compile(pair.new, backend="eager")}, step := tmp_path / "step.pt")
    assert "select 'model/_orig_mod.'" in str(xc.convert(step, tmp_path / "a", to="torch", select="model"))
    assert not xc.convert(step, tmp_path / "b", to="torch", select="model/_orig_mod.").notes


def test_a_rule_that_casts_everything_changes_the_configs_dtype(torch, tmp_path):
    model = transformers_model("llama").bfloat16()
    model.save_pretrained(tmp_path / "a")
    xc.convert(tmp_path / "a", tmp_path / "b", to="torch", rules=[xc.Cast("*", "float32")])
    assert type(model).from_pretrained(tmp_path / "b").dtype == torch.float32
