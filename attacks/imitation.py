import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.attacks.base import Attack, attacks
from rvbench.attacks.pgd import PGD
from rvbench.core.target import Target
from rvbench.core.threat import Threat


@attacks.register("imitation")
class Imitation(Attack):
    """Transfer from a small network taught to give the model's labels near the images: needs no other model."""

    citation = "After Papernot et al., AsiaCCS 2017"
    pooled = True

    queries: int = 32  # noisy copies of each image that the model labels
    updates: int = 2  # on each labelled batch

    def __post_init__(self) -> None:
        self.require_positive("queries", "updates")

    def __call__(self, target: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        student = _student(x.shape[1], target.num_classes).to(x.device)
        optimizer = torch.optim.AdamW(student.parameters(), 5e-3)
        # Large images would not fit as stored copies, so each batch is labelled as it is drawn, and used several times.
        for _ in range(-(-self.queries * len(x) // 64)):
            first, second = x[torch.randint(len(x), (2, 64), device=x.device)]
            blends = threat.random_point(first.lerp(second, 0.6 * torch.rand_like(first[:, :1, :1, :1])))
            with torch.no_grad():
                labels = torch.cat([target(blends[part]).argmax(1) for part in target.batches(len(blends))])
            for _ in range(self.updates):
                optimizer.zero_grad()
                functional.cross_entropy(student(blends), labels).backward()
                optimizer.step()
        imitated = Target(student.eval().requires_grad_(False))
        return torch.cat([PGD()(imitated, x[part], y[part], threat) for part in target.batches(len(x))])

    def expected_passes(self, target: Target) -> int:
        return self.queries


class _Pool(nn.AdaptiveAvgPool2d):
    def forward(self, x: Tensor) -> Tensor:
        # MPS cannot pool to a size that does not divide the input's.
        return super().forward(x.cpu() if x.is_mps else x).to(x.device)


def _student(channels: int, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.BatchNorm2d(channels),
        nn.Conv2d(channels, 16, 3, 2, 1),
        nn.GELU(),
        nn.Conv2d(16, 32, 3, 2, 1),
        nn.GELU(),
        _Pool(7),
        nn.Flatten(),
        nn.Linear(32 * 49, classes),
    )
