"""A user's own model, in every form. It is linear with two classes, so FGSM's figure has a closed form."""

import argparse
import copy
import json
import sys
from pathlib import Path
from types import ModuleType

import cloudpickle
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import rvbench
from helpers import Linear, cli, cli_json, linear_problem, refusal
from rvbench.core.errors import UserError
from rvbench.core.model import Ensemble, Guarded
from rvbench.models.loading import load_model
from rvbench.models.normalization import Normalize, normalized
from rvbench.models.weights import load_strictly

MODEL, X, Y = linear_problem(2)
STATE = {"fc.weight": MODEL.weight.detach(), "fc.bias": -0.5 * MODEL.weight.detach().sum(1)}
EXACT = MODEL.exactly_robust(X, Y, 0.02).double().mean().item()
RUN = ("run", "--dataset", "set.npz", "--attack", "fgsm", "--eps", "0.02")
LOW = "--allow-low-accuracy"

NET = """
from torch import nn
from layers import head

class Net(nn.Module):
    def __init__(self, classes=2, **options):
        super().__init__()
        self.fc, self.options = head(classes), options

    def forward(self, x):
        return self.fc(x.flatten(1))

def build(classes=2, tag: str = ""):
    return Net(classes, tag=tag)

def sized(width):
    return Net()

def both():
    return Net(), None

def broken():
    return Net().fc.wieght

ready = Net()
"""
SEEDED_LAYERS = "import torch\ndef head(classes):\n    torch.manual_seed(0)\n    return torch.nn.Linear(36, classes)"


def write(file, text):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(text)


