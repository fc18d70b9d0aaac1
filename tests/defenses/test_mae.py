import math

import pytest
import torch
from torch.nn import functional

import rvbench
from rvbench.data import open_dataset
from rvbench.defenses import defenses
from rvbench.defenses.mae.detector import BiasedBlock
from rvbench.defenses.mae.evidence import evidence
from rvbench.defenses.mae.guide import Guide
from rvbench.defenses.mae.losses import contrastive_loss, reconstruction_loss, soft_nearest_neighbour_loss
from rvbench.defenses.mae.model import visible_patches
from rvbench.defenses.networks.layers import Task
from rvbench.defenses.training.data import Split
from rvbench.defenses.training.stage import Batch
from rvbench.defenses.training.trainer import Trainer

TASK, CPU = Task(1, 16, 16, 4), torch.device("cpu")


def build(**settings):
    defense = defenses["mae_ens"].create("quick", **settings)
    return defense, defense.build(TASK).eval()


def cosine(a, b):
    return functional.cosine_similarity(a, b, 0).item()


@pytest.mark.parametrize("size", [(28, 28), (13, 18)])
def test_guided_backpropagation_is_the_hooked_gradient(size):
    guide, x = Guide(Task(3, *size, 5), 4), torch.rand(3, 3, *size, requires_grad=True)
    hidden = guide.normalize(x)
    for convolution in (guide.first, guide.second, guide.third):
        hidden = convolution(hidden).relu()
        hidden.register_hook(lambda gradient: gradient.clamp_min(0))
    (expected,) = torch.autograd.grad(guide.head(hidden.flatten(1)).amax(1).sum(), x)
    with torch.inference_mode():
        found = guide.guided_backpropagation(x)
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(found, torch.autograd.grad(guide(x).amax(1).sum(), x)[0])


def test_eq_5_attention_with_detection_bias():
    block, tokens, maps = BiasedBlock(8, 2, 2, patches=3), torch.randn(1, 3, 8), torch.randn(1, 3, 8)
    q, k, v = block.attention.qkv(block.norm(tokens))[0].chunk(3, 1)
    heads = []
    for head in range(2):
        part, bias = slice(4 * head, 4 * head + 4), block.to_bias(maps)[0, :, 3 * head : 3 * head + 3]
        heads.append(((q[:, part] @ k[:, part].T + bias) / math.sqrt(4)).softmax(1) @ v[:, part])
    attended = tokens + block.attention.out(torch.cat(heads, 1))
    torch.testing.assert_close(block(tokens, maps), attended + block.mlp(attended))


def test_eq_6_and_7_detector_loss():
    defense, model = build()
    pairs, labels = torch.rand(6, 1, 16, 16), torch.tensor([0, 0, 0, 1, 1, 1])

    def eq_7(z):
        closeness = [[math.exp(-(1 - cosine(a, b)) / 0.5) for b in z] for a in z]
        same = [sum(closeness[i][j] for j in range(6) if j != i and labels[i] == labels[j]) for i in range(6)]
        return -sum(math.log(same[i] / (sum(closeness[i]) - closeness[i][i])) for i in range(6)) / 6

    z = torch.randn(6, 5)
    assert soft_nearest_neighbour_loss(z, labels, 0.5).item() == pytest.approx(eq_7(z), rel=1e-5)
    error = functional.cross_entropy(model.detector(pairs, model.guide), labels).item()
    eq_6 = 0.85 * error + 0.15 * eq_7(model.detector.representation(pairs, model.guide))
    assert defense.detector_loss(model.detector, model.guide, pairs).item() == pytest.approx(eq_6, rel=1e-5)


def test_the_whitened_embedding_is_a_linear_layer_on_white_patches(tmp_path):
    smooth = functional.avg_pool2d(torch.rand(400, 1, 18, 18), 3, 1)
    trainer = Trainer(build(whiten=True)[0], TASK, Split(smooth, torch.arange(400) % 4), tmp_path, CPU)
    embedding = trainer.model.detector.embedding
    patches = embedding.patches(trainer.context.training.x)
    white = (patches - embedding.mean) @ embedding.whitening
    assert torch.linalg.cond(patches.flatten(0, 1).T.cov()) > 100
    torch.testing.assert_close(white.flatten(0, 1).T.cov(), torch.eye(16), atol=0.02, rtol=0)
    with torch.autocast("cpu", torch.bfloat16):
        found = embedding(patches)
    torch.testing.assert_close(found, embedding.projection(white) + embedding.positions, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("detector_eps", "radius"), [(0, 8 / 255), (2 / 255, 2 / 255)])
