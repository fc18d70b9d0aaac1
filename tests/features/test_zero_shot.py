"""Tiny random CLIP and SigLIP models, whose verdicts transformers itself gives."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.modules.module import register_module_forward_pre_hook

import rvbench
from helpers import cli_json, refusal
from rvbench.data.imagenet import imagenet_classes

transformers = pytest.importorskip("transformers")

CLASSES = ["cat", "dog", "sea_lion"]
WORDS = ["<pad>", "<unk>", "a", "photo", "sketch", "of", ".", "cat", "dog", "sea", "lion", "<end>"]


@pytest.fixture(params=["CLIP", "Siglip"])
def published(request):
    """Saved in ./hub. Returns the model and a function from a model and pictures to its logits."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    family, words = request.param, Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 11)])
    inputs = ["input_ids", "attention_mask"] if family == "CLIP" else ["input_ids"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", model_input_names=inputs
    )
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = size | {"vocab_size": 12, "max_position_embeddings": 10, "eos_token_id": 11, "bos_token_id": 1}
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=size | {"image_size": 8, "patch_size": 4}
    )
    model, square = getattr(transformers, f"{family}Model")(config).eval(), {"height": 8, "width": 8}
    if family == "CLIP":  # its embeddings are centred, or it would give every image the same answer
        model.vision_model.post_layernorm.bias.data -= model.vision_model(torch.randn(64, 3, 8, 8)).pooler_output.mean(
            0
        )
    scaling = {"size": {"shortest_edge": 8}, "crop_size": square} if family == "CLIP" else {"size": square}
    processor = getattr(transformers, f"{family}ImageProcessor")(**scaling)
    for part in (model, tokenizer, processor):
        part.save_pretrained(Path("hub").resolve())

    @torch.no_grad()
    def logits(model, pictures, prompt="a photo of a {}."):
        texts = [prompt.format(name.replace("_", " ")) for name in CLASSES]
        tokens = tokenizer(texts, padding="max_length", max_length=10, return_tensors="pt")
        return model(**tokens, **processor(images=pictures, return_tensors="pt")).logits_per_image

    return model, logits


def labelled_photos(logits_of):
    """In ./photos, each in the folder of the class that `logits_of` gives it. None is near a boundary."""
    colours = np.random.default_rng(0).integers(0, 256, (200, 2, 2, 3), dtype=np.uint8)
    pictures = [Image.fromarray(each).resize((20, 14)) for each in colours]
    top = logits_of(pictures).topk(2)
    clear = top.values[:, 0] - top.values[:, 1] > 1e-3
    assert len(top.indices[clear, 0].unique()) > 1
    Path("classes.txt").write_text("\n".join(CLASSES))
    for label, name in enumerate(CLASSES):
        for row in (clear & (top.indices[:, 0] == label)).nonzero().flatten()[:8].tolist():
            Path("photos", name).mkdir(parents=True, exist_ok=True)
            pictures[row].save(f"photos/{name}/{row}.png")


def clean(*flags):
    given = "--model", "hf:./hub", "--dataset", "photos", "--classes", "classes.txt", "--attack", "fgsm", "--eps", 0
    return cli_json("run", *given, *flags)[0]["clean_accuracy"]


def test_verdicts_are_those_of_transformers_and_can_be_attacked(published):
    model, logits = published
    labelled_photos(lambda pictures: logits(model, pictures, "sketch of {}"))
    assert clean("--prompt", "sketch of {}") == 1 > clean()
    given = {"model": "hf:./hub", "dataset": "photos", "classes": CLASSES, "prompt": ["sketch of {}"] * 2}
    (record,) = rvbench.run(**given, attack="pgd", eps=0.3, allow_low_accuracy=True, results="store")
    assert record["clean_accuracy"] == 1 and record["robust_accuracy"] < 0.5
    assert rvbench.run(**given, attack="pgd", eps=0.3, allow_low_accuracy=True, results="store")[0]["cached"]


