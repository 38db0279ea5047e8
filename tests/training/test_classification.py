from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF

import fsslab
from fsslab import InputError
from fsslab.backbones.architectures import Preprocessing
from fsslab.backbones.embedder import Embedder
from fsslab.backbones.heads import stored_head
from fsslab.data.classification import ClassificationDataset
from fsslab.runtime import Runtime
from fsslab.storage import load_tensors
from fsslab.training import BackboneRecipe, train_urt
from fsslab.training.augmentation import adjust_colour, augment
from fsslab.training.batches import ResizedBatches, augmented_batches
from fsslab.training.classification import BackboneJob
from fsslab.training.distillation import DistillationJob, Weighting
from fsslab.training.presets import stage_settings
from tests.plain.training import distillation

TINY = {"image_size": 64, "batch_size": 4, "steps": 2, "validate_every": 0}
BANK = {"preset": "smoke", "image_size": 64, "validate_every": 0}


@pytest.fixture(scope="module")
def domains():
    return [fsslab.load_dataset(name) for name in ("synthetic-shapes", "synthetic-glyphs")]


def record(path):
    return load_tensors(path, "backbone")[1]


def test_frozen_statistics_stay_as_they_were():
    options = {"backbone": "resnet10-32", "steps": 1, "batch_size": 4, "validate_every": 0}
    data = fsslab.load_dataset("synthetic-shapes")
    frozen, running = (
        load_tensors(fsslab.train(data, batch_norm=how, **options), "backbone")[0] for how in ("frozen", "running")
    )
    assert not frozen["bn1.running_mean"].any() and running["bn1.running_mean"].any()


@pytest.mark.parametrize("objective", ["erm", "sam", "asam"])
def test_each_objective_lowers_the_loss(objective):
    data = fsslab.load_dataset("synthetic-blooms").narrow("test")
    data.classes = dict(list(data.classes.items())[:3])
    options = TINY | {"batch_size": 12, "steps": 16, "lr": 0.02}
    losses = record(fsslab.train(data, objective=objective, **options))["training"]["losses"]
    assert np.mean(losses[-4:]) < 0.8 * np.mean(losses[:4])


def test_a_cosine_head_is_trained_and_stored_as_sur_stores_it(domains):
    head = Embedder.load(fsslab.train(domains[0], head="cosine", **TINY), None, None, Runtime.choose()).head
    assert head["weight"].shape == (512, 40) and head["scale"] != 10
    x = torch.rand(3, 512)
    expected = head["scale"] * torch.cosine_similarity(x[..., None], head["weight"][None], dim=1)
    torch.testing.assert_close(stored_head(head)(x), expected)


def test_training_reads_the_train_split_and_records_it(domains):
    data = domains[0]
    checkpoint = fsslab.train(data, **TINY | {"validate_every": 1, "validation_episodes": 1, "keep_start": False})
    assert record(checkpoint)["trained_on"] == {data.name: list(data.splits["train"])}
    assert len(record(checkpoint)["training"]["scores"]) == 2
    method = fsslab.classifier("pa", checkpoint=checkpoint, steps=1)
    held_out, everything = (fsslab.evaluate(method, part.episodes(1, 1)) for part in (data.narrow("test"), data))
    assert held_out.record["method"]["seen"] and held_out.table["lr"][0] == 0.1 and len(held_out.notes) == 1
    assert "trained the backbone" in everything.notes[-1]


@pytest.mark.parametrize(("scores", "kept"), [((60, 50, 55), 0), ((60, 60, 55), 1), ((60, 50, 65), 2)])
def test_fine_tuning_never_validates_worse_than_its_start(scores, kept, domains, monkeypatch):
    monkeypatch.setattr(BackboneJob, "validate", Mock(side_effect=scores))
    with nullcontext() if kept else pytest.warns(match="worse than its start"):
        checkpoint = fsslab.train(domains[0], seed=kept, **TINY | {"validate_every": 1})
    found, start = Embedder.load(checkpoint, None, None, Runtime.choose()), BackboneRecipe(**TINY).starting_backbone()
    assert record(checkpoint)["training"]["kept_step"] == kept
    assert (found.fingerprint != start.fingerprint) == bool(found.trained_on) == bool(kept)


