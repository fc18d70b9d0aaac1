from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.fgsm import FGSM
from rvbench.core.errors import unknown_name
from rvbench.core.method import Profiles
from rvbench.core.model import eval_mode
from rvbench.defenses.adversarial.pgd_at import AdversarialTraining
from rvbench.defenses.base import defenses
from rvbench.defenses.networks import ARCHITECTURES, network
from rvbench.defenses.training.stage import Batch, Stage, TrainingContext
from rvbench.defenses.training.validation import accuracy


@defenses.register("eat")
class EnsembleAdversarialTraining(AdversarialTraining):
    """Training on one-step examples, each batch's made on the model itself or on one of several fixed networks."""

    citation = "Tramèr et al., ICLR 2018"

    source_archs: str = "vit_base,resnet18,resnet20"  # the fixed networks, trained first on clean images
    source_epochs: int = 50

    profiles: ClassVar[Profiles] = {
        "quick": {"source_archs": "vit_mini,resnet_mini", "source_epochs": 4},
        "small": {"source_archs": "vit_slim,resnet8", "source_epochs": 3},
        "medium": {"source_epochs": 30},
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        for arch in self._archs():
            if arch not in ARCHITECTURES:
                raise unknown_name("arch", arch, ARCHITECTURES)

    def stages(self, model: nn.Module, context: TrainingContext) -> list[Stage]:
        sources: list[nn.Module] = [network(arch, context.task) for arch in self._archs()]
        return [
            *(self._source_stage(f"source {number}", source) for number, source in enumerate(sources, 1)),
            replace(self.stage(model), loss=lambda batch: self.at(batch).mixed_loss(model, [model, *sources], batch)),
        ]

    def mixed_loss(self, model: nn.Module, sources: list[nn.Module], batch: Batch) -> Tensor:
        source = sources[int(torch.randint(len(sources), ()))]
        # One step against the true label would leak that label into the example.
        with eval_mode(source), torch.no_grad():
            predicted = source(batch.x).argmax(1)
        x_adv = self.craft(FGSM(), source, batch.x, predicted)
        return (functional.cross_entropy(model(batch.x), batch.y) + functional.cross_entropy(model(x_adv), batch.y)) / 2

    def _source_stage(self, name: str, source: nn.Module) -> Stage:
        return Stage(
            name=name,
            trains=source,
            extras=source,
            loss=lambda batch: functional.cross_entropy(source(batch.x), batch.y),
            epochs=self.source_epochs,
            batch_size=self.batch_size,
            optimizer_config=self.optimizer_config(),
            validate=accuracy(source),
        )

    def _archs(self) -> list[str]:
        return [arch.strip() for arch in self.source_archs.split(",")]