def in_open_clips_names(model):
    tower, layer = model.vision_model, model.vision_model.encoder.layers[0]
    block = {"ln_1": layer.layer_norm1, "ln_2": layer.layer_norm2, "attn.out_proj": layer.self_attn.out_proj}
    block |= {"mlp.c_fc": layer.mlp.fc1, "mlp.c_proj": layer.mlp.fc2}
    parts = {"conv1": tower.embeddings.patch_embedding, "ln_pre": tower.pre_layrnorm, "ln_post": tower.post_layernorm}
    parts |= {f"transformer.resblocks.0.{name}": part for name, part in block.items()}
    state = {f"{name}.{key}": value for name, part in parts.items() for key, value in part.state_dict().items()}
    for key in ("weight", "bias"):
        joined = torch.cat([getattr(getattr(layer.self_attn, f"{role}_proj"), key) for role in "qkv"])
        state[f"transformer.resblocks.0.attn.in_proj_{key}"] = joined
    state |= {"proj": model.visual_projection.weight.T, "class_embedding": tower.embeddings.class_embedding}
    return state | {"positional_embedding": tower.embeddings.position_embedding.weight}


def test_weights_replace_the_vision_tower(published):
    model, logits = published
    tuned = copy.deepcopy(model)
    for weights in tuned.vision_model.parameters():
        weights.data += 0.3 * torch.randn_like(weights) * (weights.ndim > 1)
    labelled_photos(lambda pictures: logits(tuned, pictures))
    tower = tuned.vision_model.state_dict()
    forms = [tuned.state_dict(), tower, {f"vision_model.{name}": value for name, value in tower.items()}]
    assert clean() < 1
    for state in forms + ([in_open_clips_names(tuned)] if hasattr(tuned, "visual_projection") else []):
        torch.save(state, "tuned.pt")
        assert clean("--weights", "tuned.pt") == 1


def test_imagenets_names_differ_in_more_than_case():
    assert len({name.lower() for name in imagenet_classes().values()}) == 1000


@pytest.mark.parametrize("published", ["CLIP"], indirect=True)
def test_a_named_dataset_in_files_and_its_saved_examples_keep_their_size(published):
    root = Path("tiny-imagenet-200")
    (root / "val").mkdir(parents=True)
    (root / "wnids.txt").write_text("\n".join(CLASSES))
    (root / "val/val_annotations.txt").write_text("".join(f"{name}.JPEG\t{name}\n" for name in CLASSES))
    for name, colour in zip(CLASSES, ("red", "green", "blue"), strict=True):
        Image.new("RGB", (64, 64), colour).save(root / f"val/{name}.JPEG")
    given = {"model": "hf:./hub", "attack": "fgsm", "allow_low_accuracy": True}
    rvbench.run(**given, dataset="tiny-imagenet", data_dir=".", eps="1/255", eight_bit=True, save_adv="examples")
    rvbench.run(**given, dataset="examples", classes=CLASSES, eps=0, save_adv="again.npz")
    assert np.load("again.npz")["x"].shape == (3, 3, 64, 64)


@pytest.mark.parametrize("published", ["CLIP"], indirect=True)
def test_a_batch_is_sized_for_the_images_inside_the_model(published):
    config = published[0].config
    config.vision_config.image_size, config.vision_config.patch_size = 224, 112
    transformers.CLIPModel(config).save_pretrained(Path("hub").resolve())
    sizes = []
    with register_module_forward_pre_hook(
        lambda _, inputs: sizes.extend(len(x) for x in inputs if getattr(x, "ndim", 0) == 4)
    ):
        data = torch.rand(10, 3, 4, 4), torch.arange(10) % 3
        rvbench.run(model="hf:./hub", dataset=data, attack="fgsm", classes=CLASSES, allow_low_accuracy=True)
    assert max(sizes) == 5


@pytest.mark.parametrize("published", ["CLIP"], indirect=True)
def test_arrays_keep_their_size_and_what_is_unclear_is_refused(published):
    np.savez("grey.npz", x=np.random.default_rng(0).random((6, 1, 5, 5), np.float32), y=np.arange(6) % 3)
    run = "run", "--model", "hf:./hub", "--dataset", "grey.npz", "--attack", "fgsm", "--allow-low-accuracy"
    assert "--classes" in refusal(*run)
    Path("classes.txt").write_text("\n".join(CLASSES))
    cli_json(*run, "--classes", "classes.txt", "--save-adv", "adv.npz")
    assert np.load("adv.npz")["x"].shape == (6, 1, 5, 5)
    assert "{}" in refusal(*run, "--classes", "classes.txt", "--prompt", "a photo")
    assert "10 tokens" in refusal(*run, "--classes", "classes.txt", "--prompt", "a " * 10 + "{}")
    Path("classes.txt").write_text("cat\nyak\ngnu")  # two words that the model does not know
    assert "1 and 2" in refusal(*run, "--classes", "classes.txt")
    assert "hf:NAME" in refusal("run", "--defense", "standard", "--prompt", "a {}")
