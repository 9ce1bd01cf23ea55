"""Compact diffs."""

import json
from pathlib import Path

import numpy as np
import pytest
import xxhash
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import xframe_ckpt as xc
from kit import DTYPES, SMOLLM, Framework, assert_same, bytes_read, cli, noise, snapshot, values
from on_ranks import block
from xframe_ckpt.tensors.tuning import TUNING

zstandard = pytest.importorskip("zstandard")


@pytest.fixture
def small_frames(monkeypatch):
    monkeypatch.setattr(TUNING, "band_bytes", 4096)


def written(base, tuned, folder, name="diff"):
    xc.save(xc.make_diff(base, tuned, mode="compact"), path := folder / f"{name}.safetensors")
    return path


def nudged(weight, share, seed=0):
    """As a small training step leaves it: some values have moved to a neighbour, or a little further."""
    random, bits = np.random.default_rng(seed), weight.view(f"u{weight.itemsize}")
    steps = random.choice([-2, -1, 1, 2], weight.shape) * (random.random(weight.shape) < share)
    return (bits + steps.astype(bits.dtype)).view(weight.dtype)


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "complex128"])
def test_every_bit_of_every_dtype_and_shape(dtype, small_frames, tmp_path):
    shapes = {"scalar": (), "empty": (0, 3), "long": (9001,), "wide": (3, 5000), "cube": (5, 33, 70)}
    base, tuned = ({key: noise(shape, dtype, seed) for key, shape in shapes.items()} for seed in (1, 2))
    tuned["cube"] = np.where(values(shapes["cube"]) > 1.7, tuned["cube"], base["cube"])
    tuned["wide"][1] = base["wide"][1]
    assert_same(xc.apply_diff(base, written(base, tuned, tmp_path)), tuned)


def test_new_removed_grown_retyped_and_tied_tensors(small_frames, tmp_path):
    words, same = values((200, 64), "bfloat16"), values((3,))
    base = {"words": words, "head": words, "wide": values((64, 64)), "gone": same, "same": same, "flat": values((4,))}
    grown = np.concatenate([nudged(words, 0.01), values((2, 64), "bfloat16", 1)])
    tuned = {"words": grown, "head": grown, "wide": base["wide"].astype("float16"), "same": same}
    tuned |= {"flat": values((2, 2)), "new": values((5,))}
    result = xc.apply_diff(base, path := written(base, tuned, tmp_path))
    assert_same(result, tuned)
    assert result["words"] == result["head"]
    assert set(stored := load_file(path)) == {"words::compact", "wide::compact", "flat::set", "new::set"}
    assert stored["words::compact"].size < grown.nbytes / 20 and stored["wide::compact"].size == 0


def test_one_value_in_a_hundred_takes_a_small_part_of_the_size(tmp_path):
    base = {"w": (values((1024, 2048)) / 50).astype("bfloat16")}
    tuned = {"w": nudged(base["w"], 0.01)}
    path = written(base, tuned, tmp_path)
    assert path.stat().st_size < 0.015 * base["w"].nbytes
    assert_same(xc.apply_diff(base, path), tuned)


@pytest.mark.slow
def test_from_smollm2_to_its_instruct_version(pretrained, big_tmp):
    base, tuned = pretrained(SMOLLM.removesuffix("-Instruct")), Path(pretrained(SMOLLM), "model.safetensors")
    assert written(base, tuned, big_tmp).stat().st_size < 0.48 * tuned.stat().st_size
    assert xc.compare(xc.apply_diff(base, big_tmp / "diff.safetensors"), tuned).ok


def test_made_in_one_framework_and_applied_in_the_other(fw, other, small_frames, tmp_path):
    base, tuned, model = other.randomized(block(other)), other.randomized(block(other)), block(fw)
    path = written(base, tuned, tmp_path)
    xc.load(model, base)
    weight = model.square.weight
    assert xc.load_diff_checkpoint(model, path, ()).ok and model.square.weight is weight
    for name in ("up", "down", "square"):
        assert_same(fw.out_in(getattr(model, name).weight), other.out_in(getattr(tuned, name).weight))
    assert_same(model.words.weight, tuned.words.weight)
    with pytest.raises(xc.DiffError, match="already been applied"):
        xc.load_diff_checkpoint(model, path, ())


def test_a_folder_of_ranks_is_a_base_and_a_rank_reads_only_its_frames(small_frames, tmp_path):
    base, tuned = ({"w": noise((256, 512), "float32", seed)} for seed in (1, 2))
    xc.reshard(base, tmp_path / "ranks", 2, plan={"w": "row"}, roles={"w": "linear_out_in"})
    path = written(base, tuned, tmp_path)
    assert_same(xc.apply_diff(tmp_path / "ranks", path), tuned)
    quarter = xc.split(xc.apply_diff(base, path)["w"], 4, 1)
    with bytes_read() as counted:
        assert_same(quarter, tuned["w"][64:128])
    assert counted[0] < 0.3 * path.stat().st_size


