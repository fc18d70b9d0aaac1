"""The small ReLU network whose guided-backpropagation maps the detector reads."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rvbench.defenses.networks.layers import Standardize, Task


class Guide(nn.Module):
    def __init__(self, task: Task, width: int) -> None:
        super().__init__()
        self.normalize = Standardize(task.channels)
        self.first = nn.Conv2d(task.channels, width, 3, 2, 1)
        self.second = nn.Conv2d(width, 2 * width, 3, 2, 1)
        self.third = nn.Conv2d(2 * width, 2 * width, 3, 2, 1)
        self.head = nn.Linear(2 * width * -(-task.height // 8) * -(-task.width // 8), task.classes)

    def activations(self, x: Tensor) -> list[Tensor]:
        """The normalised image and the output of each ReLU."""
        outputs = [self.normalize(x)]
        for convolution in (self.first, self.second, self.third):
            outputs.append(convolution(outputs[-1]).relu_())
        return outputs

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.activations(x)[-1].flatten(1))

    @torch.no_grad()
    def guided_backpropagation(self, x: Tensor) -> Tensor:
        """The predicted logit's gradient, with negative signal stopped at each ReLU (Springenberg et al., 2015).

        The map of a ReLU network is piecewise constant in x: its true gradient is 0, and only score-based attacks
        see its jumps.
        The backward pass is written out, which lets it run under `inference_mode` and inside an attack's own graph.
        """
        outputs = self.activations(x)
        predicted = self.head(outputs[-1].flatten(1)).argmax(1)
        signal = self.head.weight[predicted].view(outputs[-1].shape)
        for depth, convolution in ((3, self.third), (2, self.second), (1, self.first)):
            height, width = outputs[depth - 1].shape[2:]
            passed = signal.relu() * (outputs[depth] > 0)
            signal = functional.conv_transpose2d(
                passed, convolution.weight, None, 2, 1, (1 - height % 2, 1 - width % 2)
            )
        return signal / self.normalize.std


@torch.no_grad()
def guided_grad_cam(guide: Guide, x: Tensor) -> Tensor:
    """Selvaraju et al., 2017. The head is linear in the last maps, so its weights are their gradient."""
    maps = guide.activations(x)[-1]
    importance = guide.head.weight[guide(x).argmax(1)].view(maps.shape).mean((2, 3), keepdim=True)
    coarse = (importance * maps).sum(1, keepdim=True).relu()
    return functional.interpolate(coarse, x.shape[2:], mode="bilinear") * guide.guided_backpropagation(x)
