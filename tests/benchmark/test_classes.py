"""Labels mean what the model's outputs mean, and photos are scaled as the model expects."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import rvbench
from helpers import cli, cli_json, linear_problem, refusal
from rvbench.data.imagenet import imagenet_classes

SHAPE = (3, 4, 4)
NAMES = ["zebra", "ant", "sea lion", "cat"]  # in the order of the outputs
MODEL = ("--model", "helpers:Linear", "--model-arg", "classes=4", "--model-arg", f"shape={SHAPE}")
RUN = ("run", "--attack", "fgsm", "--eps", "0")
IDS = list(imagenet_classes())


def write_set(names, without=(), root="set"):
    """A model, and folders of images that it gets right. Returns also the labels, in the order of the files."""
    model, x, _ = linear_problem(len(names), 24, SHAPE)
    pixels = (x * 255).byte()
    labels = model(pixels / 255).argmax(1).tolist()
    for row, label in enumerate(labels):
        if label not in without:
            Path(root, names[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[row].permute(1, 2, 0).numpy()).save(f"{root}/{names[label]}/{row:02}.png")
    return model


def scored(model, data="set", **options):
    result = rvbench.evaluate(model, data, "fgsm", 0, **options)
    return result.clean_accuracy, [warning.code for warning in result.warnings if "classes" in warning.code]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(NAMES),
        "\ufeff" + "".join(f" {name.title().replace(' ', '_')}\r\n" for name in NAMES) + "\r\n",
        "\n".join(f"n0000000{number} {name}, synonym {number}" for number, name in enumerate(NAMES)),
        json.dumps(NAMES),
        json.dumps({name: NAMES.index(name) for name in sorted(NAMES)}),
        json.dumps({NAMES.index(name): name for name in sorted(NAMES)}),
        json.dumps({number: [f"n0000000{number}", name] for number, name in enumerate(NAMES)}),
        json.dumps({"architectures": ["Net"], "id2label": dict(enumerate(NAMES))}),
        json.dumps({"zebra": 0, "cat": 3.0, "sea lion": 2}),
    ],
)
def test_a_file_of_classes_gives_the_labels(content):
    write_set(NAMES, without=[1])
    Path("classes").write_bytes(content.encode())
    (record,) = cli_json(*RUN, *MODEL, "--dataset", "set", "--classes", "classes")
    assert (record["clean_accuracy"], record["warnings"]) == (1, [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "lists no classes"),
        ("zebra\nant\nsea lions\ncat", "'sea lion', but classes does not. Its nearest name is 'sea lions'"),
        ("name\nzebra\nant\nsea lion\ncat", "5 classes, but .* has 4 outputs"),
        ("zebra\ncat\nsea lion\ncat", "both class 1 and class 3"),
        ('{"zebra": "Zebra"}', "pairs"),
        ('["zebra", ', "not valid JSON"),
    ],
)
def test_a_bad_file_of_classes_is_refused(content, message):
    model = write_set(NAMES, without=[1])
    Path("classes").write_text(content)
    with pytest.raises(rvbench.UserError, match=message):
        scored(model, classes="classes")


def test_too_few_names_get_both_counts_and_the_cure():
    model = write_set(sorted(NAMES), without=[1])
    message = refusal(*RUN, *MODEL, "--dataset", "set")
    assert all(part in message for part in ("3 class names", "4 outputs", "--classes FILE"))
    folder = ImageFolder("set", transforms.ToTensor())
    for data in ("set", folder, DataLoader(Subset(folder, range(len(folder))), 4)):
        for too_few in (None, ["ant", "sea lion", "zebra"]):
            with pytest.raises(rvbench.UserError, match="3 class names"):
                scored(model, data, classes=too_few)
        assert scored(model, data, classes={"ant": 0, "sea lion": 2, "zebra": 3}) == (1, [])
        assert scored(model, data, classes=sorted(NAMES)) == (1, [])


def test_a_model_may_name_its_classes():
    model = write_set(NAMES, without=[1])
    rows = [f"{file},{file.parent.name}" for file in Path("set").glob("*/*")]
    Path("list.csv").write_text("\n".join(["path,label", *rows]))
    model.class_names = NAMES
    for data in ("set", "list.csv", ImageFolder("set", transforms.ToTensor())):
        assert scored(nn.Sequential(model), data) == (1, [])
    with pytest.raises(rvbench.UserError, match="5 outputs"):
        scored(nn.Sequential(model, nn.Linear(4, 5)))
    model.class_names = ["zebra", "ant", "seal", "cat"]
    with pytest.raises(rvbench.UserError, match=r"'sea lion', but the model Linear does not.*classes"):
        scored(model)
    model.class_names = list("wxyz")
    with pytest.raises(rvbench.UserError, match="order of its outputs is unknown"):
        scored(model)
    assert scored(model, classes=NAMES) == (1, [])


def test_numbers_as_names_follow_a_list_that_has_them():
    order = sorted(map(str, range(12)))
    model = write_set(order)
    with pytest.raises(rvbench.UserError, match="in another order"):
        scored(model)
    assert scored(model, classes=order) == (1, [])


def test_a_list_of_classes_settles_a_doubtful_layout():
    model = write_set(NAMES, without=[0, 1, 2])
    Path("set/ant").mkdir()
    assert scored(model, classes=NAMES) == (1, [])


def test_a_named_dataset_follows_the_order_of_the_model():
    model, images = rvbench.load_defense("standard"), {"data": "fashion-mini", "n": 32}
    names = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
    assert scored(lambda x: model(x).flip(1), classes=names[::-1], **images) == scored(model, **images)


@pytest.mark.parametrize("folders", [IDS, [f"{each}_x" for each in IDS]])
def test_wordnet_ids_are_imagenets_classes(folders, monkeypatch):
    model = write_set(folders)
    assert scored(model) == scored(model, classes=list(imagenet_classes().values())) == (1, [])
    shown = []
    monkeypatch.setattr("rvbench.reports.plots.show_examples", lambda _, names, path: shown.extend(names))
    arguments = {"classes": 1000, "shape": SHAPE}
    rvbench.run(model="helpers:Linear", model_args=arguments, dataset="set", attack="fgsm", show="a.png")
    assert shown[:2] == ["tench", "goldfish"]


def test_a_list_of_imagenets_files_gives_those_images_with_imagenets_labels():
    model, files = (
        write_set(IDS, root="imagenet/val"),
        sorted(Path("imagenet/val").glob("*/*"), key=lambda file: file.name),
    )
    Path("ids.txt").write_text("".join(f"{file.parent.name}/{file.name}\n" for file in files[4:]))
    result = rvbench.evaluate(model, "ids.txt", "fgsm", 0, data_dir="imagenet")
    expected = torch.stack([transforms.ToTensor()(Image.open(file)) for file in files[4:]])
    assert result.clean_accuracy == 1 and torch.equal(result.x_adv, expected)


def test_wordnet_ids_stay_sorted_for_a_model_of_just_those():
    assert scored(write_set(IDS[::250])) == (1, [])


def test_every_run_says_once_what_it_read():
    write_set(sorted(NAMES), root="set/val")
    said = cli(*RUN, *MODEL, "--model", "helpers:Linear", "--dataset", "set").stderr
    assert (
        said.count("Read ") == 1 and f"Read 24 test images of 4 classes from the folders in {Path('set/val')}" in said
    )
    Path("list.csv").write_text(f"File,Class\n{next(Path('set').rglob('*.png'))},2")
    assert "of 1 class from the columns 'File' and 'Class'" in cli(*RUN, *MODEL, "--dataset", "list.csv").stderr
    assert "Read 2,000 test images of 10 classes from fashion-mini" in cli("train", "--defense", "standard").stderr


def test_mean_and_std_take_fractions():
    model = write_set(sorted(NAMES))
    (record,) = cli_json(*RUN, *MODEL, "--dataset", "set", "--mean", "51/255", "--std", "1/2,0.5,127.5/255")
    expected = scored(lambda x: model((x - 0.2) / 0.5))
    assert record["clean_accuracy"] == expected[0] < 1 and scored(model, mean="1/5", std=[0.5]) == expected
    assert "a number or a fraction" in refusal(*RUN, *MODEL, "--mean", "1/0", "--std", "1")


def write_photos(names):
    random = np.random.default_rng(0)
    for row, size in enumerate([(40, 61), (77, 45), (33, 33), (50, 52)]):
        Path("set", names[row % len(names)]).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(random.integers(0, 256, (*size, 3), dtype=np.uint8))
        (picture.convert("L") if row == 2 else picture).save(f"set/{names[row % len(names)]}/{row}.png")
    return [Image.open(file).convert("RGB") for file in sorted(Path("set").glob("*/*"))]


def examples(model, *flags):
    cli_json(*RUN, "--model", model, "--dataset", "set", "--save-adv", "adv.npz", *flags)
    with np.load("adv.npz") as saved:
        return torch.from_numpy(saved["x"]), saved["y"].tolist()


def save_timm(timm, folder, **config):
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32), **config})
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return model


@pytest.mark.parametrize("config", [{"crop_pct": 0.8}, {"crop_mode": "squash", "interpolation": "nearest"}])
def test_a_timm_model_gets_its_own_preprocessing(config):
    timm = pytest.importorskip("timm")
    photos, model = write_photos([IDS[5], IDS[900]]), save_timm(timm, "hub", **config)
    steps = timm.data.create_transform(**timm.data.resolve_model_data_config(model), normalize=False)
    x, y = examples("timm:local-dir:hub")
    assert torch.equal(x, torch.stack(list(map(steps, photos))) / 255) and y == [5, 5, 900, 900]
    half = {"mean": 0.5, "std": 0.5}
    assert torch.equal(rvbench.evaluate(nn.Sequential(model), "set", "fgsm", 0, resize="model", **half).x_adv, x)


@pytest.mark.parametrize(
    ("name", "size", "sides"),
    [("test_vit", 32, (32, 32)), ("test_vit", (32, 48), (32, 48)), ("test_coatnet", 64, (64, 64))],
)
def test_a_timm_model_gets_photos_of_the_size_that_it_was_built_for(name, size, sides):
    timm = pytest.importorskip("timm")
    photos, model = write_photos(IDS[:2]), timm.create_model(name, img_size=size)
    torch.save(model.state_dict(), "tuned.pt")
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, *sides)}
    expected = torch.stack(list(map(timm.data.create_transform(**config, normalize=False), photos))) / 255
    x, _ = examples(f"timm:{name}", "--weights", "tuned.pt", "--model-arg", f"img_size={size}")
    assert torch.equal(x, expected)
    if name == "test_vit":
        assert torch.equal(rvbench.evaluate(model, "set", "fgsm", 0, mean=0.5, std=0.5).x_adv, expected)


def test_each_model_has_its_own_preprocessing_unless_they_share_examples():
    timm = pytest.importorskip("timm")
    write_photos(IDS[:2]), save_timm(timm, "a"), save_timm(timm, "b", input_size=(3, 24, 24))
    both = ("--model", "timm:local-dir:a", "--model", "timm:local-dir:b", "--dataset", "set", "--allow-low-accuracy")
    assert [record["dataset"] for record in cli_json(*RUN, *both)] == [
        f"set at the model's {side}" for side in (32, 24)
    ]
    assert "need the same images" in refusal("transfer", *both)
    assert "need the same images" in refusal(*RUN, *both[2:], "--source", both[1])
    assert "is neither" in refusal(*RUN, *MODEL, "--dataset", "set", "--resize", "model")
    assert "is for --model" in refusal(*RUN, "--defense", "standard", "--dataset", "set", "--resize", "model")


def test_a_transformers_model_gets_its_own_preprocessing_and_classes():
    transformers = pytest.importorskip("transformers")
    photos = write_photos(["cat", "zebra"])
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
    config = transformers.ResNetConfig(id2label=dict(enumerate(NAMES)), **sizes)
    transformers.ResNetForImageClassification(config).save_pretrained("hub")
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, resample=3)
    processor.save_pretrained("hub")
    x, y = examples("hf:./hub")
    expected = processor(images=photos, do_normalize=False, return_tensors="pt")["pixel_values"]
    assert torch.allclose(x, expected, atol=1e-6) and y == [3, 3, 0, 0]


STAND_IN = {
    "model_zoo.py": """
