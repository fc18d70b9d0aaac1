"""What a defense is."""

from typing import ClassVar, Literal

from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.base import Attack
from rvbench.core.method import Method, Profiles
from rvbench.core.model import eval_mode, frozen
from rvbench.core.radius import parse_eps
from rvbench.core.registry import Registry
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.defenses.networks import network
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.optimizers import OptimizerConfig, OptimizerName, ScheduleName
from rvbench.defenses.training.stage import Batch, Stage, TrainingContext
from rvbench.defenses.training.validation import accuracy


class Defense(Method):
    """A model and the stages that train it."""

    train_seed: int = 0
    train_eps: float = 8 / 255  # Linf radius of any attack that training uses
    train_size: int = 0  # images to train on; 0 is all but the validation images
    validation_size: int = 1000
    validate_every: int = 1  # epochs
    validate_after: float = 0.0  # share of a stage whose epochs are neither validated nor chosen
    shift: int = 4  # augmentation: the largest translation, in pixels
    flip: bool = True
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    average_decay: float = 0.0  # of a moving average of the weights, which is validated and kept; 0 is off

    # True, in the class itself and not by inheritance, where its loss keeps the promise of `Stage.replayable`.
    replayable: ClassVar[bool] = False
    classifies: ClassVar[bool] = True  # its model returns the logits of classes
    added_settings: ClassVar[tuple[str, ...]] = ("average_decay",)
    profiles: ClassVar[Profiles] = {"quick": {"shift": 0, "flip": False}, "fashion": {"shift": 0}}

    def __post_init__(self) -> None:
        counts = ("epochs", "batch_size", "validation_size", "validate_every", "lr")
        counted = (name for name in self.setting_names() if name.endswith(counts))
        # A count whose default is 0 belongs to an optional stage, which 0 leaves out.
        self.require_positive(*(name for name in counted if getattr(type(self), name, None) != 0))
        parse_eps(self.train_eps, "linf")
        self.require_shares("average_decay")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.replayable = vars(cls).get("replayable", False)

    def build(self, task: Task) -> nn.Module:
        """The untrained model."""
        raise NotImplementedError

    def stages(self, model: nn.Module, context: TrainingContext) -> list[Stage]:
        raise NotImplementedError

    def extra_images(self) -> tuple[str, float]:
        """An .npz file of further training images, if there is one, and their share of each batch."""
        return "", 0.0

    def gains_from_cpu_bfloat16(self) -> bool:
        """True of convolutions and of wide transformers. Narrow ones run slower in it."""
        return False

    @property
    def threat(self) -> Threat:
        return Threat("linf", self.train_eps)

    def craft(self, attack: Attack, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """Training examples, made in evaluation mode so that they leave batch norm's statistics alone."""
        with eval_mode(model), frozen(model):
            return attack(Target(model), x, y, self.threat)


class LossDefense(Defense):
    """A single stage of training. Subclasses supply `loss`, and `build` for other than one network."""

    arch: str = "resnet18"
    epochs: int = 200
    batch_size: int = 128
    optimizer: OptimizerName = "sgd"
    lr: float = 0.1
    weight_decay: float = 5e-4
    schedule: ScheduleName = "steps"
    warmup: float = 0.0  # share of training
    clip_norm: float = 0.0
    keep_best: bool = False  # the best validated epoch instead of the last

    profiles: ClassVar[Profiles] = {
        "quick": {"arch": "resnet_mini", "epochs": 12, "batch_size": 64, "lr": 1e-2, "weight_decay": 0.05}
        | {"optimizer": "adamw", "schedule": "cosine", "warmup": 0.1},
        "small": {"arch": "resnet8", "epochs": 15, "lr": 1e-2, "weight_decay": 0.05}
        | {"optimizer": "adamw", "schedule": "cosine", "warmup": 0.1},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_shares("warmup")

    def build(self, task: Task) -> nn.Module:
        return network(self.arch, task)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return functional.cross_entropy(model(batch.x), batch.y)

    def validate(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return accuracy(model)(x, y)

    def optimizer_config(self) -> OptimizerConfig:
        return OptimizerConfig(
            optimizer=self.optimizer,
            lr=self.lr,
            weight_decay=self.weight_decay,
            schedule=self.schedule,
            warmup=self.warmup,
            clip_norm=self.clip_norm,
        )

    def stage(self, model: nn.Module) -> Stage:
        """The stage that these settings describe; `dataclasses.replace` makes variations of it."""
        return Stage(
            name="train",
            trains=model,
            loss=lambda batch: self.loss(model, batch),
            epochs=self.epochs,
            batch_size=self.batch_size,
            optimizer_config=self.optimizer_config(),
            validate=lambda x, y: self.validate(model, x, y),
            keep_best=self.keep_best,
            replayable=self.replayable,
        )

    def stages(self, model: nn.Module, context: TrainingContext) -> list[Stage]:
        return [self.stage(model)]

    def gains_from_cpu_bfloat16(self) -> bool:
        return self.arch not in ("vit_mini", "vit_slim", "vit_tiny")


defenses: Registry[type[Defense]] = Registry("defense")
