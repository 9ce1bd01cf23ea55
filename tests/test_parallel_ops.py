"""Splitting and fusing tensors. The oracle is attention and an MLP, computed rank by rank."""

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import DTYPES, array, assert_close, assert_same, noise, values
from xframe_ckpt.tensors.lookup import backend_of

HEAD = 8


@pytest.mark.parametrize("dtype", DTYPES)
def test_split_and_merge(maker, dtype):
    whole = noise((4, 6), dtype)
    tensor = maker.tensor(whole)
    for ranks, dim in ((1, 0), (2, 0), (3, 1), (2, -1)):
        shards = [xc.split(tensor, ranks, rank, dim) for rank in range(ranks)]
        for shard, expected in zip(shards, np.split(whole, ranks, dim)):
            assert (backend_of(shard).name, backend_of(shard).device(shard)) == (maker.name, maker.device)
            assert_same(shard, expected)
        assert_same(xc.merge(shards, dim), whole)


@pytest.mark.parametrize(("ranks", "dim"), [(1, 0), (2, 0), (2, 1)])
def test_a_shard_is_a_contiguous_detached_copy_of_only_its_own_bytes(fw, ranks, dim):
    whole = fw.parameter(values((64, 64)))
    for shard in (xc.split(whole, ranks, ranks - 1, dim), xc.merge([whole], dim)):
        before, size = array(shard).copy(), array(shard).nbytes
        fw.assign(whole, array(whole) + 1)
        assert_same(shard, before)
        assert shard.is_contiguous() and (not shard.requires_grad if fw.is_torch else shard.stop_gradient)
        if fw.is_torch or hasattr(shard, "_holder_size"):  # Paddle 3.0 does not tell
            assert (shard.untyped_storage().nbytes() if fw.is_torch else shard._holder_size()) < size + 512
    assert xc.split(values((4, 4)), ranks, 0, dim).flags.owndata


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda w: xc.split(w, 4, 0, 1), "Axis 1 of shape .4, 6. has size 6, so 4 ranks"),
        (lambda w: xc.split(w, 2, 2), "tp_rank is 2, but 2 ranks"),
        (lambda w: xc.split(w, 2, -1), "tp_rank is -1"),
        (lambda w: xc.split(w, 0, 0), "tp_size is 0"),
        (lambda w: xc.split(w, 2, 0, 2), "dim is 2"),
        (lambda w: xc.split([1, 2], 2, 0), "not a list"),
        (lambda w: xc.merge([]), "no shards"),
        (lambda w: xc.merge([w, w[:, :2]]), "part 1 is numpy cpu float32 .4, 2."),
        (lambda w: xc.merge([w, w.astype("f2")]), "part 1 is numpy cpu float16"),
        (lambda w: xc.fuse_qkv(w, w, w, order="grouped"), "per_group"),
        (lambda w: xc.fuse_qkv(w, w, w, order="per_head"), "needs heads"),
        (lambda w: xc.fuse_qkv(w, w[:2], w[:2], order="per_head", heads=4, kv_heads=2), "Did you mean 'per_group'"),
        (lambda w: xc.fuse_qkv(w, w[:2], w[:2], order="per_group", heads=4), "do not fit heads=4, kv_heads=4"),
        (lambda w: xc.fuse_qkv(w, w, w, order="concat", heads=2, tp_size=4), "cannot be shared by 4 ranks"),
        (lambda w: xc.fuse_qkv(w, None, w, order="concat"), "Only a bias"),
        (lambda w: xc.fuse_qkv(w, w, w, order=[0, 1]), "every index"),
        (lambda w: xc.split_qkv(w, order="concat", dim=1), "never assumed"),
    ],
)
def test_mistakes_come_with_the_numbers(call, words):
    with pytest.raises(xc.CheckpointError, match=words):
        call(values((4, 6)))


