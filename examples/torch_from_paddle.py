"""Trains a little in Paddle, then resumes in PyTorch: weights, optimizer and all. Needs both frameworks."""

import tempfile

import paddle
import torch

import xframe_ckpt as xc


def network(nn):
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))


before = network(paddle.nn)
adam = paddle.optimizer.Adam(0.01, parameters=before.parameters())
for _ in range(5):
    before(paddle.ones([4, 8])).square().mean().backward()
    adam.step()
    adam.clear_grad()

after = network(torch.nn)
with tempfile.TemporaryDirectory() as folder:
    paddle.save(before.state_dict(), f"{folder}/last.pdparams")
    paddle.save(adam.state_dict(), f"{folder}/last.pdopt")
    print(
        xc.restore(
            f"{folder}/last.pdparams", {"network": after, "optimizer": torch.optim.Adam(after.parameters(), 0.01)}
        )
    )
print(xc.verify(before, after, torch.randn(4, 8)))
