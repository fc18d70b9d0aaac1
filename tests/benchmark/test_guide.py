"""The commands of docs/own-model.md, run as they are written."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import torch
from torchvision.transforms.functional import normalize, to_pil_image

from helpers import ROOT, cli, cli_json

PAGE = (ROOT / "docs" / "own-model.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_guide_leads_from_a_checkpoint_to_a_latex_row(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("net.py").write_text(blocks("python")[0])
    Path("run.toml").write_text(blocks("toml")[0])
    # The model tells dark from light, with its boundary at grey level 128. Levels within 8 of that can be broken.
    model = runpy.run_path("net.py")["build"](2).requires_grad_(False)
    boundary = normalize(torch.full((3, 1, 1), 128 / 255), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]).sum()
    model[0].weight.fill_(1 / 9), model[0].bias.fill_(10 - boundary)
    model[4].weight.copy_(torch.tensor([[0], [1 / 64]])), model[4].bias.copy_(torch.tensor([10, 0]))
    torch.save({"state_dict": model.state_dict(), "acc": 100.0}, "best.pt")
    for folder, levels in (("cat", [100, 125]), ("dog", [131, 135])):
        Path("photos", folder).mkdir(parents=True)
        for level in levels:
            to_pil_image(torch.full((3, 4, 4), level, dtype=torch.uint8)).save(f"photos/{folder}/{level}.png")

    check, measure, verify = (cli(*shlex.split(command)[1:]) for command in blocks("sh"))
    assert [result.exit_code for result in (check, measure, verify)] == [0, 0, 0]
    assert "100.0 [" in check.stdout and "Warning" not in check.stdout
    [row] = [line.split(" & ") for line in measure.stdout.splitlines() if line.startswith("Ours")]
    assert row[0] == "Ours" and row[-1].endswith(r"\\")
    assert [cell for cell in row[1:] if "[" not in cell] == ["100.0", "25.0"]
    assert verify.stdout.count(" 25.0 [") == 2


def test_the_example_grid_runs():
    Path("grid.toml").write_text(blocks("toml")[1])
    assert len(cli_json("run", "--config", "grid.toml", "--n", 2)) == 2 * 2 * 3
