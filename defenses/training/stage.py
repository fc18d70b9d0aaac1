"""What a defense hands to the trainer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.optimizers import OptimizerConfig


@dataclass(frozen=True)
class TrainingContext:
    """What a defense may use while it trains."""

    task: Task
    training: Split
    validation: Split
    folder: Path  # for large intermediate files; kept until training ends, also across interruptions


@dataclass(frozen=True)
class Batch:
    x: Tensor  # augmented, float in [0, 1]
    y: Tensor
    epoch: int
    step: int  # within the epoch
    steps: int  # per epoch
    progress: float  # through the stage, between 0 and 1
    lr: float
    logged: dict[str, Tensor] = field(default_factory=dict)  # scalars that a loss puts here reach the history


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A run of epochs that lowers one loss.

    Each epoch is seeded afresh and may be followed by a checkpoint. For an interrupted run to end with the same
    weights, all state that crosses an epoch must be in the model, in `extras` or in the context's folder.
    """

    name: str
    trains: nn.Module  # in training mode; the rest of the model is frozen and in evaluation mode
    loss: Callable[[Batch], Tensor]
    epochs: int
    batch_size: int
    optimizer_config: OptimizerConfig
    validate: Callable[[Tensor, Tensor], Tensor] | None = None  # validation images to scores; higher is better
    report: Callable[[Tensor, Tensor], dict[str, Tensor]] | None = None  # likewise, by name, after the last epoch
    keep_best: bool = False  # end with the weights of the best validated epoch instead of the last
    divisible: bool = True  # false: the loss is not a mean over images, so torchrun may not divide its batches
    # True promises that every step launches the same kernels: the loss reads no value back, draws nothing in Python
    # and uses only x, y and logged of its batch, and the hooks act only in an epoch's last step.
    replayable: bool = False
    extras: nn.Module = field(default_factory=nn.Module)  # checkpointed but not shipped; manages its own modes
    setup: Callable[[], None] | None = None  # before the first epoch; not repeated once an epoch has finished
    before_step: Callable[[Batch], None] | None = None  # gradients are ready, the optimiser has not moved yet
    after_step: Callable[[Batch], None] | None = None
