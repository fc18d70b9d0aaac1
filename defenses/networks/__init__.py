"""The architectures that `--set arch=` chooses from."""

from collections.abc import Callable
from functools import partial

from torch.nn import functional

from rvbench.core.errors import unknown_name
from rvbench.defenses.networks.layers import Network, Task
from rvbench.defenses.networks.resnet import ResNet
from rvbench.defenses.networks.vit import ClassTokenViT, ViT
from rvbench.defenses.networks.wide_resnet import WideResNet

ARCHITECTURES: dict[str, Callable[[Task], Network]] = {
    "resnet_mini": partial(ResNet, widths=(16, 32), blocks=1, stem_stride=2),
    "resnet8": partial(ResNet, widths=(16, 32, 64), blocks=1, stem_stride=2),
    "resnet20": partial(ResNet, widths=(16, 32, 64), blocks=3),
    "resnet18": partial(ResNet, widths=(64, 128, 256, 512), blocks=2),
    "wrn28_10": partial(WideResNet, depth=28, widening=10),
    "wrn28_10_silu": partial(WideResNet, depth=28, widening=10, activation=functional.silu),
    "vit_mini": partial(ViT, grid=4, width=48, depth=2, heads=3, mlp_ratio=2),
    "vit_slim": partial(ViT, grid=4, width=64, depth=3, heads=2, mlp_ratio=2),
    "vit_tiny": partial(ViT, grid=4, width=96, depth=4, heads=3, mlp_ratio=2),
    "vit_base": partial(ViT, grid=8, width=768, depth=12, heads=12),
    "timm_tiny": partial(ClassTokenViT, grid=8, width=192, depth=12, heads=3),
    "timm_small": partial(ClassTokenViT, grid=8, width=384, depth=12, heads=6),
}


def network(arch: str, task: Task) -> Network:
    if arch not in ARCHITECTURES:
        raise unknown_name("arch", arch, ARCHITECTURES)
    return ARCHITECTURES[arch](task)