def test_the_detector_trains_at_its_own_radius(detector_eps, radius):
    (defense, model), x, seen = build(detector_eps=detector_eps), torch.rand(4, 1, 16, 16), []
    model.detector.normalize.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))
    defense.detection_stages(model.guide, model.detector)[1].loss(Batch(x, torch.arange(4), 0, 0, 1, 0.0, 0.0))
    assert (seen[0][4:] - x).abs().max().item() == pytest.approx(radius, abs=1e-6)


def test_the_detectors_radii_may_span_a_range():
    (defense, model), x = build(detector_eps=1 / 255, detector_eps_range=True), torch.rand(200, 1, 16, 16)
    radii = 255 * defense.threat.distance(defense.detector_pairs(model.guide, x, torch.zeros(200).long())[200:], x)
    assert radii.quantile(torch.tensor([0, 1 / 3, 2 / 3, 1])).tolist() == pytest.approx([1, 2, 4, 8], rel=0.2)


def test_eq_9_contrastive_loss():
    z = torch.randn(8, 5)

    def term(i, j):
        return -math.log(
            math.exp(cosine(z[i], z[j]) / 0.5) / sum(math.exp(cosine(z[i], z[k]) / 0.5) for k in range(8) if k != i)
        )

    expected = sum(term(k, k + 4) + term(k + 4, k) for k in range(4)) / 8
    assert contrastive_loss(z[:4], z[4:], 0.5).item() == pytest.approx(expected, rel=1e-5)


def test_reconstruction_counts_hidden_patches_only():
    predicted = torch.tensor([[[9.0, 9.0], [1.0, 3.0], [2.0, 2.0]]])
    assert reconstruction_loss(predicted, torch.zeros(1, 3, 2), torch.tensor([[1.0, 0, 0]])) == (5 + 4) / 2


def test_eq_8_pretraining_under_one_shared_mask():
    defense, model = build()
    pairs = torch.rand(6, 1, 16, 16)
    torch.manual_seed(1)
    found = defense.pretraining_loss(model, pairs, {})
    torch.manual_seed(1)
    visible, errors, pooled = visible_patches(3, 16, 0.75, CPU), [], []
    assert visible.shape == (3, 4)
    for index, patches in enumerate(model.patches(model.normalize(pairs))):
        encoder, seen = model.clean_encoder if index < 3 else model.adversarial_encoder, visible[index % 3]
        sequence = model.decoder.mask_token.repeat(16, 1)
        sequence[seen] = encoder.blocks(encoder.embedding(patches)[None, seen])[0]
        hidden = [patch for patch in range(16) if patch not in seen]
        errors.append((model.decoder(sequence[None])[0] - patches)[hidden].square().mean())
        pooled.append(sequence.mean(0))
    contrast = contrastive_loss(*torch.stack(pooled).chunk(2), 0.5)
    torch.testing.assert_close(found, 0.65 * torch.stack(errors).mean() + 0.35 * contrast)


@pytest.mark.parametrize("fusion", ["adaptive", "average"])
def test_eq_11_adaptive_ensemble(fusion):
    _, model = build(fusion=fusion)
    x, masks = torch.rand(2, 1, 16, 16), visible_patches(8, 16, 0.45, CPU).chunk(2)
    probabilities = model.detector(x, model.guide).softmax(1)[:, 0] if fusion == "adaptive" else [0.5, 0.5]
    for row, found in enumerate(model.pooled(x, masks)):
        p, patches = probabilities[row % 2], model.patches(model.normalize(x))[row % 2]
        numerators, denominators = torch.zeros(16, len(found)), torch.zeros(16, 1)
        for encoder, mask, weight in zip(
            (model.clean_encoder, model.adversarial_encoder), masks, (p, 1 - p), strict=True
        ):
            numerators[mask[row]] += weight * encoder.blocks(encoder.embedding(patches)[None, mask[row]])[0]
            denominators[mask[row]] += weight
        torch.testing.assert_close(found, (numerators / denominators.clamp_min(1e-12)).mean(0))


def test_an_attacks_gradient_flows_through_the_detector():
    _, model = build()
    x, masks = torch.rand(2, 1, 16, 16, requires_grad=True), (torch.arange(8).repeat(2, 1),) * 2
    (gradient,) = torch.autograd.grad(model.pooled(x, masks)[:, 0].sum(), x)
    assert gradient[:, :, 8:].abs().min() > 0  # both encoders see the upper half only