def test_teachers_are_trained_however_they_validate(domains, monkeypatch):
    monkeypatch.setattr(BackboneJob, "validate", Mock(side_effect=range(0, -99, -1)))
    with pytest.warns(match="worse than its start") as warned:
        fsslab.build_bank(domains[:1], fusion="distill", objective="erm", **BANK | {"validate_every": 2})
    assert len(warned) == 1  # the student's


def test_without_validation_classes_the_last_step_is_kept():
    data = fsslab.load_dataset("synthetic-shapes")
    del data.splits["val"]
    training = record(fsslab.train(data, **TINY | {"validate_every": 1}))["training"]
    assert (training["scores"], training["kept_step"]) == ([], 2)


def test_lora_changes_convolutions_by_a_low_rank_and_leaves_norms(domains):
    start = Embedder.create("resnet18.a1_in1k", 64, Runtime.choose()).network.state_dict()
    tuned = load_tensors(fsslab.train(domains[0], lora_rank=2, **TINY | {"lr": 1.0}), "backbone")[0]
    change = (tuned["layer1.0.conv1.weight"] - start["layer1.0.conv1.weight"]).reshape(192, 192)
    assert 0 < torch.linalg.matrix_rank(change, rtol=1e-2) <= 6
    assert torch.equal(tuned["layer1.0.bn1.weight"], start["layer1.0.bn1.weight"])


@pytest.mark.parametrize(
    ("fusion", "objective"),
    [("none", "erm"), ("finetune", "sam"), ("lora", "asam"), ("distill", "sam"), ("distill", "bsam")],
)
def test_banks(fusion, objective, domains, task, tmp_path):
    folder = fsslab.build_bank(domains, tmp_path, fusion=fusion, objective=objective, **BANK)
    method, names = fsslab.classifier("ncc", checkpoint=folder), [data.name for data in domains]
    trained_on = [list(member.trained_on) for member in method.bank.values()]
    assert trained_on == ([names] if fusion == "distill" else [[name] for name in names])
    assert all(member.pretrained == (fusion != "none") for member in method.bank.values())
    chosen = method.for_domain(names[1]).fit(*task[:2]).details["backbone"]
    assert chosen == ("universal" if fusion == "distill" else names[1])


def test_an_untrained_base_learns_the_first_domain_before_the_others(domains):
    folder = fsslab.build_bank(domains, base="resnet18-84", objective="erm", **BANK | {"image_size": 32})
    first, second = fsslab.classifier("ncc", checkpoint=folder).bank.values()
    assert list(second.trained_on) == [data.name for data in domains]
    base = folder / f"{domains[0].name}.safetensors"
    again = fsslab.build_bank(domains, base=base, objective="erm", **BANK | {"image_size": 32})
    members = fsslab.classifier("ncc", checkpoint=again).bank.values()
    assert [member.fingerprint for member in members] == [first.fingerprint, second.fingerprint]


def test_the_distillation_loss_and_its_fading(domains):
    data = domains[0].narrow("train")
    recipe = BackboneRecipe(**TINY | {"steps": 10, "restart": 2, "precision": "float32", "device": "cpu"})
    teacher = Embedder.load(fsslab.train(data, **TINY), None, None, recipe.runtime)
    job = DistillationJob([(data, None)], recipe, [teacher], [Weighting(share=2, weight=4, periods=2)])
    job.model.eval()
    for step, strength in ((1, 4 * (1 - 1 / 4)), (5, 0)):
        (loss,) = job.losses(step)
        ((pixels, labels),) = loss.args[0]
        ours, theirs = (network(teacher.preprocessing.normalise(pixels)) for network in (job.network, teacher.network))
        logits, taught = job.heads[0](ours), theirs @ teacher.head["weight"].T + teacher.head["bias"]
        extra = distillation(logits, ours @ job.adaptors[0].T, taught, theirs)
        expected = torch.nn.functional.cross_entropy(logits, labels) + strength * extra
        assert len(labels) == 8 and loss().item() == pytest.approx(expected.item(), rel=1e-3)
    with pytest.raises(InputError, match="teacher of synthetic-glyphs"):
        DistillationJob([(domains[1], None)], recipe, [teacher], [Weighting()])


