"""Round a trained defense to bfloat16, which halves its file, and put it where a clone finds it.

python measurements/share_weights.py WEIGHTS.safetensors --data-dir DATA

The rounded model is another model, so its test accuracy is measured again. It still computes in float32.
"""

import argparse
from pathlib import Path

from rvbench.catalogue.methods import recipe_for
from rvbench.data import open_dataset
from rvbench.defenses import recipes
from rvbench.defenses.weight_files import write_weights


def share(file: Path, data_dir: Path | None, folder: Path) -> Path:
    trained = recipes.load(file)
    model, described = trained.model, dict(trained.description)
    data = open_dataset(described["dataset"], data_dir)
    recipe = recipe_for(described["defense"], data, described["profile"], described["settings"])
    # Buffers stay as they are, since they are few and may hold variances or a whitening matrix.
    for weights in model.parameters():
        weights.copy_(weights.bfloat16())
    del described["sha256"]
    described |= recipe.test_accuracy(model)
    for weights in model.parameters():
        weights.data = weights.bfloat16()
    write_weights(shared := folder / file.name, model, described)
    return shared


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="as `rvbench train` names it, for a built-in dataset")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "weights")
    arguments = parser.parse_args()
    print(share(arguments.file, arguments.data_dir, arguments.output))