def test_the_two_masks_are_independent_and_fresh():
    _, model = build()
    seen = []
    for encoder in (model.clean_encoder, model.adversarial_encoder):
        encoder.register_forward_hook(lambda _, inputs, __: seen.append(frozenset(inputs[1][0].tolist())))
    for _ in range(2):
        model(torch.rand(1, 1, 16, 16))
    assert [len(mask) for mask in set(seen)] == [9] * 4


@pytest.mark.parametrize(
    "settings",
    [{}, {"map_input": "sum", "head": "linear"}, {"map_input": "none", "snn_weight": 0}, {"frozen_encoders": False}],
)
def test_each_stage_moves_only_its_own_parts(settings, tmp_path):
    images = Split(torch.rand(20, 1, 16, 16), torch.arange(20) % 4)
    trainer, moved = Trainer(build(**settings)[0], TASK, images, tmp_path, CPU), []
    for stage in trainer.stages:
        before = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
        trainer.step(stage, trainer.enter(stage), trainer.batch(stage, torch.arange(8), 0, 0))
        moved.append(
            {
                name.split(".")[0]
                for name, now in trainer.model.state_dict().items()
                if not torch.equal(now, before[name])
            }
        )
    encoders = {"clean_encoder", "adversarial_encoder"}
    fine_tuned = {"head"} if settings.get("frozen_encoders", True) else {"head", *encoders}
    assert moved == [{"guide"}, {"detector"}, {"decoder", *encoders}, fine_tuned]


def test_pre_training_examples_attack_the_classifier_and_labels_reach_the_probe_alone():
    (defense, model), x = build(pretrain_target="classifier"), torch.rand(16, 1, 16, 16)
    with torch.no_grad():
        for weights in model.guide.parameters():
            weights.zero_()  # an attack on the guide would stay at its random start
    steps = (defense.pretraining_pairs(model, x, torch.zeros(16).long())[16:] - x).abs() / defense.train_eps
    assert (steps > 0.999).float().mean() > 0.3
    gradients = []
    for label in (0, 1):
        torch.manual_seed(0)
        loss = defense.pretraining_step(model, Batch(x, torch.full((16,), label), 0, 0, 1, 0.0, 0.0))
        watched = (
            model.clean_encoder.embedding.projection,
            model.adversarial_encoder.embedding.projection,
            model.probe[1],
        )
        gradients.append(torch.autograd.grad(loss, [layer.weight for layer in watched]))
    assert list(map(torch.equal, *gradients)) == [True, True, False]


@pytest.mark.parametrize("two_views", [False, True])
def test_the_adversarial_variant_may_come_from_a_second_view(two_views):
    (defense, model), x, seen = build(two_views=two_views, flip=True), torch.rand(16, 1, 16, 16), []
    model.normalize.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))
    defense.pretraining_step(model, Batch(x, torch.zeros(16).long(), 0, 0, 1, 0.0, 0.0))
    clean, adversarial = seen[0].chunk(2)
    assert torch.equal(clean, x) and defense.threat.contains(adversarial, x).all() != two_views


def test_the_evidence_tells_an_idle_method_from_an_active_one():
    model, (x, y) = rvbench.load_defense("mae_ens", no_train=True), open_dataset("fashion-mini").test[:100]

    def means(pairs):
        found = evidence(model, model, pairs, y, defenses["mae_ens"]().threat)
        return {name: values.float().mean().item() for name, values in found.items()}

    active = means(defenses["mae_ens"](train_eps=0.2).with_adversarial(model, x, y))
    model.adversarial_encoder = model.clean_encoder
    idle = means(torch.cat([x, x]))
    assert active["adversarial_accuracy"] < active["clean_accuracy"] - 0.2 and active["detection_accuracy"] > 0.9
    assert (idle["detection_accuracy"], idle["encoder_distance"]) == (0.5, 0) and active["encoder_distance"] > 0


def test_untargeted_fine_tuning_examples_raise_the_loss_more():
    model, (x, y) = rvbench.load_defense("mae_ens", no_train=True), open_dataset("fashion-mini").test[:200]
    batch, losses = Batch(x, y, 0, 0, 1, 0.0, 0.0), {}
    for attack in ("least_likely", "untargeted"):
        torch.manual_seed(0)
        losses[attack] = defenses["mae_ens"](finetune_attack=attack).finetuning_loss(model, batch)
    assert losses["untargeted"] > 1.1 * losses["least_likely"]


def test_the_shipped_detector_separates_clean_from_attacked_images():
    model, (x, y) = rvbench.load_defense("mae_ens", no_train=True), open_dataset("fashion-mini").test[:200]
    clean, attacked = model.p_clean(defenses["mae_ens"]().with_adversarial(model.guide, x, y)).chunk(2)
    assert clean.mean() > 0.85 and attacked.mean() < 0.15