def test_urt_trains_for_one_bank(domains, task):
    bank = fsslab.build_bank(domains, **BANK)
    attention = train_urt(bank, domains, steps=2)
    predictor = fsslab.classifier("urt", checkpoint=bank, attention=attention).fit(*task[:2])
    assert np.mean(np.array(predictor.predict(task[2])) == task[3]) > 0.6
    assert predictor.head.scale != 10
    with pytest.raises(InputError, match="another bank"):
        fsslab.classifier("urt", attention=attention)


def test_the_paper_preset():
    assert (
        stage_settings("paper", "none", "sam", "dtd").items() >= {"batch_size": 32, "restart": 1500, "rho": 0.1}.items()
    )
    assert stage_settings("paper", "none", "bsam", "fungi").items() >= {"steps": 30_000, "prior_precision": 50}.items()
    assert stage_settings("paper", "lora", "erm", "aircraft").items() >= {"lr": 0.005, "lora_rank": 10}.items()
    assert [stage_settings("paper", "finetune", o, "omniglot")["steps"] for o in ("erm", "sam")] == [10_000, 20_000]
    with pytest.raises(InputError, match="no settings for digits"):
        stage_settings("paper", "none", "sam", "digits")


def test_the_paper_preset_says_first_how_long_it_takes(capsys):
    data = fsslab.load_dataset("synthetic-weaves")
    data.name = "dtd"
    fsslab.build_bank([data], preset="paper", image_size=28, steps=1, batch_size=2, validate_every=0)
    assert "trains on 2 images and will take about" in capsys.readouterr().err


def test_colour_jitter_agrees_with_torchvision():
    x = 255 * torch.rand(2, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(adjust_colour(x, 1, -0.03), 255 * TF.adjust_hue(x / 255, -0.03), atol=1e-2, rtol=0)
    paler = adjust_colour(x, 0.8, 0)
    torch.testing.assert_close(paler.amax(1) - paler.amin(1), 0.8 * (x.amax(1) - x.amin(1)))


def test_augmentation_shifts_and_never_flips():
    ramp = torch.arange(84.0)[None, None, :, None].expand(16, 84, 84, 3)
    batch = augment(ramp, torch.Generator().manual_seed(0))
    assert batch.shape == ramp.shape and (batch[:, :, 60] > batch[:, :, 20]).all()
    assert len(set(batch[:, 0, :, 0].argmin(1).tolist())) > 2


@pytest.mark.parametrize("first_step", [0, 3])
def test_device_cache_yields_the_same_batches_without_reading_again(first_step, monkeypatch):
    blooms = fsslab.load_dataset("synthetic-blooms")
    labels = list(blooms.classes)
    domains = [
        ClassificationDataset(
            "subset", {label: list(blooms.classes[label])[:count] for label in labels[:2]}, blooms.source
        )
        for count in (5, 3)
    ]
    preprocessing = Preprocessing((28, 28), (0.5,) * 3, (0.5,) * 3, antialias=False)
    batches = ResizedBatches(domains, [4, 2], preprocessing, seed=0)
    arguments = batches, range(first_step, 12), torch.device("cpu")
    expected = list(augmented_batches(*arguments))
    monkeypatch.setattr("fsslab.training.batches.choose_batch_size", lambda device, item_bytes, maximum: maximum)
    monkeypatch.setattr(domains[0], "image", Mock(wraps=domains[0].image))
    torch.testing.assert_close(list(augmented_batches(*arguments)), expected, atol=0, rtol=0)
    assert domains[0].image.call_count == 4 * (5 if first_step else 3)
