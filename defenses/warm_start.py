"""Short training from a pretrained ViT, which the masked ensemble and its baselines share at `medium`."""

from typing import Any, ClassVar, Self

from torch import nn

from rvbench.core.errors import UserError
from rvbench.core.method import Profiles
from rvbench.defenses.base import Defense
from rvbench.defenses.networks.pretrained import PretrainedViT, read_vit

VIT_TINY = {"pretrained": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "pretrained_hash": "33eb33bc42fefc61"}


class WarmStart(Defense):
    pretrained: str = ""  # a ViT to start from: one of timm by its name or folder, or a weight file of rvbench
    pretrained_hash: str = ""  # follows from `pretrained`. Being a setting, it finds trained weights without the hub
    epoch_size: int = 0  # images between two checkpoints; 0 is the whole training set

    added_settings: ClassVar[tuple[str, ...]] = ("pretrained", "pretrained_hash", "epoch_size")
    ignored_by_weights: ClassVar[tuple[str, ...]] = ("pretrained",)
    profiles: ClassVar[Profiles] = {"medium": VIT_TINY | {"epoch_size": 4950, "validation_size": 500, "shift": 0}}

    @classmethod
    def create(cls, profile: str = "paper", family: str = "", /, **overrides: Any) -> Self:
        if "pretrained" in overrides:
            source = str(overrides["pretrained"])
            pinned = overrides.get("pretrained_hash", "") if source else ""
            overrides |= {"pretrained": source, "pretrained_hash": pinned or (source and read_vit(source).hash)}
        return super().create(profile, family, **overrides)

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.pretrained) != bool(self.pretrained_hash):
            raise UserError("The setting pretrained_hash follows from pretrained. Set pretrained alone.")

    def load_pretrained(self, model: nn.Module) -> None:
        """The trainer calls this before the first step, and not when it resumes."""
        if not self.pretrained:
            return
        vit = read_vit(self.pretrained)
        if vit.hash != self.pretrained_hash:
            raise UserError(
                f"The weights of {self.pretrained} have the hash {vit.hash}, not {self.pretrained_hash}. To train from "
                f"them as they are now, give --set pretrained={self.pretrained} and no pretrained_hash."
            )
        self.start_from(vit, model)

    def start_from(self, vit: PretrainedViT, model: nn.Module) -> None:
        raise NotImplementedError
