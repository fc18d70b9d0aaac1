"""Training from a pretrained ViT, here a tiny one of timm's with random weights."""

import json
import shutil
from dataclasses import replace
from functools import partial

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional

import rvbench
from helpers import refusal
from rvbench.catalogue.methods import recipe_for
from rvbench.core.errors import UserError
from rvbench.data import open_dataset
from rvbench.defenses import defenses, recipes
from rvbench.defenses.mae.last_stage import sharing_stages
from rvbench.defenses.networks import ARCHITECTURES
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.networks.pretrained import read_vit
from rvbench.defenses.networks.vit import Attention, ClassTokenViT
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.trainer import Trainer
from rvbench.defenses.weight_files import write_weights

CPU, MEAN, STD = torch.device("cpu"), [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]
BASELINES = ["pgd_at", "trades", "fat", "sub_at", "las_awp", "eat"]
TINY_ENSEMBLE = {"grid": 2, "heads": 1, "encoder_width": 64, "encoder_depth": 2, "decoder_depth": 1}


@pytest.fixture(autouse=True)
def no_hub_and_a_tiny_network(monkeypatch):
    def offline(*_):
        raise ConnectionError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    monkeypatch.setitem(ARCHITECTURES, "timm_tiny", partial(ClassTokenViT, grid=2, width=64, depth=2, heads=1))


def published(folder, **sizes):
    sizes = {"img_size": 32, "embed_dim": 64, "depth": 2, "num_heads": 1} | sizes
    model = timm.models.VisionTransformer(**sizes).eval().requires_grad_(False)
    for weights in model.parameters():
        weights.add_(0.05 * torch.randn_like(weights))
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": {"mean": MEAN, "std": STD}}))
    return model


def briefly(name, folder, **settings):
    epochs = {key: 2 for key in defenses[name].setting_names() if key.endswith("epochs")}
    common = {"pretrained": folder, "batch_size": 4, "epoch_size": 8, "validation_size": 4}
    return epochs | common | (TINY_ENSEMBLE if name == "mae_ens" else {}) | settings


def trainer_of(name, folder, channels=3, **settings):
    images = Split(torch.rand(28, channels, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(28) % 4)
    defense = defenses[name].create("medium", **briefly(name, folder, **settings))
    return Trainer(defense, Task(channels, 8, 8, 4), images, folder.with_name("training"), CPU)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_network_starts_as_timms_on_enlarged_patches(channels, tmp_path):
    theirs, trainer = published(tmp_path / "vit"), trainer_of("fat", tmp_path / "vit", channels)
    trainer.defense.load_pretrained(trainer.model)
    x = torch.rand(5, channels, 8, 8)
    enlarge = partial(functional.interpolate, size=16, mode="bilinear")
    enlarged = torch.cat([torch.cat([enlarge(part) for part in row.chunk(2, 3)], 3) for row in x.chunk(2, 2)], 2)
    normalised = (enlarged - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    for norm in (module for module in theirs.modules() if isinstance(module, torch.nn.LayerNorm)):
        norm.eps = 1e-5  # torch's default, which our layers keep; timm's is 1e-6
    expected = theirs.forward_features(normalised)[:, 0]
    torch.testing.assert_close(trainer.model.features(x), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", BASELINES)
def test_each_baseline_trains_from_those_weights_at_a_rising_radius(name, tmp_path):
    theirs, gentle = published(tmp_path / "vit"), {"subspace_lr": 0.01} if name == "sub_at" else {}
    trainer = trainer_of(name, tmp_path / "vit", eps_warmup=1, **gentle)
    stage, seen = trainer.stages[0 if name == "sub_at" else -1], []
    batch = replace(trainer.batch(stage, torch.arange(4), 0, 1), progress=0.25)
    with trainer.model.normalize.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0])):
        stage.loss(batch)
    assert (seen[-1] - batch.x).abs().max().item() == pytest.approx(2 / 255, abs=1e-6)
    weights = trainer.train().blocks[1].mlp[1].weight
    assert 0 < (weights - theirs.blocks[1].mlp.fc1.weight).abs().max() < 0.01


def test_pgd_at_adapts_on_clean_images_first_and_only_after_a_warm_start(tmp_path):
    published(tmp_path / "vit")
    trainer, seen = trainer_of("pgd_at", tmp_path / "vit", adapt_epochs=3, eps_warmup=0), []
    assert [(stage.name, stage.epochs) for stage in trainer.stages] == [("adaptation", 3), ("train", 2)]
    batch = trainer.batch(trainer.stages[0], torch.arange(4), 0, 1)
    with trainer.model.normalize.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0])):
        trainer.stages[0].loss(batch)
    assert [torch.equal(x, batch.x) for x in seen] == [True]
    for settings in ({"adapt_epochs": 0}, {"pretrained": ""}):
        assert [stage.name for stage in trainer_of("pgd_at", tmp_path / "vit", **settings).stages] == ["train"]


def test_the_encoders_part_only_in_pre_training_and_the_history_has_the_evidence(tmp_path):
    published(tmp_path / "vit")
    distances = []
    for rate in (1e-12, 1e-1):
        shutil.rmtree(tmp_path / "training", ignore_errors=True)
        trainer = trainer_of("mae_ens", tmp_path / "vit", pretrain_lr=rate)
        trainer.train()
        last = {entry["stage"]: entry for entry in trainer.position.history}
        assert list(last) == ["guide", "detector", "adaptation", "pre-training", "fine-tuning"]
        assert last["pre-training"].keys() & last["fine-tuning"].keys() >= {"adversarial_accuracy", "p_on_clean"}
        distances.append(last["fine-tuning"]["encoder_distance"])
    assert distances[0] < 1e-4 < 1e-2 < distances[1]


