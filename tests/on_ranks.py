"""What each process of a distributed test does. Run by test_distributed.py, in the folder that it prepared."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import xframe_ckpt as xc
from kit import Framework, array, assert_close, assert_same, bytes_read, values
from training import Run
from xframe_ckpt.tensors import threads

WIDTH, HIDDEN = 6, 6 * 4096  # wide enough for a rank's share of a row to span whole pages


def block(fw):
    return fw.holder(
        words=fw.nn.Embedding(12, WIDTH),
        up=fw.linear(WIDTH, HIDDEN),
        down=fw.linear(HIDDEN, WIDTH),
        square=fw.linear(WIDTH, WIDTH),
    )


def check_loads(model, local, ranks, rank):
    """`local(key)` gives a rank's part of a weight, as [out, in], with the axis that it is cut on."""
    whole = {key: tensor.numpy() for key, tensor in xc.open("block.pt").items()}

    def check(offset=0):
        for key in ("words.weight", "up.weight", "up.bias", "down.weight", "down.bias", "square.weight"):
            part, axis = local(key)
            assert_same(part, (whole[key] if axis is None else np.split(whole[key], ranks, axis)[rank]) + offset)

    xc.load(model, "block.pt")  # imports all that it needs, which would count as reading
    for source in ("block.pt", "block.pdparams"):
        with bytes_read() as counted:
            xc.load(model, source)
        check()
        assert sum(counted) < 1.15 * xc.open(source).nbytes / ranks, counted
    xc.load(model, ["block.pt", "diff.safetensors"])
    check(np.float32(1))
    with pytest.raises(xc.SourceError, match="On rank 1: absent.pt does not exist"):
        xc.load(model, "absent.pt" if rank == 1 else "block.pt")
    check(np.float32(1))
    xc.load(model, "block.pt")
    xc.load_diff_checkpoint(model, {key: np.ones_like(value) for key, value in whole.items()}, whole, layout="torch")
    check(np.float32(1))
    for name in ("diff.safetensors", "compact.safetensors"):
        xc.load(model, "block.pt")
        assert xc.load_diff_checkpoint(model, name, ()).ok
        check(np.float32(1))
        with pytest.raises(xc.DiffError, match="already been applied"):
            xc.load_diff_checkpoint(model, name, ())
    for name in ("saved.safetensors", "saved.pt"):
        xc.save(model, name)
    xc.convert(model, "saved.pdparams", dtype="float64")


def torch_job(ranks, rank):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    fw, mesh = Framework("torch"), init_device_mesh("cpu", (ranks,))
    with torch.device("meta"):
        model = block(fw)
    parallelize_module(
        model,
        mesh,
        {"words": RowwiseParallel(input_layouts=Replicate()), "up": ColwiseParallel(), "down": RowwiseParallel()},
    )

    def local(key):
        tensor = model.get_parameter(key)
        return (
            (array(tensor.to_local()), getattr(tensor.placements[0], "dim", None))
            if hasattr(tensor, "placements")
            else (array(tensor), None)
        )

    check_loads(model, local, ranks, rank)
    alone, x = block(fw), torch.tensor(values((2, WIDTH)))
    xc.load(alone, "saved.safetensors")
    assert_close(model.down(model.up(x)).detach() + 0, alone.down(alone.up(x)), 1e-4)

    def sharded(fw):  # 4 and 6 rows do not divide among 3 ranks, nor among 2 and 3 alike
        with torch.device("meta"):
            model = fw.nn.Sequential(fw.linear(4, 4), fw.nn.Tanh(), fw.linear(4, 6), fw.nn.Tanh(), fw.linear(6, 4))
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    run, manager = Run(fw, "adamw", sharded, initialize=False), xc.CheckpointManager("run", keep=1)
    run.steps = manager.restore(run.parts).step
    manager.save(run.train(5).steps, run.parts)
    xc.save(run.parts, "run.pt", overwrite=True)
    dcp.save({"model": run.model.state_dict(), "step": run.steps}, checkpoint_id=f"dcp{ranks}")

    ddp = torch.nn.parallel.DistributedDataParallel(fw.nn.Sequential(fw.linear(4, 4)))
    xc.attach(ddp.module, [xc.Transpose("0.weight", to="w")])
    fw.stock_load_all(ddp, {"module.w": torch.tensor(values((4, 4))), "module.0.bias": torch.zeros(4)})
    assert_close(ddp(torch.eye(4)), values((4, 4)))
    xc.CheckpointManager(f"ddp{ranks}", distributed=True).save(1, {"network": ddp})

    # A gloo thread that is still freeing a collective's tensors when Python exits aborts the process.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