@pytest.fixture(autouse=True)
def project(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("net.py", NET)
    write("layers.py", "from torch import nn\ndef head(classes): return nn.Linear(36, classes)")
    np.savez("set.npz", x=X.numpy(), y=Y.numpy())
    torch.save(STATE, "net.pt")


def figures(*arguments):
    [record] = cli_json(*RUN, *arguments)
    return record["clean_accuracy"], record["robust_accuracy"], [warning["code"] for warning in record["warnings"]]


def prefixed(prefix):
    return {prefix + key: value for key, value in STATE.items()}


class Trap:
    """Unpickling it makes a file."""

    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize("spec", ["net.py:build", "net.py:Net", "net.py:ready", "net:build", "./net.py:build"])
def test_every_way_to_name_a_model_gives_the_exact_figure(spec):
    assert 0.2 < EXACT < 0.9
    assert figures("--model", spec, "--weights", "net.pt") == (1, EXACT, [])


def test_two_projects_each_get_their_own_siblings():
    write("layers.py", SEEDED_LAYERS)
    for folder, classes in (("a", 3), ("b", 4)):
        write(f"{folder}/net.py", NET)
        write(f"{folder}/layers.py", SEEDED_LAYERS.replace("36, classes", f"36, {classes}"))
    write("b/relative.py", NET.replace("from layers", "from .layers"))
    subjects = [load_model(f"{file}.py:build") for file in ("a/net", "b/net", "b/relative", "net", "a/net")]
    assert [subject.model.fc.out_features for subject in subjects] == [3, 4, 4, 2, 3]
    assert [subject.name for subject in subjects[:2]] == ["a/net:build", "b/net:build"]
    for subject in subjects:
        assert sys.modules[type(subject.model).__module__].Net is type(subject.model)


def test_a_module_of_the_working_folder_is_not_replaced_by_a_projects_sibling():
    sys.modules.pop("layers", None)
    write("layers.py", SEEDED_LAYERS), write("a/layers.py", SEEDED_LAYERS.replace("36, classes", "36, 3"))
    write("a/net.py", NET), write("b/net.py", NET)
    assert [load_model(f"{folder}/net.py:build").model.fc.out_features for folder in "ab"] == [3, 2]


def test_a_global_model_behind_a_function_is_in_evaluation_mode_every_time():
    made = "import helpers\nnet = nn.Sequential(nn.Dropout(), helpers.Linear(2))\ndef shared(): return lambda x: net(x)"
    write("net.py", NET + made)
    assert [figures("--model", "net.py:shared") for _ in range(2)] == [(1, EXACT, [])] * 2


def test_a_global_model_does_not_pass_off_a_checkpoint_as_its_own_weights():
    assert figures("--model", "net.py:ready", "--weights", "net.pt") == (1, EXACT, [])
    assert "a checkpoint has replaced" in refusal(*RUN, "--model", "net.py:ready")


def test_arguments_arrive_as_values():
    write("layers.py", SEEDED_LAYERS)
    typed = {
        "a": "3",
        "b": "1e-3",
        "c": "false",
        "d": "None",
        "e": "1,2",
        "f": "relu",
        "g": "8/255",
        "h": "'7'",
        "i": "007",
    }
    values = [3, 0.001, False, None, (1, 2), "relu", 8 / 255, "7", "007"]
    assert list(load_model("net.py:Net", arguments=typed).model.options.values()) == values
    subject = load_model("net.py:build", arguments={"tag": "50", "classes": "5"})
    assert (subject.model.fc.out_features, subject.model.options) == (5, {"tag": "50"})
    assert subject.name == "net:build(classes=5, tag=50)"


def test_untrained_weights_are_refused_unless_they_are_loaded_or_seeded():
    assert "untrained there. Give --weights" in refusal(*RUN, "--model", "net.py:build")
    write("net.py", NET + "\nimport torch\ndef seeded():\n    torch.manual_seed(1)\n    return Net()")
    state = torch.get_rng_state()
    assert torch.equal(*(load_model("net.py:seeded").model.fc.weight for _ in range(2)))
    assert torch.equal(state, torch.get_rng_state())
    loads = (
        "\nimport torch\ndef trained():\n    net = Net()\n    net.load_state_dict(torch.load('net.pt'))\n    return net"
    )
    write("net.py", NET + loads)
    assert figures("--model", "net.py:trained") == (1, EXACT, [])


def test_a_change_of_code_is_not_answered_from_the_store():
    model = ("--model", "net.py:build", "--weights", "net.pt")
    assert [cli_json(*RUN, *model)[0]["cached"] for _ in range(2)] == [False, True]
    write("net.py", NET.replace("x.flatten(1)", "x.flatten(1).detach() + 0 * x.sum()"))
    assert figures(*model) == (1, 1, ["zero_gradients"])


def test_a_module_imported_only_in_forward_is_found_and_its_change_noticed():
    write(
        "models/lazy.py",
        NET.replace("return self.fc(x.flatten(1))", "import late; return late.SIGN * self.fc(x.flatten(1))"),
    )
    for sign, clean in ((1, 1), (-1, 0)):
        write("models/late.py", f"SIGN = {sign}")
        assert figures("--model", "models/lazy.py:build", "--weights", "net.pt", LOW)[0] == clean
        del sys.modules["late"]  # as in a new process


def test_the_callers_modules_and_path_are_left_as_they_were(monkeypatch):
    monkeypatch.setitem(sys.modules, "layers", own := ModuleType("layers"))
    path = list(sys.path)
    assert figures("--model", "net.py:build", "--weights", "net.pt") == (1, EXACT, [])
    assert sys.modules["layers"] is own and sys.path == path


WORSE = {key: -value for key, value in STATE.items()}
PREFIXED = {f"net.{key}": value for key, value in WORSE.items()} | {
    f"ema.module.{key}": value for key, value in STATE.items()
}


@pytest.mark.parametrize(
    ("content", "key", "worse"),
    [
        ({"state_dict": WORSE, "state_dict_ema": STATE}, "state_dict_ema", "state_dict"),
        ({"model": WORSE, "ema": {"decay": 0.9, "module": STATE}}, "ema", "model"),
        ({**WORSE, "best": STATE}, "best", "."),
        ({"model": WORSE, "snapshots": [WORSE, STATE]}, "snapshots.1", "model"),
        ({"student": WORSE, "teacher": STATE}, "teacher", None),
        ([WORSE, STATE], "1", None),
        (PREFIXED, "ema", None),
        ({"state_dict": PREFIXED}, "ema", None),
    ],
)
def test_of_several_state_dicts_one_must_be_chosen(content, key, worse):
    torch.save(content, "both.pt")
    model = "--model", "net.py:build", "--weights"
    message = refusal(*RUN, *model, "both.pt")
    assert "--weights both.pt:" in message
    if worse:
        assert f"both.pt:{worse} or" in message and f"both.pt:{key}" in message
        assert figures(*model, f"both.pt:{worse}", LOW)[0] == 0
    assert figures(*model, f"both.pt:{key}") == (1, EXACT, [])
    assert "no single state dict under 'other'" in refusal(*RUN, *model, "both.pt:other")


def test_a_stored_result_gets_the_name_and_the_warnings_of_the_new_command():
    torch.save({"state_dict": STATE, "acc": 50}, "same.pt"), torch.save(WORSE, "worse.pt")
    records = [
        cli_json(*RUN, "--model", "net.py:build", "--weights", file, LOW)[0]
        for file in ("net.pt", "same.pt", "worse.pt")
    ]
    assert [record["cached"] for record in records] == [False, True, False]
    assert [warning["code"] for warning in records[1]["warnings"]] == ["accuracy_mismatch"]
    names = [record["defense"] for record in records]
    [comparison] = cli_json("compare", *names[1:])
    assert [comparison["first"], comparison["second"], comparison["difference"]] == [*names[1:], EXACT]
    assert [row["other_names"] for row in cli_json("leaderboard")] == [[names[1]], []]
    assert f"{names[0]} = {names[1]}" in cli("leaderboard").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py:build"], "Cannot read absent.py"),
        (["net.py"], "net.py:build"),
        (["net.pt"], "goes after --weights"),
        (["resnet18"], "timm:NAME"),
        (["no_such_package.nets:build"], "No module named 'no_such_package'"),
        (["net.py:biuld"], "Did you mean build"),
        (["net.py:sized"], "--model-arg width=VALUE"),
        (["net.py:build", "--model-arg", "clases=3"], "Did you mean classes"),
        (["net.py:ready", "--model-arg", "classes=3"], "takes no --model-arg"),
        (["net.py:both"], "must return the model"),
        (["net.py:broken"], "no attribute 'wieght' at net.py, line 23"),
        (["typo.py:build"], "typo.py, line 2"),
        (["script.py:build"], "__main__"),
        (["net.py:build", "--mean", "0.5"], "go together"),
        (["net.py:build", "--mean", "0.5", "--std", "0"], "above 0"),
        (["net.py:build", "--mean", "125", "--std", "63"], "Divide them by 255"),
        (["net.py:build", "--mean", "0,0,0", "--std", "1,1"], "3 values"),
        (["net.py:ready", "--mean", "0,0,0", "--std", "1,1,1"], "for 3 channels, but the images have 1"),
        (["timm:resnet18", "--mean", "0.5", "--std", "0.5"], "would double"),
        (["hf:some/model", "--mean", "0.5", "--std", "0.5"], "would double"),
    ],
)
def test_a_mistake_in_naming_the_model_gets_one_message(arguments, message):
    write("typo.py", "import torch\ndef build(:")
    write("script.py", "import sys\nsys.exit(0)")
    assert message in refusal(*RUN, "--model", *arguments)