def test_the_orders_by_hand():
    q, k, v = np.arange(4), np.array([10, 11]), np.array([20, 21])
    fuse = lambda *parts, **options: xc.fuse_qkv(*parts, **options).tolist()  # noqa: E731
    grouped = {"heads": 4, "kv_heads": 2}
    assert fuse(q, k, v, order="concat") == [0, 1, 2, 3, 10, 11, 20, 21]
    assert fuse(q, k, v, order="concat", tp_size=2, **grouped) == fuse(q, k, v, order="per_group", **grouped)
    assert fuse(q, k, v, order="concat", tp_size=4, **grouped) == [0, 10, 20, 1, 10, 20, 2, 11, 21, 3, 11, 21]
    assert fuse(q[:2], k, v, order="per_head", heads=2) == [0, 10, 20, 1, 11, 21]
    assert fuse(q, None, v, order="concat") == [0, 1, 2, 3, 0, 0, 20, 21]
    assert xc.fuse_qkv(None, None, None, order="concat") is None
    assert xc.split_qkv(None, order="concat") == (None, None, None)
    q_v_k = [0, 1, 2, 3, 6, 7, 4, 5]
    assert fuse(q, k, v, order=q_v_k) == [0, 1, 2, 3, 20, 21, 10, 11]
    assert xc.split_qkv(xc.fuse_qkv(q, k, v, order=q_v_k), order=np.array(q_v_k), **grouped)[1].tolist() == [10, 11]


def test_copies_of_a_kv_head_must_agree(maker):
    fused = maker.tensor(np.array([0, 10, 20, 1, 10, 21], "float32"))
    with pytest.raises(xc.MismatchError, match="KV head.*differ by up to 1"):
        [array(part) for part in xc.split_qkv(fused, order="concat", heads=2, kv_heads=1, tp_size=2)]


def linear(fw, x, weight, bias=None):
    return fw.nn.functional.linear(x, weight, bias)


