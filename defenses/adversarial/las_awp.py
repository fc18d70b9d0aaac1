import copy
from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.pgd import PGD
from rvbench.core.errors import UserError
from rvbench.core.method import Profiles
from rvbench.core.model import eval_mode
from rvbench.defenses.adversarial.awp import perturbed_loss
from rvbench.defenses.adversarial.pgd_at import AdversarialTraining
from rvbench.defenses.adversarial.strategy import AttackPlan, Strategy, planned_attack
from rvbench.defenses.base import defenses
from rvbench.defenses.training.stage import Batch, Stage, TrainingContext
from rvbench.defenses.training.validation import accuracy, accuracy_under

# As fractions of train_eps: 7/255 to 15/255 and 2/255 to 5/255 at a radius of 8/255.
RADII = [eighths / 8 for eighths in range(7, 16)]
STEP_SIZES = [eighths / 8 for eighths in range(2, 6)]


@defenses.register("las_awp")
class LearnedStrategyTraining(AdversarialTraining):
    """Training at perturbed weights, on attacks whose settings a second network chooses for each image."""

    citation = "Jia et al., CVPR 2022; weight perturbation from Wu, Xia and Wang, NeurIPS 2020"

    gamma: float = 0.01  # length of the weight perturbation, relative to each tensor
    awp_warmup: float = 0.0  # share of training before the weight perturbation starts
    min_attack_steps: int = 8
    max_attack_steps: int = 16
    strategy: Literal["learned", "uniform"] = "learned"
    strategy_arch: str = "resnet18"
    strategy_lr: float = 1e-4
    strategy_every: int = 1  # batches
    robust_reward: float = 1.0  # weights of the two accuracies after a trial step
    clean_reward: float = 1.0

    added_settings = ("awp_warmup",)
    profiles: ClassVar[Profiles] = {
        "quick": {"min_attack_steps": 1, "max_attack_steps": 3, "strategy_arch": "resnet_mini", "strategy_every": 40},
        "small": {"min_attack_steps": 2, "max_attack_steps": 4, "strategy_arch": "resnet_mini", "strategy_every": 40}
        | {"epochs": 5},
        # A pretrained ViT is far more sensitive to its weights, and collapses to chance under the usual gamma.
        "medium": {"epochs": 6, "gamma": 0.001, "awp_warmup": 0.3},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("min_attack_steps", "strategy_every")
        self.require_shares("awp_warmup")
        if self.min_attack_steps > self.max_attack_steps:
            raise UserError(
                f"The setting min_attack_steps ({self.min_attack_steps}) is above max_attack_steps "
                f"({self.max_attack_steps}). Change one of the two."
            )

    def at(self, batch: Batch) -> Self:
        reached = super().at(batch)
        return reached if batch.progress >= self.awp_warmup else replace(reached, gamma=0.0)

    def stages(self, model: nn.Module, context: TrainingContext) -> list[Stage]:
        options = (RADII, STEP_SIZES, range(self.min_attack_steps, self.max_attack_steps + 1))
        strategy = Strategy(options, context.task, self.strategy_arch if self.strategy == "learned" else None)

        def loss(batch: Batch) -> Tensor:
            return self.at(batch).planned_loss(model, strategy, batch)

        # The weight perturbation and the reward belong to the whole batch.
        return [replace(self.stage(model), loss=loss, extras=strategy, divisible=False)]

    def planned_loss(self, model: nn.Module, strategy: Strategy, batch: Batch) -> Tensor:
        if self.strategy == "learned" and (batch.epoch * batch.steps + batch.step) % self.strategy_every == 0:
            self.update_strategy(model, strategy, batch)
        with torch.no_grad():
            plan, _ = strategy.eval()(batch.x)
        criterion = partial(functional.cross_entropy, target=batch.y)
        return perturbed_loss(model, self.examples(model, batch, plan), criterion, self.gamma)

    def examples(self, model: nn.Module, batch: Batch, plan: AttackPlan) -> Tensor:
        """Clipped back to train_eps, as in the authors' LAS-AWP: a larger radius only widens the search."""
        return self.threat.project(planned_attack(model, batch.x, batch.y, self.threat, plan), around=batch.x)

    def update_strategy(self, model: nn.Module, strategy: Strategy, batch: Batch) -> None:
        plan, log_probability = strategy.train()(batch.x)
        reward = self.reward(model, self.examples(model, batch, plan), batch)
        strategy.reinforce(log_probability, reward, self.strategy_lr)

    def reward(self, model: nn.Module, x_adv: Tensor, batch: Batch) -> Tensor:
        """How hard the examples are now, plus how good a copy of the model is after one step on them."""
        with eval_mode(model), torch.no_grad():
            logits = model(x_adv)
        trial = self._after_one_step(model, x_adv, batch, classes=logits.shape[1])
        survives = accuracy_under(PGD(steps=10), self.threat, trial)
        robust = (survives(batch.x, batch.y) & survives(batch.x, batch.y)).float().mean()  # two restarts
        clean = accuracy(trial)(batch.x, batch.y).float().mean()
        hardness = functional.cross_entropy(logits, batch.y).clamp(max=10)
        return hardness + self.robust_reward * robust + self.clean_reward * clean

    def _after_one_step(self, model: nn.Module, x_adv: Tensor, batch: Batch, classes: int) -> nn.Module:
        trial = copy.deepcopy(model).train()
        smoothing = 0.3 * classes / (classes - 1)  # leaves 0.7 on the label
        criterion = partial(functional.cross_entropy, target=batch.y, label_smoothing=smoothing)
        perturbed_loss(trial, x_adv, criterion, self.gamma).backward()
        if self.clip_norm:
            nn.utils.clip_grad_norm_(trial.parameters(), self.clip_norm)
        replace(self.optimizer_config(), lr=batch.lr).build(list(trial.parameters())).step()
        return trial.eval().requires_grad_(False)
