"""measurements/share_weights.py"""

import torch
from share_weights import share

from rvbench.data import open_dataset
from rvbench.defenses import recipes, weight_files


def test_shared_weights_are_rounded_and_half_the_size_and_have_their_own_accuracy(tmp_path):
    (file,) = weight_files.SHIPPED.glob("fat-*.safetensors")
    before, after = recipes.load(file), recipes.load(share(file, None, tmp_path))
    assert after.path.name == file.name and after.path.stat().st_size < 0.6 * file.stat().st_size
    for old, new in zip(before.model.parameters(), after.model.parameters(), strict=True):
        assert new.dtype == torch.float32 and torch.equal(new, old.bfloat16().float())
    assert all(map(torch.equal, before.model.buffers(), after.model.buffers()))
    x, y = open_dataset("fashion-mini").test[:]
    assert after.description["clean_accuracy"] == (after.model(x).argmax(1) == y).double().mean().item()
    assert after.description["history"] == before.description["history"]