def attend(fw, q, k, v):
    """Each of q, k and v is [tokens, heads * HEAD]; every KV head serves an equal run of query heads."""
    q, k, v = ([x[:, start : start + HEAD] for start in range(0, x.shape[1], HEAD)] for x in (q, k, v))
    softmax = fw.nn.functional.softmax
    heads = [softmax(q[h] @ k[h * len(k) // len(q)].T / 8, -1) @ v[h * len(k) // len(q)] for h in range(len(q))]
    return fw.module.concat(heads, 1)


@pytest.mark.parametrize(
    ("order", "kv_heads", "ranks"),
    [(order, kv, ranks) for order in ("concat", "per_group") for kv in (4, 2, 1) for ranks in (1, 2, 4)]
    + [("per_head", 4, ranks) for ranks in (1, 2, 4)],
)
def test_attention_rank_by_rank(fw, order, kv_heads, ranks):
    heads, out = 4, 0 if fw.is_torch else -1
    q, k, v, o = (fw.randomized(fw.linear(32, count * HEAD)) for count in (heads, kv_heads, kv_heads, heads))
    x = fw.tensor(values((5, 32)))
    options = {"order": order, "heads": heads, "kv_heads": kv_heads, "tp_size": ranks}
    weight = xc.fuse_qkv(q.weight, k.weight, v.weight, dim=out, **options)
    bias = xc.fuse_qkv(q.bias, k.bias, v.bias, **options)
    total = o.bias
    for rank in range(ranks):
        y = linear(fw, x, xc.split(weight, ranks, rank, out), xc.split(bias, ranks, rank))
        own_kv = max(1, kv_heads // ranks)
        groups = y.reshape([5, 1 if order == "concat" else own_kv, -1])
        kv = HEAD * (own_kv if order == "concat" else 1)
        parts = groups[:, :, : -2 * kv], groups[:, :, -2 * kv : -kv], groups[:, :, -kv:]
        mixed = attend(fw, *(part.reshape([5, -1]) for part in parts))
        total = total + linear(fw, mixed, xc.split(o.weight, ranks, rank, 1 + out))
    assert_close(total, o(attend(fw, q(x), k(x), v(x))))
    for part, layer in zip(xc.split_qkv(weight, dim=out, **options), (q, k, v)):
        assert_same(part, layer.weight)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_gated_mlp_rank_by_rank(fw, ranks):
    mlp = fw.randomized(fw.holder(gate=fw.linear(8, 8), up=fw.linear(8, 8), down=fw.linear(8, 8, bias=False)))
    rules = xc.Rules([xc.Fuse(["gate.weight", "up.weight"], "both.weight", tp_size=ranks)])
    state, x, out, silu = (
        rules.apply(mlp.state_dict()),
        fw.tensor(values((5, 8))),
        0 if fw.is_torch else -1,
        fw.nn.functional.silu,
    )
    total = 0
    for rank in range(ranks):
        both = linear(
            fw, x, xc.split(state["both.weight"], ranks, rank, out), xc.split(state["both.bias"], ranks, rank)
        )
        gate, up = both.chunk(2, 1)
        total = total + linear(fw, silu(gate) * up, xc.split(state["down.weight"], ranks, rank, 1 + out))
    assert_close(total, mlp.down(silu(mlp.gate(x)) * mlp.up(x)))
    assert_same(rules.inverse(like=mlp).apply(state), mlp.state_dict())


def test_rotary_keeps_attention_scores(fw):
    attention = fw.randomized(fw.holder(q=fw.linear(32, 4 * HEAD), k=fw.linear(32, 2 * HEAD)))
    rules = xc.Rules([xc.Rotary("q.weight", heads=4, to="halves"), xc.Rotary("k.weight", heads=2, to="halves")])
    x, turn = fw.tensor(values((5, 32))), np.exp(1j * np.outer(np.arange(5), 0.5 ** np.arange(HEAD // 2)))

    def scores(state, as_complex):
        q, k = (
            as_complex(array(linear(fw, x, state[f"{n}.weight"], state[f"{n}.bias"])).reshape(5, -1, HEAD))
            * turn[:, None]
            for n in "qk"
        )
        return np.einsum("thd,shd->hts", q, k.repeat(2, 1).conj()).real

    halves = rules.apply(attention.state_dict())
    expected = scores(attention.state_dict(), lambda h: h[..., 0::2] + 1j * h[..., 1::2])
    assert_close(scores(halves, lambda h: h[..., :4] + 1j * h[..., 4:]), expected)
    assert_same(rules.inverse().apply(halves), attention.state_dict())


def test_no_operation_leaves_the_device(torch):
    """Meta tensors have no values, so any trip through the host would fail."""
    q, k = (torch.empty(rows, 32, dtype=torch.bfloat16, device="meta") for rows in (32, 16))
    options = {"order": "per_group", "heads": 4, "kv_heads": 2}
    fused, backend = xc.fuse_qkv(q, k, k, **options), backend_of(q)
    rules = [
        xc.FuseQKV("q", "k", "v", "f", **options),
        xc.Rotary("f", heads=8, to="pairs"),
        xc.Transpose("f"),
        xc.Cast("f", "float8_e4m3fn"),
    ]
    with torch.device("meta"):
        layer = torch.nn.Linear(4, 4)
    xc.attach(layer, [xc.Split("weight", ["a.weight", "b.weight"], sizes="equal"), xc.Transpose("a.weight")])
    results = [
        fused,
        *xc.split_qkv(fused, **options),
        xc.merge([xc.split(q, 2, 0, 1)] * 2, 1),
        *layer.state_dict().values(),
    ]
    results += [
        backend.add(q, q.float()),
        backend.xor(q, q),
        *xc.Rules(rules).apply({"q": q, "k": k, "v": k.clone()}).values(),
    ]
    assert {tensor.device.type for tensor in results} == {"meta"}


def test_head_counts_are_checked_before_they_size_an_absent_bias():
    with pytest.raises(xc.MismatchError, match="heads is 0"):
        xc.fuse_qkv(np.ones(2), None, np.ones(2), order="concat", heads=0)