@pytest.mark.parametrize(
    "content",
    [
        {"state_dict": prefixed("module."), "epoch": 3, "optimizer": {"state": {0: {"momentum": torch.ones(9)}}}},
        {"model": prefixed("_orig_mod."), "args": argparse.Namespace(out=Path("runs"), lr=np.float32(0.1))},
        {"net": prefixed("module._orig_mod."), "history": np.ones(3)},
        {"model": "resnet", "model_state_dict": STATE},
        {"model": {"state_dict": STATE}},
        {"state_dict": prefixed("model.")},
        {"classifier": STATE, "step": torch.tensor(7)},
        {**STATE, "epoch": 3},
        {**prefixed("module."), "n_averaged": torch.tensor(5)},
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoints_as_people_save_them(content, zipped):
    torch.save(content, "saved.pth", _use_new_zipfile_serialization=zipped)
    loaded = load_model("net.py:build", weights=Path("saved.pth")).model.state_dict()
    assert all(torch.equal(loaded[key], value) for key, value in STATE.items())


def test_safetensors_and_files_saved_on_a_gpu(monkeypatch):
    save_file(prefixed("module."), "net.safetensors", {"acc": "99.0"})
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(STATE, "gpu.pt")
    assert b"cuda:3" in Path("gpu.pt").read_bytes()
    for file in ("net.safetensors", "gpu.pt"):
        assert figures("--model", "net.py:build", "--weights", file) == (1, EXACT, [])
    assert load_model("net.py:build", weights=Path("net.safetensors")).recorded_accuracy == 0.99


def test_tied_tensors_and_wrapped_models_load():
    def tied():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    trained, model = tied(), nn.DataParallel(tied())
    save_model(trained, "tied.safetensors")
    load_strictly(model, load_file("tied.safetensors"), Path("tied.safetensors"))
    assert all(map(torch.equal, model.state_dict().values(), trained.state_dict().values()))


@pytest.mark.parametrize(
    ("notes", "accuracy"),
    [
        ({"acc": 91.5}, 0.915),
        ({"best_acc": np.float64(0.75)}, 0.75),
        ({"best_prec1": torch.tensor(50.0)}, 0.5),
        ({"best_acc": 90, "acc": 80}, 0.8),
        ({"best_acc": 0}, None),
        ({"acc": [1, 2]}, None),
    ],
)
def test_the_recorded_accuracy_is_read_and_compared(notes, accuracy):
    torch.save({"net": STATE, **notes}, "saved.pt")
    assert load_model("net.py:build", weights=Path("saved.pt")).recorded_accuracy == accuracy
    far = accuracy is not None and accuracy < 0.85
    assert figures("--model", "net.py:build", "--weights", "saved.pt")[2] == ["accuracy_mismatch"] * far


def cut(saving):
    def make(file):
        saving(file)
        file.write_bytes(file.read_bytes()[:-100])

    return make


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda file: None, "No such file"),
        (Path.touch, "is empty"),
        (lambda file: file.write_text("\n<!DOCTYPE html><html>Quota exceeded</html>"), "HTML page"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00"), "git lfs pull"),
        (lambda file: file.write_text("Entry not found"), "Entry not found"),
        (cut(lambda file: torch.save(STATE, file)), "truncated"),
        (cut(lambda file: torch.save(STATE, file, _use_new_zipfile_serialization=False)), "truncated"),
        (cut(lambda file: save_file(STATE, file)), "truncated"),
        (lambda file: torch.save(nn.Linear(36, 2), file), "whole model"),
        (lambda file: torch.save({"state_dict": STATE, "extra": Trap()}, file), "cannot be read safely"),
        (lambda file: torch.save([STATE], file), "not a state dict"),
        (lambda file: torch.save({"student": STATE, "teacher": STATE}, file), "student, teacher"),
        (lambda file: torch.save({"fc.weight": STATE["fc.weight"]}, file), "Missing from the file: fc.bias"),
        (lambda file: torch.save({**STATE, "head.bias": torch.ones(2)}, file), "Not in the model: head.bias"),
        (lambda file: torch.save({**STATE, "fc.bias": torch.ones(5)}, file), "fc.bias is (5,) in the file but (2,)"),
    ],
)
def test_a_bad_checkpoint_is_named_with_its_cause(make, message):
    make(Path("bad.pt"))
    refused = refusal(*RUN, "--model", "net.py:build", "--weights", "bad.pt")
    assert "bad.pt" in refused and message in refused
    assert not Path("sprung").exists()


