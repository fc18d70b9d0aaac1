"""Wrappers that hide a model's gradients. Each keeps its decisions, so its true robustness is still known."""

import numpy as np
import torch
from torch import nn


class Wrapped(nn.Module):
    def __init__(self, model, forward):
        super().__init__()
        self.model, self.wrapper = model, forward

    def forward(self, x):
        return self.wrapper(self.model, x)


def no_grad(model, x):
    with torch.no_grad():
        return model(x)


@torch.inference_mode()
def inference_mode(model, x):
    return model(x)


def outside_torch(model, x):
    weights = model.weight.detach().numpy()
    return torch.from_numpy((x.detach().numpy().reshape(len(x), -1) - 0.5) @ weights.T)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


# The roundings keep decisions only for 8-bit images and a radius that is a multiple of 1/255.
MASKS = {
    "rounding": lambda model, x: model((x * 255).round() / 255),
    "rounding in place": lambda model, x: model(x.mul(255).round_().div_(255)),
    "uint8": lambda model, x: model((x * 255 + 0.5).to(torch.uint8).float() / 255),
    "numpy rounding": lambda model, x: model(torch.from_numpy(np.rint(x.detach().numpy() * 255) / 255)),
    "logits x 1000": lambda model, x: 1000 * model(x),
    "logits / 1000": lambda model, x: model(x) / 1000,
    "softmax": lambda model, x: model(x).softmax(1),
    "saturated softmax": lambda model, x: (1000 * model(x)).softmax(1),
    "one-hot": lambda model, x: nn.functional.one_hot((z := model(x)).argmax(1), z.shape[1]).float(),
    "NaN gradients": lambda model, x: model(x + (x - x).sqrt()),
    "NaN behind where": lambda model, x: model(torch.where(x > 2, (x - 2).sqrt(), x)),
    "NaN after the logits": lambda model, x: (z := model(x)) + (0 * z).sqrt(),
    "no_grad": no_grad,
    "no_grad and saturated softmax": lambda model, x: (1000 * no_grad(model, x)).softmax(1),
    "inference_mode": inference_mode,
    "detached input": lambda model, x: model(x.detach()),
    "detached output": lambda model, x: model(x).detach(),
    "reversed gradient": lambda model, x: model(Reversed.apply(x)),
    "numpy without detach": lambda model, x: model(torch.from_numpy(x.numpy())),
    "no derivative": lambda model, x: model(x + 0 * torch.special.zeta(x + 2, 1)),
    "outside torch": outside_torch,
}


class Noisy(nn.Module):
    """Gaussian noise on the input. With two classes, its accuracy at any point has a closed form."""

    def __init__(self, model, deviation):
        super().__init__()
        self.model, self.deviation = model, deviation

    def forward(self, x):
        return self.model(x + self.deviation * torch.randn_like(x))

    @torch.no_grad()
    def exact_accuracy(self, x, y, eps):
        gain = self.model.weight[y] - self.model.weight[1 - y]
        lead = (gain * (x.flatten(1) - 0.5)).sum(1) - eps * gain.abs().sum(1)
        return torch.special.ndtr(lead / (self.deviation * gain.norm(dim=1))).mean().item()
