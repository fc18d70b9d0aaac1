"""Stores which images survive the authors' own AutoAttack on shipped networks, for tests to compare cascade with.

Run it again when those weights change: python tests/attacks/autoattack_survivors.py
"""

import json
from pathlib import Path

from pyautoattack import AutoAttack

from rvbench import load_defense
from rvbench.core.fingerprint import tensor_digest
from rvbench.core.norms import NORMS
from rvbench.data import open_dataset
from rvbench.models.named import tensors_of

IMAGES = 100
CASES = [("standard", "linf", 8 / 255), ("trades", "linf", 0.1), ("standard", "l2", 0.5)]


def survivors(defense, norm, eps):
    model, (x, y) = load_defense(defense), open_dataset("fashion-mini").test[:IMAGES]
    attack = AutoAttack(model, norm=NORMS[norm].label, eps=eps, device="cpu", seed=0)
    points, _ = attack.run_standard_evaluation(x, y)
    robust = (model(points).argmax(1) == y).nonzero().flatten().tolist()
    weights = tensor_digest(tensors_of(model))
    return {"defense": defense, "weights_sha256": weights, "norm": norm, "eps": eps, "n": IMAGES, "robust": robust}


if __name__ == "__main__":
    lines = ",\n".join(json.dumps(survivors(*case)) for case in CASES)
    Path(__file__).with_suffix(".json").write_text(f"[\n{lines}\n]\n")
