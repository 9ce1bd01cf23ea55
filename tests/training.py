"""The same small training run in either framework."""

import importlib

from kit import values

OPTIMIZERS = ["plain_sgd", "sgd", "nesterov", "adam", "adam_l2", "amsgrad", "adamw", "groups", "cosine"]


def mlp(fw):
    return fw.nn.Sequential(fw.linear(4, 4), fw.nn.Tanh(), fw.linear(4, 6), fw.nn.Tanh(), fw.linear(6, 4))


def _groups(model):
    named = list(model.named_parameters())
    return [
        {"params": [p for key, p in named if "weight" in key]},
        {"params": [p for key, p in named if "bias" in key], "weight_decay": 0.0},
    ]


def _torch_optimizer(optim, kind, model):
    by_name = kind == "adamw" and importlib.import_module("torch").__version__ >= "2.6"
    parameters = _groups(model) if kind == "groups" else model.named_parameters() if by_name else model.parameters()
    if "sgd" in kind or kind == "nesterov":
        options = {"nesterov": True, "weight_decay": 0.01} if kind == "nesterov" else {}
        return optim.SGD(parameters, 0.01, momentum=0 if kind == "plain_sgd" else 0.9, **options), None
    if kind == "rmsprop":
        return optim.RMSprop(parameters, 0.01), None
    if kind in ("adam", "adam_l2", "amsgrad"):
        return optim.Adam(parameters, 0.01, weight_decay=0.01 * (kind == "adam_l2"), amsgrad=kind == "amsgrad"), None
    optimizer = optim.AdamW(parameters, 0.01, weight_decay=0.1)
    return optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, 150) if kind == "cosine" else None


def _paddle_optimizer(optim, kind, model):
    given = {"parameters": _groups(model) if kind == "groups" else model.parameters()}
    if kind in ("plain_sgd", "rmsprop"):
        return (optim.SGD if kind == "plain_sgd" else optim.RMSProp)(0.01, **given), None
    if kind in ("sgd", "nesterov"):
        return optim.Momentum(
            0.01, 0.9, **given, **({"use_nesterov": True, "weight_decay": 0.01} if kind == "nesterov" else {})
        ), None
    if kind in ("adam", "adam_l2", "amsgrad"):
        return optim.Adam(
            0.01, **given, weight_decay=0.01 if kind == "adam_l2" else None, amsgrad=kind == "amsgrad"
        ), None
    scheduler = optim.lr.CosineAnnealingDecay(0.01, 150) if kind == "cosine" else None
    return optim.AdamW(scheduler or 0.01, **given, weight_decay=0.1), scheduler


class Run:
    def __init__(self, fw, kind, make_model=mlp, initialize=True):
        self.fw, self.kind, self.make_model, self.steps = fw, kind, make_model, 0
        self.model = make_model(fw)
        for seed, (_, parameter) in enumerate(self.model.named_parameters() if initialize else ()):
            fw.assign(
                parameter,
                abs(values(tuple(parameter.shape), seed=seed + 100 * fw.is_torch)) / 2 - 0.3 * (parameter.ndim > 1),
            )
        if fw.is_torch:
            self.optimizer, self.scheduler = _torch_optimizer(fw.module.optim, kind, self.model)
        else:
            self.optimizer, self.scheduler = _paddle_optimizer(fw.module.optimizer, kind, self.model)

    @property
    def parts(self):
        # Paddle's optimizer owns its scheduler, so it need not be named.
        scheduler = {"scheduler": self.scheduler} if self.scheduler and self.fw.is_torch else {}
        return {"network": self.model, "optimizer": self.optimizer, **scheduler}

    def train(self, steps):
        for self.steps in range(self.steps + 1, self.steps + steps + 1):  # noqa: B020
            x = self.fw.tensor(values((16, 4), seed=self.steps))
            self.optimizer.zero_grad() if self.fw.is_torch else self.optimizer.clear_grad(set_to_zero=False)
            ((self.model(x) - x.sin()) ** 2).mean().backward()
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step()
        return self

    def save_as_usual(self, folder):
        """As each framework's own tutorials do."""
        if not self.fw.is_torch:
            self.fw.save(self.optimizer.state_dict(), folder / "last.pdopt")
            return self.fw.save(self.model.state_dict(), folder / "last.pdparams")
        state = {"model": self.model.state_dict(), "optimizer_states": [self.optimizer.state_dict()]}
        return self.fw.save(
            state | ({"lr_scheduler": self.scheduler.state_dict()} if self.scheduler else {}), folder / "last.pt"
        )