def test_mean_and_std_leave_the_radius_in_pixel_space():
    torch.save({"fc.weight": STATE["fc.weight"] * 0.25, "fc.bias": torch.zeros(2)}, "normal.pt")
    model = ("--model", "net.py:build", "--weights", "normal.pt")
    assert figures(*model, "--mean", "0.5", "--std", "0.25") == (1, EXACT, [])
    assert "64 with --mean 0.5" in refusal(*RUN, *model)
    assert figures(*model, "--mean", "0", "--std", "1", LOW)[2] == ["near_chance"]


def test_normalisation_keeps_the_model_contract():
    class Voting(Ensemble):
        randomized = True

        def surrogate(self, x):
            return self.members[0](x)

    class Watchful(Guarded):
        def guarded(self, x):
            return MODEL(x), x.flatten(1)[:, 0]

    inner, normalize, z = Voting([Linear(2, seed=1), Linear(2, seed=2)]), Normalize([0.5], [0.25]), (X - 0.5) / 0.25
    outer = copy.deepcopy(normalized(inner, normalize))
    assert isinstance(outer, Ensemble) and outer.randomized is True and not hasattr(outer, "logit_draws")
    assert torch.equal(outer(X), inner(z)) and torch.equal(outer.combine(outer.member_logits(X)), inner(z))
    assert torch.equal(outer.members[1](X), inner.members[1](z)) and torch.equal(outer.surrogate(X), inner.surrogate(z))
    guarded = normalized(Watchful(), normalize)
    assert isinstance(guarded, Guarded) and torch.equal(guarded.guarded_surrogate(X)[1], z[:, 0, 0, 0])
    both = normalized(type("Both", (Watchful, Voting), {})(inner.members), normalize)
    assert isinstance(both, Guarded) and torch.equal(both.guarded(X)[1], z[:, 0, 0, 0])
    assert isinstance(both, Ensemble) and torch.equal(both.member_logits(X), inner.member_logits(z))
    assert normalize(X.half()).dtype == torch.float16