class Loader:
    def __init__(self, position=None):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def stages_job(ranks, rank):
    """Each rank has a layer of its own, a shared one, a local expert, a drifting BatchNorm and a data loader."""
    import torch
    import torch.distributed as dist
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def build(seed, expert):
        fw = Framework("torch")
        torch.manual_seed(seed)
        model = fw.holder(shared=fw.linear(4, 4), norm=fw.batch_norm(4))
        torch.manual_seed(seed + 1 + rank)
        model.norm.running_mean.normal_()
        model.add_module("expert" if expert else f"stage{rank}", fw.linear(4, 4))
        adam = torch.optim.Adam(model.parameters())
        for parameter in model.parameters():
            parameter.grad = parameter.detach().clone()
        adam.step()
        return {
            "model": model,
            "optimizer": adam,
            "loader": Loader(seed + rank),
            "generator": torch.Generator().manual_seed(seed + rank),
        }

    def state(parts):
        moments = {key: parts["optimizer"].state[p]["exp_avg"] for key, p in parts["model"].named_parameters()}
        return {
            "weights": parts["model"].state_dict(),
            "moments": moments,
            "drawn": torch.rand(1, generator=parts["generator"]),
        }

    dist.init_process_group("gloo")
    for expert, wait in ((False, True), (True, False), (False, False)):
        manager, old, new = (
            xc.CheckpointManager(f"experts-{expert}", keep=1, distributed=True),
            build(0, expert),
            build(9, expert),
        )
        manager.save(1 + (not wait), old, wait=wait)
        dist.all_reduce(torch.ones(1))  # training goes on
        assert manager.restore(new).ok and new["loader"].position == rank
        assert_same(state(new), state(old))
        new = build(5, expert)
        report = xc.restore(manager.folder, new, strict=False)  # only the manager asks whose the other stage is
        assert report.step == manager.latest() and new["loader"].position == rank
        assert_same(new["model"].state_dict(), old["model"].state_dict())
    torch.save(old["model"].state_dict(), f"stage{rank}.pt")

    old, new = Run(Framework("torch"), "adam"), Run(Framework("torch"), "adam")
    for run in (old, new):
        run.optimizer = ZeroRedundancyOptimizer(run.model.parameters(), torch.optim.Adam, lr=0.01)
    xc.CheckpointManager("zero").save(3, old.train(3).parts)
    new.steps = xc.CheckpointManager("zero").restore(new.parts).step
    assert_same(new.train(3).model.state_dict(), old.train(3).model.state_dict())
    dist.barrier()  # or a gloo thread that still holds ZeRO's last broadcast may abort the process at exit
    dist.destroy_process_group()


def give_each_group_its_own_store():
    """Paddle's gloo groups all publish their addresses under the same keys of one store.

    So in any group but the first, a rank that is early reads an old address, and is refused or waits for ever.
    """
    from paddle.base import core
    from paddle.distributed import collective

    create = collective._new_process_group_impl

    def create_apart(backend, shared_store, rank, size, *arguments, group_id, **options):
        store = core.TCPStore("127.0.0.1", 21000 + group_id, rank == 0, size)  # free, in our own network namespace
        return create(backend, store, rank, size, *arguments, group_id=group_id, **options)

    collective._new_process_group_impl = create_apart