def rewritten(path, change, *, signed):
    """The diff with its last frame changed. If `signed`, its record agrees with the new bytes."""
    with safe_open(path, "np") as file:
        metadata, stored = file.metadata(), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    record = json.loads(metadata["xframe_ckpt"])
    index = record["sections"]["diff"]["compact"]["tensors"]["weight"]
    data = stored["weight::compact"].tobytes()
    frame = change(data[-index[3][-1] :])
    stored["weight::compact"] = np.frombuffer(data := data[: -index[3][-1]] + frame, "uint8")
    if signed:
        index[3][-1], index[4] = len(frame), xxhash.xxh3_128_hexdigest(data)
        record["tensors"] = {}
    save_file(stored, path, metadata | {"xframe_ckpt": json.dumps(record)})


def understated(frame):
    """Its header has the right size, and its blocks hold more."""
    right, larger = (zstandard.compress(bytes(size)) for size in (4096, 8192))
    return right[: zstandard.frame_header_size(right)] + larger[zstandard.frame_header_size(larger) :]


FAULTS = {
    "a flipped bit": (lambda frame: frame[:-9] + bytes([frame[-9] ^ 1]) + frame[-8:], False),
    "too large": (lambda frame: zstandard.compress(bytes(1 << 26)), True),
    "no size": (lambda frame: zstandard.ZstdCompressor(write_content_size=False).compress(bytes(4096)), True),
    "understated": (understated, True),
    "cut short": (lambda frame: frame[:-20], True),
    "beyond its end": (lambda frame: zstandard.compress(bytes([0, 0, 1, 0, 1, 1, 1, 1])), True),
    "not zstd": (lambda frame: bytes(30), True),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_frame_is_refused_before_anything_changes(torch, fault, small_frames, tmp_path):
    fw = Framework("torch")
    model, tuned = (fw.randomized(fw.linear(64, 64)) for _ in range(2))
    rewritten(path := written(model, tuned, tmp_path), FAULTS[fault][0], signed=FAULTS[fault][1])
    before = snapshot(model)
    with pytest.raises(xc.SourceError, match="diff.safetensors is damaged"):
        xc.load_diff_checkpoint(model, path, ())
    assert_same(snapshot(model), before)
    with pytest.raises(xc.SourceError, match="is damaged"):
        xc.save(xc.apply_diff(model, path), tmp_path / "result.pt")
    assert not (tmp_path / "result.pt").exists()


def test_a_damaged_new_tensor_a_lost_record_and_a_later_version(tmp_path):
    base = {"w": values((9,))}
    path = written(base, {"w": values((9,), seed=1), "new": np.full(4, 7, "uint8")}, tmp_path)
    data = path.read_bytes()
    path.write_bytes(data.replace(bytes([7] * 4), bytes(4)))
    with pytest.raises(xc.SourceError, match="checksum of 'new'"):
        xc.apply_diff(base, path)
    path.write_bytes(data.replace(rb"{\"version\":1", rb"{\"version\":2"))
    with pytest.raises(xc.SourceError, match="Upgrade"):
        xc.apply_diff(base, path)
    with pytest.raises(xc.DiffError, match="lost its metadata"):
        xc.apply_diff(base, load_file(path))


def test_the_command_leads_to_it(tmp_path):
    a, b, diff = (tmp_path / f"{name}.safetensors" for name in ("a", "b", "diff"))
    save_file({"w": values((64, 64))}, a)
    save_file({"w": nudged(values((64, 64)), 0.5)}, b)
    assert "compact mode" in cli("diff", a, b, diff, "--dry-run").output
    assert "of the size of the model" in cli("diff", a, b, diff, "--mode", "compact").output
    assert "safetensors" in cli("diff", a, b, tmp_path / "diff.pt", "--mode", "compact").output
    assert cli("apply", a, diff, tmp_path / "c.pt").exit_code == 0 == cli("compare", b, tmp_path / "c.pt").exit_code
    assert "not the base" in cli("apply", tmp_path / "c.pt", written(a, {"w": values((2,))}, tmp_path, "x"), a).output


@pytest.mark.parametrize("modes", [["compact"], ["exact", "compact", "add"]])
@pytest.mark.slow
def test_a_chain_of_a_thousand_links_reads_each_a_few_times(modes, monkeypatch):
    from xframe_ckpt.tensors import LiveTensor, measures

    states = [{"w": np.full((2, 4), step, "float32"), "frozen": values((3,))} for step in range(1001)]
    diffs = [xc.make_diff(*states[at : at + 2], mode=modes[at % len(modes)]) for at in range(1000)]
    fingerprint, nodes = measures.fingerprint, []
    monkeypatch.setattr(measures, "fingerprint", lambda tensor: nodes.extend(tensor.nodes()) or fingerprint(tensor))
    result = xc.apply_diff(states[0], *diffs)
    assert_same(result, states[-1])
    assert len(nodes) < 4000 and isinstance(result["frozen"], LiveTensor)
    with pytest.raises(xc.DiffError, match="not the base"):
        xc.apply_diff(states[0], *diffs[:20], *diffs[21:40])


def test_a_version_1_compact_diff():
    stored = Path(__file__).parent / "stored"
    result = xc.apply_diff(stored / "v2" / "compact-base.safetensors", stored / "v2" / "compact.safetensors")
    assert_same(result, load_file(stored / "v2" / "compact-tuned.safetensors"))