@pytest.mark.parametrize("spec", ["net.py:build", "net.py:ready"])
def test_transfer_between_a_users_checkpoints(spec):
    weights = [MODEL.weight.detach(), MODEL.weight.detach() + 0.5 * Linear(2, seed=5).weight.detach()]
    for run, weight in enumerate(weights):
        Path(f"run{run}").mkdir()
        torch.save({"fc.weight": weight, "fc.bias": -0.5 * weight.sum(1)}, f"run{run}/best.pt")
    [record] = cli_json("transfer", *RUN[1:], "--model", spec, "--weights", "run0/best.pt", "--weights", "run1/best.pt")
    points = [X + 0.02 * (weight[1 - Y] - weight[Y]).sign().view_as(X) for weight in weights]
    expected = [[(((x.flatten(1) - 0.5) @ w.T).argmax(1) == Y).double().mean().item() for w in weights] for x in points]
    assert record["matrix"] == expected and expected[0][1] != expected[1][0]
    assert record["members"] == [f"{spec.replace('.py', '')}(run{run}/best.pt)" for run in (0, 1)]


@pytest.mark.parametrize(("bar", "status"), [(EXACT, 0), (EXACT + 0.001, 1), (40, 2)])
def test_fail_under(bar, status):
    result = cli(*RUN, "--model", "net.py:build", "--weights", "net.pt", "--fail-under", bar)
    assert result.exit_code == status and (f"{100 * EXACT:.1f}" in result.stdout) == (status < 2)


def export(model, batch=None):
    write("program.py", "import torch\ndef build(): return torch.export.load('net.pt2')")
    program = torch.export.export(model, (X[:5].clone(),), dynamic_shapes=batch and [{0: batch}])
    torch.export.save(program, "net.pt2")
    return program


@pytest.mark.parametrize("batch", [None, torch.export.Dim("batch"), torch.export.Dim("batch", min=4, max=9)])
def test_an_exported_program_takes_any_batch_size(batch):
    program = export(MODEL, batch)
    assert figures("--model", "program.py:build") == (1, EXACT, [])
    for model in (
        program,
        program.module(),
        cloudpickle.loads(cloudpickle.dumps(load_model("program.py:build").model)),
    ):
        assert torch.equal(rvbench.evaluate(model, (X, Y), "fgsm", 0.02).robust, MODEL.exactly_robust(X, Y, 0.02))
    with pytest.raises(UserError, match=r"exported for images of shape \(1, 6, 6\)"):
        rvbench.evaluate(program, (X[:, :, :5], Y), "fgsm")
    with pytest.raises(UserError, match="export the whole model"):
        rvbench.evaluate(nn.Sequential(program.module()), (X, Y), "fgsm")


def test_an_exported_program_moves_between_devices():
    class Shifted(Linear):
        def forward(self, x):
            return super().forward(x + torch.zeros(6, device=x.device))

    export(Shifted(2))
    model = load_model("program.py:build", mean=[0], std=[1]).model
    assert torch.allclose(model(X), MODEL(X), atol=1e-5)
    assert copy.deepcopy(model).to("meta")(X.to("meta")).is_meta


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(1), nn.Dropout()])
def test_a_program_exported_in_training_mode_is_refused(layer):
    model = nn.Sequential(layer, Linear(2))
    export(model.eval())
    assert figures("--model", "program.py:build")[0] == 1
    export(model.train())
    assert "Call model.eval()" in refusal(*RUN, "--model", "program.py:build")


