"""Makes tests/samples/trainers with the trainers themselves. Run by test_trainers.py, in the folder to fill.

Each job leaves "run", which is the trainer's own, and beside it what the trainer itself computed.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file

import stopped_run as run
from kit import ROOT

sys.path.append(str(ROOT / ".venv-trainers"))
RANK = int(os.environ.get("RANK", 0))


def keep(state, name):
    if RANK == 0:
        save_file(
            {key: value.detach().clone() for key, value in state.items()}, f"{name}.safetensors", {"format": "pt"}
        )


def loss_at(model, step):
    return run.loss(model(torch.tensor(run.tokens(step))).logits)


def trainer():
    os.environ.pop("LOCAL_RANK")  # one process

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            return loss_at(model, self.state.global_step)

    options = {"max_steps": run.END, "save_steps": run.STOP, "learning_rate": run.RATE, "weight_decay": run.DECAY}
    arguments = transformers.TrainingArguments("run", **options, max_grad_norm=0, use_cpu=True, report_to=[])
    Trainer(model := run.llama(), arguments, train_dataset=[{"input_ids": [0]}] * 999).train()
    keep(model.state_dict(), "end")
    for step in (20, 30):
        shutil.rmtree(f"run/checkpoint-{step}")


def lightning():
    import lightning
    from lightning.pytorch.callbacks import EMAWeightAveraging

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = run.llama()

        def training_step(self, batch):
            return loss_at(self.net, self.global_step)

        def on_train_batch_end(self, *arguments):
            if self.global_step == run.STOP:
                self.trainer.save_checkpoint("run/checkpoints/epoch=0-step=10.ckpt")
            keep(self.net.state_dict(), "end")

        def configure_optimizers(self):
            optimizer, scheduler = run.torch_optimizer(self.net)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fitting = lightning.Trainer(
        max_steps=run.END, accelerator="cpu", callbacks=[EMAWeightAveraging(decay=0.9)], **quiet
    )
    fitting.fit(Module(), torch.utils.data.DataLoader(range(999)))


def start_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo alone, so that nothing is compiled
    deepspeed.init_distributed("gloo")
    return deepspeed


def save_engine(engine):
    engine.save_checkpoint("run")
    dist.barrier()
    for script in Path("run").rglob("zero_to_*.py"):  # DeepSpeed's own code, which it copies in
        script.unlink(missing_ok=True)


def zero(stage, dtype="float32"):
    """In bfloat16 one weight is frozen."""
    deepspeed, model = start_deepspeed(), run.llama()
    from deepspeed.utils import safe_get_full_fp32_param
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    model.model.layers[0].mlp.up_proj.requires_grad_(dtype == "float32")
    optimizer, scheduler = run.torch_optimizer(model)
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.0, "bf16": {"enabled": dtype == "bfloat16"}}
    config["zero_optimization"] = {"stage": int(stage), "reduce_bucket_size": 1000, "sub_group_size": 200}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
    for step in range(run.END if dtype == "float32" else run.STOP):
        engine.backward(loss_at(engine, step))
        engine.step()
        if step + 1 == run.STOP:
            save_engine(engine)
    if dtype == "float32":
        keep({key: safe_get_full_fp32_param(p) for key, p in model.named_parameters()}, "end")
    else:
        keep(get_fp32_state_dict_from_zero_checkpoint("run"), "weights")


def nadam(elastic=""):
    """NAdam keeps a number for each group beside its step. Plain torch takes the same steps, as the reference."""
    deepspeed = start_deepspeed()
    (model, optimizer), (plain, reference) = run.with_nadam(), run.with_nadam()
    zero = {"stage": 2, "reduce_bucket_size": 1000, "elastic_checkpoint": bool(elastic)}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config={**config, "zero_optimization": zero})
    for _ in range(3):
        engine.backward(engine(torch.eye(4)).square().mean())
        engine.step()
        reference.zero_grad()
        plain(torch.eye(4)).square().mean().backward()
        reference.step()
    save_engine(engine)
    keep(plain.state_dict(), "weights")
    slots = {f"{key}.{slot}": t for key, p in plain.named_parameters() for slot, t in reference.state[p].items()}
    os.makedirs("reference", exist_ok=True)
    keep(slots, "reference/slots")


def pipeline():
    deepspeed = start_deepspeed()
    layers = [torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4), torch.nn.Linear(4, 3)]
    model = deepspeed.PipelineModule(
        layers, num_stages=2, loss_fn=torch.nn.functional.mse_loss, partition_method="uniform"
    )
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 1}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
    save_engine(engine)
    dist.all_gather_object(stages := [None, None], dict(model.state_dict()))
    keep(stages[0] | stages[1], "weights")


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(17, 7), torch.nn.Linear(7, 7), torch.nn.Linear(7, 1))
    keep(model.state_dict(), "weights")
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    os.makedirs("run", exist_ok=True)
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        torch.save(model.state_dict(), f"run/model_rank{RANK}.pt")


def megatron_model(tensor=1, stages=1, runs=1):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda *_: None  # it expects a GPU
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(tensor, stages, expert_model_parallel_size=runs)
    args = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 4, "num_query_groups": 2, "ffn_hidden_size": 8}
    args |= {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": stages}
    args |= {"expert_model_parallel_size": runs, "normalization": "RMSNorm"}
    experts = 4 if runs > 1 else None
    config = TransformerConfig(
        **args,
        num_moe_experts=experts,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        init_method_std=0.3,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        sequence_parallel=False,
    )
    torch.manual_seed(parallel_state.get_pipeline_model_parallel_rank())
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    spec = get_gpt_layer_local_spec(experts, normalization="RMSNorm")
    model = GPTModel(config, spec, 16, 16, position_embedding_type="rope", **ends)
    for key, parameter in model.named_parameters():
        if "norm" in key:
            parameter.data.uniform_(0.5, 1.5)
        if "local_experts" in key:
            parameter.data += parallel_state.get_expert_model_parallel_rank()
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: torch.no_grad()
    more = {
        "swiglu": True,
        "num_experts": experts,
        "group_query_attention": True,
        "norm_epsilon": 1e-5,
        "rotary_base": 10000,
    }
    return model, argparse.Namespace(
        **args, **more, position_embedding_type="rope", untie_embeddings_and_output_weights=True
    )


def megatron(*sizes):
    """The same model in both forms. Megatron-LM's own save_checkpoint needs a GPU, so its envelope is written here."""
    from megatron.core import dist_checkpointing, parallel_state as ranks

    tensor, stages, runs = map(int, sizes)
    model, args = megatron_model(tensor, stages, runs)
    name = f"mp_rank_{ranks.get_tensor_model_parallel_rank():02}"
    name += f"_{ranks.get_pipeline_model_parallel_rank():03}" * (stages > 1)
    name += f"_{ranks.get_expert_model_parallel_rank():03}" * (runs > 1)
    common = {"args": args, "checkpoint_version": 3.0, "iteration": 3}
    for folder in (f"run/iter_0000003/{name}", "torch_dist"):
        os.makedirs(folder, exist_ok=True)
    torch.save(
        {**common, "model": model.state_dict_for_save_checkpoint()}, f"run/iter_0000003/{name}/model_optim_rng.pt"
    )
    Path("run/latest_checkpointed_iteration.txt").write_text("3")
    dist.barrier()
    dist_checkpointing.save({**common, "model": model.sharded_state_dict()}, "torch_dist")
    if tensor == stages == runs == 1:
        tokens, mask = torch.arange(8)[None], torch.ones(8, 8, dtype=torch.bool).triu(1)[None, None]
        keep({"logits": model.eval()(tokens, tokens, mask).contiguous()}, "logits")
        shutil.rmtree("torch_dist")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
