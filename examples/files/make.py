"""Writes the tiny checkpoints that the manual's examples read, with the frameworks' own savers.

The folders awq, deepspeed-run and trainer-run are copies of test samples, which tests/ecosystem makes.
"""

from pathlib import Path

import paddle
import peft
import torch
import transformers

HERE = Path(__file__).parent
torch.manual_seed(0)
paddle.seed(0)


def trained_mlp(framework, make_optimizer):
    nn = framework.nn
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    optimizer = make_optimizer(model.parameters())
    model(framework.randn([4, 8])).sum().backward()
    optimizer.step()
    return model, optimizer


model, optimizer = trained_mlp(torch, torch.optim.AdamW)
state = {"model": torch.nn.DataParallel(model).state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
torch.save(state, HERE / "mlp.pt")
torch.save({"tokens.weight": torch.randn(8, 8), "mixer.weight": torch.randn(8, 8)}, HERE / "square.pt")

model, optimizer = trained_mlp(paddle, lambda parameters: paddle.optimizer.AdamW(parameters=parameters))
paddle.save(model.state_dict(), str(HERE / "mlp.pdparams"))
paddle.save(optimizer.state_dict(), str(HERE / "mlp.pdopt"))

llama = transformers.AutoModelForCausalLM.from_pretrained(HERE.parent / "tiny-llama")
with torch.no_grad():
    for parameter in llama.parameters():
        parameter += 1e-4 * torch.randn_like(parameter)
llama.save_pretrained(HERE / "tuned-llama")
(HERE / "tuned-llama" / "generation_config.json").unlink()

llama = transformers.AutoModelForCausalLM.from_config(llama.config)
adapted = peft.get_peft_model(llama, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
adapted.peft_config["default"].base_model_name_or_path = "examples/tiny-llama"
adapted.save_pretrained(HERE / "lora")
(HERE / "lora" / "README.md").unlink()
