"""What every registered detector must do."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from sklearn.metrics import roc_auc_score

import rvbench
from rvbench.attacks.pgd import PGD
from rvbench.core.errors import UserError
from rvbench.core.fingerprint import tensor_digest
from rvbench.core.method import PROFILES
from rvbench.core.seeds import seeded
from rvbench.core.target import Target
from rvbench.core.threat import Threat
from rvbench.data import open_dataset
from rvbench.defenses import recipes, weight_files
from rvbench.defenses.detectors import Detector, detectors
from rvbench.defenses.detectors.base import Scorer, TrainedDetector, threshold_rank
from rvbench.defenses.detectors.fitting import DetectorRecipe
from rvbench.defenses.networks import network
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split, hold_out

CPU = torch.device("cpu")

each_detector = pytest.mark.parametrize("name", detectors.names())


@cache
def fitted(name):
    """At the `quick` profile; those that train must find their shipped weights."""
    shipped = issubclass(detectors[name], TrainedDetector)
    return rvbench.load_detector(name, no_train=shipped, settings={"nic.train_size": 3000} if name == "nic" else {})


@cache
def images():
    return open_dataset("fashion-mini", None).test[:600]


@cache
def successful_pgd(eps):
    (x, y), model = (tensor[:100] for tensor in images()), rvbench.load_defense("standard")
    with seeded("pgd"):
        points = PGD(steps=10)(Target(model), x, y, Threat("linf", eps))
    return points[(model(x).argmax(1) == y) & (model(points).argmax(1) != y)]


def area(positives, negatives):
    return roc_auc_score([1] * len(positives) + [0] * len(negatives), torch.cat([positives, negatives]))


@each_detector
@torch.no_grad()
def test_tells_attacks_from_clean_images_but_not_clean_images_from_each_other(name):
    guard = fitted(name)
    clean, other = guard.score(images()[0][:300]), guard.score(images()[0][300:])
    assert 0.43 < area(other, clean) < 0.57
    assert 0.02 < (torch.cat([clean, other]) > guard.threshold).float().mean() < 0.09
    assert area(guard.score(successful_pgd(8 / 255)), clean) > 0.62
    assert area(guard.score(successful_pgd(0.1)), clean) > 0.75


@each_detector
def test_leaves_the_logits_alone_and_declares_its_randomness(name):
    guard, x = fitted(name), images()[0][:16]
    (logits, alarm), (_, again) = guard.guarded(x), guard.guarded(x)
    assert torch.equal(logits, rvbench.load_defense("standard")(x)) and torch.equal(guard(x), logits)
    assert torch.equal(alarm, again) != guard.randomized
    assert 0.2 < alarm.std() < 5


@each_detector
def test_steps_against_the_surrogate_quiet_the_real_alarm(name):
    guard, start = fitted(name), successful_pgd(0.1)[:32]
    points = start
    for _ in range(4):
        points = points.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(guard.guarded_surrogate(points)[1].sum(), points)
        points = (points - gradient.sign() / 255).clamp(0, 1)
    with torch.no_grad():
        assert (guard.guarded(points)[1] < guard.guarded(start)[1]).float().mean() > 0.75


@each_detector
@pytest.mark.parametrize("profile", PROFILES)
def test_builds_at_each_profile(name, profile):
    task = Task(3, 32, 32, 10)
    assert isinstance(detectors[name].create(profile).scorer(task, network("resnet8", task).eval()), Scorer)


def tiny_recipe(name, detector, arch="resnet_mini"):
    """Dark and bright 8 x 8 images, and a network whose bias is set so that it predicts both classes."""
    task, generator = Task(1, 8, 8, 2), torch.Generator().manual_seed(0)
    y = torch.arange(150) % 2
    data = Split(0.5 * torch.rand(150, 1, 8, 8, generator=generator) + 0.5 * y.view(-1, 1, 1, 1), y)
    with seeded("tiny"):
        classifier = network(arch, task).eval().requires_grad_(False)
    list(classifier.parameters())[-1].sub_(classifier(data.x).mean(0))
    origin = {"task": task, "training_digest": "", "dataset": "tiny", "profile": "quick", "unseen": 1000}
    return DetectorRecipe(name=name, detector=detector, classifier=classifier, training_images=lambda: data, **origin)


def briefly(name, **settings):
    epochs = {setting: 1 for setting in detectors[name].setting_names() if setting.endswith("epochs")}
    return detectors[name].create("quick", **epochs, **settings)


@each_detector
@pytest.mark.parametrize("arch", ["resnet_mini", "vit_mini"])
def test_the_same_seed_gives_the_same_fit_and_leaves_the_classifier_alone(name, arch):
    recipe = tiny_recipe(name, briefly(name), arch)
    before, state = tensor_digest(recipe.classifier.state_dict().values()), torch.get_rng_state()
    first, second = (recipes.obtain(recipe, CPU, retrain=True).scorer.state_dict().values() for _ in range(2))
    assert tensor_digest(first) == tensor_digest(second)
    assert tensor_digest(recipe.classifier.state_dict().values()) == before
    assert torch.equal(torch.get_rng_state(), state)


@each_detector
def test_the_key_covers_the_classifier_if_it_is_read_and_never_the_rate(name):
    recipe = tiny_recipe(name, briefly(name))
    assert replace(recipe, detector=briefly(name, false_positive_rate=0.1)).key == recipe.key
    assert replace(recipe, detector=briefly(name, train_seed=1)).key != recipe.key
    assert (tiny_recipe(name, briefly(name), "resnet8").key != recipe.key) == recipe.detector.reads_classifier


def test_the_guided_detectors_own_threshold_is_even_odds_on_the_same_weights():
    guard, x = rvbench.load_detector("mae_det", no_train=True, settings={"threshold": "own"}), successful_pgd(4 / 255)
    p_clean = guard.scorer.detector(x, guard.scorer.guide).softmax(1)[:, 0]
    assert torch.equal(guard.guarded(x)[1] > 0, p_clean < 0.5)
    assert not torch.equal(fitted("mae_det").guarded(x)[1] > 0, p_clean < 0.5)


class Brightness(Detector):
    def scorer(self, task, classifier):
        return BrightnessScorer()

    def fit(self, scorer, classifier, images):
        scorer.seen = images[:][0].mean((1, 2, 3))


class BrightnessScorer(Scorer):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.empty(0))

    def forward(self, classifier, x):
        return classifier(x), x.mean((1, 2, 3))


def test_the_threshold_comes_from_images_that_neither_fit_nor_classifier_has_seen():
    recipe = replace(tiny_recipe("brightness", Brightness(false_positive_rate=0.1)), unseen=29)
    guard = recipes.obtain(recipe, CPU)
    training, held_out = hold_out(recipe.training_images(), 1000)
    assert torch.equal(guard.scorer.seen, training.x.mean((1, 2, 3)))
    assert torch.equal(guard.scorer.clean_scores, held_out.x[:29].mean((1, 2, 3)).sort().values)
    assert (guard.guarded(held_out.x[:29])[1] >= 0).sum() == 3


def test_a_fit_is_cached_refused_under_no_train_and_not_mistaken_for_a_defense():
    recipe = tiny_recipe("brightness", Brightness())
    with pytest.raises(UserError, match="Leave out --no-train"):
        recipes.obtain(recipe, CPU, train=False)
    assert recipes.obtain(recipe, CPU).threshold == recipes.obtain(recipe, CPU, train=False).threshold
    with pytest.raises(UserError, match="holds the detector brightness"):
        recipes.load(recipe.cached_path)


def test_threshold_rank():
    assert [threshold_rank(count, 0.05) for count in (19, 38, 39, 999, 1000)] == [1, 1, 2, 50, 50]
    with pytest.raises(UserError, match="needs 19 held-out images"):
        threshold_rank(18, 0.05)


def test_no_shipped_detector_is_orphaned():
    trained = [name for name in detectors.names() if issubclass(detectors[name], TrainedDetector)]
    assert sorted(path.name.partition("-")[0] for path in (weight_files.SHIPPED / "detectors").iterdir()) == trained