def test_timm_models_normalise_inside():
    timm = pytest.importorskip("timm")
    trained, x = timm.create_model("test_resnet", num_classes=4).eval(), torch.rand(2, 3, 16, 16)
    mean, std = [0.1, 0.2, 0.3], [0.5, 0.25, 0.125]
    config = {"architecture": "test_resnet", "num_classes": 4, "pretrained_cfg": {"mean": mean, "std": std}}
    write("hub/config.json", json.dumps(config))
    save_file(trained.state_dict(), "hub/model.safetensors")
    expected = trained((x - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1))
    labelled = x, torch.zeros(2, dtype=torch.long)
    for model in (trained, lambda x: trained(x)):
        with pytest.raises(UserError, match="mean=0 std=1"):
            rvbench.evaluate(model, labelled, "fgsm", 0)
    for model in (lambda x: trained(x - 0.5), normalized(trained, Normalize([0], [1]))):
        assert not rvbench.evaluate(model, labelled, "fgsm", 0).warnings
    assert torch.equal(load_model("timm:local-dir:hub").model.eval()(x), expected)

    own = load_model("timm:test_resnet", weights=Path("hub/model.safetensors"), arguments={"num_classes": "4"})
    assert torch.equal(own.model.eval()(x), trained((x - 0.5) / 0.5))
    tuned = load_model("timm:local-dir:hub", weights=Path("hub/model.safetensors"), mean=[0.25], std=[2])
    assert torch.equal(tuned.model.eval()(x), trained((x - 0.25) / 2))
    pretrained = "pretrained_cfg_overlay={'file': 'hub/model.safetensors', 'num_classes': 4}"
    other_head = ("--model", "timm:test_resnet", "--model-arg", pretrained, "--model-arg", "num_classes=2")
    assert "no trained classifier head" in refusal(*RUN, *other_head)
    assert "Leave out" in refusal(*RUN, "--model", "timm:test_resnet", "--model-arg", "pretrained=false")
    assert "Did you mean resnet18" in refusal(*RUN, "--model", "timm:resnett18")


@pytest.mark.parametrize("custom_load", [False, True])
def test_a_dry_run_fetches_no_weights_of_timm(custom_load, tmp_path, monkeypatch):
    pytest.importorskip("timm")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    source = {"url": (tmp_path / "net.pt").as_uri(), "hf_hub_id": "", "custom_load": custom_load}
    model = "--model", "timm:test_vit", "--model-arg", f"pretrained_cfg_overlay={source}"
    assert "downloads nothing" in refusal(*RUN, *model, "--dry-run") and not list(Path("torch").rglob("*.pt"))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViTImageProcessor", {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.25, 0.2], "do_resize": False}),
        ("ViTImageProcessor", {"do_normalize": False, "do_rescale": False, "do_resize": False}),
        ("MobileViTImageProcessor", {"do_resize": False, "do_center_crop": False}),  # blue first
    ],
)
def test_transformers_models_see_what_their_processor_would_give(kind, options):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    trained, processor = (
        transformers.ResNetForImageClassification(config).eval(),
        getattr(transformers, kind)(**options),
    )
    for part, folder in ((trained, "hub"), (processor, "hub"), (trained.resnet, "headless"), (processor, "headless")):
        part.save_pretrained(Path(folder).resolve())
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    expected = trained(processor(images=Image.fromarray(pixels), return_tensors="pt")["pixel_values"].float()).logits
    torch.save(trained.state_dict(), "tuned.pt")
    x = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255
    for subject in (load_model("hf:./hub"), load_model("hf:./headless", weights=Path("tuned.pt"))):
        assert torch.allclose(subject.model.eval()(x).logits, expected, rtol=1e-4, atol=1e-5)
        assert rvbench.evaluate(subject.model, (x, expected.argmax(1)), "fgsm", 0).clean_accuracy == 1
    assert "no trained classifier head" in refusal(*RUN, "--model", "hf:./headless")


@pytest.mark.parametrize("saved_as", [torch.bfloat16, torch.float16])
def test_transformers_models_run_in_float32_unless_another_type_is_asked_for(saved_as):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    trained, x = transformers.ResNetForImageClassification(config).eval().to(saved_as), torch.rand(2, 3, 8, 8)
    for part in (trained, transformers.ViTImageProcessor(do_normalize=False, do_resize=False)):
        part.save_pretrained(Path("hub").resolve())
    expected = trained.float()(x).logits
    tuned = {name: tensor + 1e-5 for name, tensor in trained.named_parameters()}  # which half precision would lose
    torch.save(trained.state_dict() | tuned, "tuned.pt")
    torch.testing.assert_close(load_model("hf:./hub").model.eval()(x).logits, expected)
    loaded = load_model("hf:./hub", weights=Path("tuned.pt")).model.model
    torch.testing.assert_close(dict(loaded.named_parameters()), tuned, rtol=0, atol=0)
    halved = load_model("hf:./hub", arguments={"dtype": "bfloat16"}).model
    assert {parameter.dtype for parameter in halved.parameters()} == {torch.bfloat16}