from enum import Enum
Data = Enum("Data", {"a": "cifar10", "b": "cifar100", "c": "imagenet"})
Threat = Enum("Threat", {"a": "Linf", "b": "L2"})
ours, others = {"Ours": {"gdrive_id": "1a"}}, {"Timm": {"gdrive_id": None}, "Standard": {"gdrive_id": ""}}
model_dicts = {Data.a: {Threat.a: ours | others, Threat.b: ours}, Data.b: {Threat.a: ours}, Data.c: {Threat.a: ours}}
""",
    "utils.py": f"""
import pathlib, torch
from helpers import Linear
def load_model(name, model_dir, dataset, threat_model):
    if name != "Ours":
        torch.hub.load_state_dict_from_url(pathlib.Path("published.pt").resolve().as_uri())
    return Linear(4, {SHAPE}, seed=int(threat_model == "L2"))
""",
    "data.py": """
from torchvision import transforms
def get_preprocessing(*_):
    return transforms.Compose([transforms.Resize(4), transforms.ToTensor()])
""",
    "../robustbench-1.dist-info/METADATA": """Name: robustbench

### CIFAR-10
#### Linf, eps=8/255
| <sub>**Ours**</sub> | <sub>80.10%</sub> | <sub>40.20%</sub> |
#### L2, eps=0.5
| <sub>**Ours**</sub> | <sub>90.30%</sub> | <sub>70.40%</sub> |
### ImageNet
#### Linf, eps=4/255
| <sub>**Ours**</sub> | <sub>60.50%</sub> | <sub>30.60%</sub> |
""",
}


@pytest.fixture
def robustbench(tmp_path, monkeypatch):
    for name, content in STAND_IN.items():
        (file := (tmp_path / "site/robustbench" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content)
    (tmp_path / "site/robustbench/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    for module in ("", ".model_zoo", ".utils", ".data"):
        monkeypatch.setitem(sys.modules, f"robustbench{module}", None)  # so that the stand-in is gone afterwards
        del sys.modules[f"robustbench{module}"]


@pytest.mark.parametrize("name", ["Timm", "Standard"])
def test_a_dry_run_finds_the_zoos_weights_in_torchs_cache_and_fetches_none(name, robustbench, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    torch.save(write_set(sorted(NAMES)).state_dict(), "published.pt")
    run = (*RUN, "--dataset", "set", "--model", f"robustbench:{name}")
    assert "downloads nothing" in refusal(*run, "--dry-run") and not list(Path("torch").rglob("*.pt"))
    assert cli(*run).exit_code == 0
    assert [job["defense"] for job in cli_json(*run, "--dry-run")] == [f"robustbench:{name}(cifar10, Linf)"]


def test_a_model_of_robustbench_comes_with_its_published_figures(robustbench):
    write_set(sorted(NAMES))
    run = (*RUN, "--dataset", "set", "--model", "robustbench:Ours")
    assert "cifar10 in Linf, cifar10 in L2, cifar100 in Linf" in refusal(*run)
    run += ("--model-arg", "dataset=cifar10")
    (linf,), (l2,) = cli_json(*run), cli_json(*run, "--norm", "l2")
    assert linf["clean_accuracy"] == 1 > l2["clean_accuracy"]
    assert "90.30% clean and 70.40% best known robust" in l2["notes"][-1]["message"]
    assert "80.10% clean and 40.20% best known robust" in cli(*run).stdout
    assert "downloads nothing" in refusal(*run, "--dry-run")
    assert "Did you mean Ours" in refusal(*RUN, "--model", "robustbench:ours")


def test_the_zoos_figures_on_imagenet_say_how_to_get_their_images(robustbench):
    write_set(sorted(NAMES))
    (record,) = cli_json(*RUN, "--dataset", "set", "--model", "robustbench:Ours", "--model-arg", "dataset=imagenet")
    note = record["notes"][-1]["message"]
    assert all(part in note for part in ("60.50% clean", "its own list of 5,000", "imagenet_test_image_ids.txt"))