def paddle_job(ranks, rank):
    import paddle
    import paddle.distributed as dist
    from paddle.distributed import fleet

    give_each_group_its_own_store()
    fw, strategy = Framework("paddle"), fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": ranks, "pp_degree": 1}
    fleet.init(is_collective=True, strategy=strategy)
    layers = fleet.meta_parallel
    model = fw.holder(
        words=layers.VocabParallelEmbedding(12, WIDTH),
        up=layers.ColumnParallelLinear(WIDTH, HIDDEN, has_bias=True),
        down=layers.RowParallelLinear(HIDDEN, WIDTH, has_bias=True),
        square=fw.linear(WIDTH, WIDTH),
    )
    axes = {"words.weight": 0, "up.weight": 0, "up.bias": 0, "down.weight": 1}
    state = model.state_dict()
    check_loads(
        model, lambda key: (array(state[key]) if "words" in key else array(state[key]).T, axes.get(key)), ranks, rank
    )
    dist.save_state_dict(model.sharded_state_dict(), f"distcp{ranks}")

    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    xc.restore("trained.pt", {"network": model, "optimizer": optimizer})
    xc.CheckpointManager(f"fleet{ranks}").save(1, {"network": model, "optimizer": optimizer})

    head = fw.holder(weight=fw.parameter(np.full((4, 5), rank, "float32")))  # as PaddleNLP's heads are
    head.weight.is_distributed, head.weight.split_axis = True, 1
    manager = xc.CheckpointManager(f"head{ranks}")
    manager.save(1, {"network": fw.holder(words=model.words, head=head)}, wait=False)
    manager.wait()
    assert_same(
        xc.open(f"head{ranks}")["network/head.weight"],
        np.arange(ranks, dtype="float32").repeat(5) * np.ones((4, 1), "f"),
    )

    auto, mesh = fw.holder(a=fw.linear(4, 7), b=fw.linear(4, 4)), dist.ProcessMesh(list(range(ranks)))
    auto.a.weight = dist.shard_tensor(auto.a.weight, mesh, [dist.Shard(1)])
    auto.b.weight = dist.shard_tensor(auto.b.weight, mesh, [dist.Replicate()])
    source = {"a.weight": values((7, 4)), "a.bias": values((7,)), "b.weight": values((4, 4)), "b.bias": values((4,))}
    xc.load(auto, source)
    step = -(-7 // ranks)
    assert_same(auto.a.weight._local_value(), source["a.weight"].T[:, rank * step : (rank + 1) * step])
    xc.convert(auto, f"auto{ranks}.pt")
    assert xc.compare(f"auto{ranks}.pt", source).ok


def killed_job(ranks, rank):
    def die_once_writing(done, added):
        if done and rank == 1:
            Path("killed").touch()
            os._exit(9)

    threads.progress.set(die_once_writing)
    xc.convert(
        "block.pt",
        "old.pdparams",
        roles={"words.weight": "keep", "square.weight": "linear_out_in"},
        overwrite=True,
        distributed=True,
    )


def hasty_job(ranks, rank):
    """Exits straight after a save, with gloo's threads made as late as they can be on a busy machine."""
    import torch.distributed as dist

    global kept_group
    dist.init_process_group("gloo")
    kept_group = dist.group.WORLD  # as a device mesh does, so that destroying the group does not join its threads
    cores = sorted(os.sched_getaffinity(0))
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, {cores[rank % len(cores)]})
        if thread != os.getpid():
            os.setpriority(os.PRIO_PROCESS, thread, os.nice(0) + 3)
    Path(f"done{rank}").touch()
    sys.setswitchinterval(5)
    xc.convert({"w": values((4,))}, "saved.safetensors", distributed=True)
    dist.destroy_process_group()
    until = time.monotonic() + 0.03
    while time.monotonic() < until:  # a sleep would hand over the GIL
        pass
    sys.exit()


if __name__ == "__main__":
    size = int(os.environ.get("PADDLE_TRAINERS_NUM") or os.environ["WORLD_SIZE"])
    number = int(os.environ.get("PADDLE_TRAINER_ID") or os.environ["RANK"])
    globals()[sys.argv[1]](size, number)
    Path(f"done{number}").touch()
