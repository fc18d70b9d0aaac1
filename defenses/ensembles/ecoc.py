"""Ensembles whose members predict the bits of an error-correcting output code."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn
from torch.nn import functional

from rvbench.core.errors import UserError, unknown_name
from rvbench.core.method import Profiles
from rvbench.core.model import Ensemble
from rvbench.defenses.base import LossDefense, defenses
from rvbench.defenses.ensembles.ecoc_network import BitNetwork
from rvbench.defenses.ensembles.vanilla import EnsembleDefense
from rvbench.defenses.networks import ARCHITECTURES
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.optimizers import OptimizerName, ScheduleName
from rvbench.defenses.training.stage import Batch


def hadamard_code(classes: int, bits: int) -> Tensor:
    """Random codewords (classes, bits) of -1 and 1, any two of which differ in at least half their bits."""
    code = torch.from_numpy(hadamard(bits)).float()
    code[::2, 0] = -1  # the first bit would be the same for every class
    return code[torch.randperm(bits)[:classes]][:, torch.randperm(bits)]


class CodeEnsemble(Ensemble):
    """Predicts the class whose codeword agrees best with the tanh of the members' bit logits."""

    members_classify = False
    code: Tensor

    def __init__(self, members: Iterable[nn.Module], code: Tensor) -> None:
        super().__init__(members)
        self.register_buffer("code", code)

    def agreement(self, member_bits: Tensor) -> Tensor:
        """Scaled so that a perfect codeword leads by about 4 at any length, where a softmax is not yet saturated."""
        return member_bits.transpose(0, 1).flatten(1) @ self.code.T * (4 / self.code.shape[1])

    def combine(self, member_logits: Tensor) -> Tensor:
        # The authors go on to clamp at 0 and normalise, which keeps the winner and loses its rivals' gradients.
        return self.agreement(member_logits.tanh())

    def surrogate(self, x: Tensor) -> Tensor:
        """The decoder without its tanh, which saturates (Tramèr et al., 2020)."""
        return self.agreement(self.member_logits(x))


@defenses.register("ecoc")
class ECOC(EnsembleDefense):
    """An ensemble in which each member predicts a part of the class's Hadamard codeword."""

    citation = "Verma and Swami, NeurIPS 2019"

    arch: str = "ecoc"
    members: int = 4
    epochs: int = 400
    batch_size: int = 200
    optimizer: OptimizerName = "adam"
    lr: float = 2e-4
    weight_decay: float = 0.0
    schedule: ScheduleName = "constant"
    bits: int = 32  # a power of two; doubled until every class has a codeword
    noise: float = 0.032  # augmentation: the standard deviation of Gaussian noise,
    rotation: float = 15.0  # the largest rotation in degrees,
    blend: float = 0.032  # and the share of another image

    profiles: ClassVar[Profiles] = {
        "quick": {**LossDefense.profiles["quick"], "rotation": 0.0},
        "small": {**LossDefense.profiles["small"], "epochs": 8, "batch_size": 100, "rotation": 0.0},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits < 2 or self.bits.bit_count() != 1:
            raise UserError(f"The setting bits must be a power of two such as 16 or 32, not {self.bits}.")
        if self.blend >= 0.5:
            raise UserError(f"The setting blend is the other image's share and must be below 0.5, not {self.blend}.")

    def build(self, task: Task) -> nn.Module:
        architectures = {**ARCHITECTURES, "ecoc": BitNetwork}
        if self.arch not in architectures:
            raise unknown_name("arch", self.arch, architectures)
        bits = max(self.bits, 1 << (task.classes - 1).bit_length())
        share = math.ceil(bits / self.members)
        # Where the members do not divide the code, its first bits are predicted twice.
        code = hadamard_code(task.classes, bits)[:, torch.arange(share * self.members) % bits]
        return CodeEnsemble((architectures[self.arch](replace(task, classes=share)) for _ in range(self.members)), code)

    def distort(self, x: Tensor) -> Tensor:
        x = x + self.noise * torch.randn_like(x)
        if self.rotation:
            angle = x.new_empty(len(x)).uniform_(-self.rotation, self.rotation).deg2rad()
            cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
            turn = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
            with torch.autocast(x.device.type, enabled=False):
                grid = functional.affine_grid(turn, list(x.shape), align_corners=False)
                x = functional.grid_sample(x, grid, align_corners=False)
        return x.lerp(x.roll(1, 0), self.blend).clamp(0, 1)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        assert isinstance(model, CodeEnsemble)
        logits = torch.cat([member(self.distort(batch.x)) for member in model.members], 1)
        return self.members * (1 - model.code[batch.y] * logits).relu().mean()