def test_the_encoders_can_start_from_a_trained_defense_and_reach_pre_training_unchanged(tmp_path):
    published(tmp_path / "vit")
    robust = trainer_of("fat", tmp_path / "vit").train()
    write_weights(tmp_path / "fat.safetensors", robust, {})
    x, everything = torch.rand(5, 3, 8, 8), torch.arange(4).expand(5, 4)
    expected = robust.blocks(robust._tokens(x))[:, 1:]
    for adapts in (False, True):
        shutil.rmtree(tmp_path / "training")
        model = trainer_of("mae_ens", tmp_path / "fat.safetensors", pretrain_lr=1e-12, adapt_encoder=adapts).train()
        for encoder in (model.clean_encoder, model.adversarial_encoder):
            tokens = encoder(model.patches(model.normalize(x)), everything)
            assert torch.allclose(tokens, expected, atol=1e-5) != adapts
    for other in ({"encoder_depth": 3}, {"heads": 2}, {"channels": 1}):
        shutil.rmtree(tmp_path / "training", ignore_errors=True)
        with pytest.raises(UserError, match="not a ViT of this network's sizes"):
            trainer_of("mae_ens", tmp_path / "fat.safetensors", **other).train()


def test_a_variant_that_shares_pre_training_equals_its_own_training(tmp_path):
    published(tmp_path / "vit")
    data, usual = open_dataset("fashion-mini"), briefly("mae_ens", tmp_path / "vit")
    recipe = recipe_for("mae_ens", data, "medium", usual | {"mask_ratio": 0.25, "fusion": "average"})
    alone = recipe.trainer(CPU).train().state_dict()
    shutil.rmtree(tmp_path / "cache")
    recipe = replace(recipe, test_accuracy=lambda _: {})
    shared = sharing_stages(recipe, defenses["mae_ens"].create("medium")).trainer(CPU).train().state_dict()
    torch.testing.assert_close(shared, alone, rtol=0, atol=0)


def test_the_key_has_the_weights_but_not_their_place(tmp_path):
    def key(folder):
        return recipe_for("fat", data, "medium", {"pretrained": tmp_path / folder}).key

    data = open_dataset("fashion-mini")
    published(tmp_path / "vit")
    shutil.copytree(tmp_path / "vit", tmp_path / "copy")
    assert key("vit") == key("copy") != recipe_for("fat", data, "medium", {}).key
    published(tmp_path / "copy")
    assert key("vit") != key("copy")


def test_trained_weights_load_without_their_source(tmp_path):
    published(tmp_path / "vit")
    (record,) = rvbench.train("fat", profile="medium", settings=briefly("fat", tmp_path / "vit"))
    hashed = read_vit(str(tmp_path / "vit")).hash
    shutil.rmtree(tmp_path / "vit")
    assert recipes.load(tmp_path / record["weights"]).defense.pretrained_hash == hashed


def test_short_epochs_go_through_all_images_before_they_repeat_one(tmp_path):
    trainer, seen = trainer_of("fat", tmp_path / "vit", pretrained="", epochs=6), []
    make_batch = trainer.batch
    trainer.batch = lambda stage, rows, *place: seen.extend(rows.tolist()) or make_batch(stage, rows, *place)
    trainer.train()
    assert sorted(seen[:24]) == sorted(seen[24:]) == list(range(24)) and seen[:24] != seen[24:]


@pytest.mark.parametrize("sizes", [{"depth": 3}, {"embed_dim": 32}, {"init_values": 0.1}, {"reg_tokens": 1}])
def test_another_architecture_is_refused(sizes, tmp_path):
    published(tmp_path / "vit", **sizes)
    with pytest.raises(UserError, match="not a plain ViT of 2 layers of width 64"):
        trainer_of("fat", tmp_path / "vit").train()


@pytest.mark.parametrize(
    ("sizes", "rows"), [({"img_size": 48, "no_embed_class": True}, 9), ({"img_size": (32, 48)}, 7)]
)
def test_positions_in_another_layout_are_refused(sizes, rows, tmp_path):
    published(tmp_path / "vit", **sizes)
    with pytest.raises(UserError, match=f"has {rows} position embeddings"):
        trainer_of("fat", tmp_path / "vit").train()


def test_weights_that_are_missing_damaged_or_changed_are_refused(tmp_path):
    train = "train", "--defense", "fat", "--profile", "medium"
    assert "offline" in refusal(*train) and "a folder with its config.json" in refusal(*train, "--set", "pretrained=.")
    assert "from scratch with --set pretrained=" in refusal(*train, "--set", "arch=resnet8")
    published(tmp_path / "vit")
    assert "have the hash" in refusal(*train, "--set", "pretrained=vit", "--set", "pretrained_hash=0")
    (tmp_path / "vit/model.safetensors").write_bytes(b"cut")
    assert "Cannot read the pretrained ViT vit" in refusal(*train, "--set", "pretrained=vit")


def test_attention_in_bfloat16_is_that_in_float32():
    attention, tokens, bias = Attention(16, 2), 2 * torch.randn(3, 5, 16), 3 * torch.randn(3, 2, 5, 5)
    for each in (None, bias):
        with torch.autocast("cpu", torch.bfloat16):
            found = attention(tokens, each)
        torch.testing.assert_close(found.float(), attention(tokens, each), atol=0.03, rtol=0)
