import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fsslab
from fsslab.optim import SAM
from fsslab.training.job import Job, batch_indices
from fsslab.training.loop import run
from fsslab.training.recipe import Recipe

KILLED = """
import json, os, signal, sys
import fsslab
from fsslab.training import loop, recipe

loop.SAVE_EVERY_SECONDS, factor = 0, recipe.Recipe.rate_factor
recipe.Recipe.rate_factor = lambda self, step: os.kill(os.getpid(), signal.SIGKILL) if step == 2 else factor(self, step)
fsslab.train(fsslab.load_dataset(sys.argv[1]), **json.loads(sys.argv[2]))
"""


@pytest.mark.parametrize("source", ["synthetic-objects", "synthetic-shapes"])
def test_a_killed_run_resumes_to_the_same_weights(source, tmp_path, monkeypatch):
    options = {"backbone": "resnet18.a1_in1k", "image_size": 64, "batch_size": 2, "steps": 4, "schedule": "cosine"}
    options |= {"validate_every": 0, "device": "cpu"}
    data = fsslab.load_dataset(source)
    straight = fsslab.train(data, **options)
    monkeypatch.setenv("FSSLAB_CACHE", str(tmp_path))
    assert subprocess.run([sys.executable, "-c", KILLED, source, json.dumps(options)]).returncode == -9
    steps, factor = [], Recipe.rate_factor
    monkeypatch.setattr(Recipe, "rate_factor", lambda self, step: steps.append(step) or factor(self, step))
    torch.testing.assert_close(load_file(fsslab.train(data, **options)), load_file(straight), atol=0, rtol=0)
    fsslab.train(data, **options)
    assert steps == [2, 3]


class Counter(Job):
    """Its weight falls by the rate at each step, and it validates best at −2."""

    def __init__(self, data, recipe):
        self.model, self.recipe, self.record, self.datasets = nn.Linear(1, 1, bias=False), recipe, recipe.record, [data]
        nn.init.zeros_(self.model.weight)

    def new_optimiser(self):
        return SAM(self.model, torch.optim.SGD(self.model.parameters(), self.recipe.lr))

    def losses(self, step):
        return [lambda: self.model.weight.sum()]

    def validate(self):
        return -abs(self.model.weight.item() + 2)

    def save(self, path, training):
        save_file({"outcome": torch.tensor([self.model.weight.item(), training["kept_step"]])}, path)


def test_the_best_validation_is_kept_and_rates_restart(lesions):
    def outcome(**options):
        return load_file(run(Counter(lesions, Recipe(steps=4, batch_size=1, lr=1, **options))))["outcome"].tolist()

    assert outcome(schedule="constant", validate_every=1) == [-2, 2]
    assert outcome(schedule="cosine", restart=2, validate_every=0) == [-(1 + 0.5 + 1 + 0.5), 4]


def test_a_damaged_run_is_trained_again(lesions):
    recipe = Recipe(steps=3, batch_size=1, lr=1, schedule="constant", validate_every=0)
    checkpoint = run(Counter(lesions, recipe))
    whole = checkpoint.read_bytes()
    checkpoint.write_bytes(whole[:-3])
    checkpoint.with_name("state.pt").write_bytes(b"PK\x03\x04 cut short")
    assert run(Counter(lesions, recipe)).read_bytes() == whole


def test_an_epoch_visits_every_sample_once():
    drawn = [index for step in range(5) for index in batch_indices(10, 4, step, seed=0)]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10)) and drawn[:10] != drawn[10:]
