"""Classifiers against their plain transcriptions, and nearest-centroid evaluation against easyfsl."""

from functools import partial

import numpy as np
import timm
import torch
from torch.utils.data import DataLoader, Sampler
from torchvision import datasets, transforms

import fsslab
from fsslab.backbones.bank import DEFAULT_BACKBONE
from fsslab.backbones.embedder import Embedder
from fsslab.classification.tsa import TSA
from fsslab.evaluation.scoring import load_episode
from fsslab.protocols import ClassificationTask
from fsslab.runtime import Runtime, uses_batched_paths
from fsslab.training import train_urt
from tests.plain import heads
from tests.plain.tsa import tsa

FLOWERS = "classification/vgg_flower"


def drawn(bench, ways, shots, seed=1):
    """A task's support, labels and ten queries a class."""
    data = bench.load(FLOWERS if ways <= 25 else "classification/omniglot")
    (episode,) = data.episodes(shots, 1, seed=seed, ways=ways)
    support, queries = ([data.image(item) for item in items] for items in (episode.support, episode.query))
    return support, [item.label for item in episode.support], queries


def tsa_task(bench, *, architecture, ways, shots, steps=40):
    """Fitting and labelling. Weights are random, which costs the same."""
    support, labels, queries = drawn(bench, ways, shots)
    backbone = Embedder.create(architecture, 84, Runtime.choose(**bench.runtime), seed=0)

    def run(steps, part=slice(None)):
        if not bench.plain:
            return TSA({"": backbone}, steps=steps).fit(support[part], labels[part]).predict(queries[part])
        return run_reference_tsa(bench, backbone, ClassificationTask(support[part], labels[part], queries[part]), steps)

    bench.warm_up(run, 1, slice(None, None, 1 if bench.accelerated else shots))  # a GPU prepares for each new shape
    return bench.seconds(run, bench.fewer(steps))


def run_reference_tsa(bench, backbone, task, steps):
    """Return the reference implementation's class index for each query of a task."""
    class_indices = torch.tensor(np.unique(task.labels, return_inverse=True)[1], device=bench.device)
    support, queries = (backbone.batch(images).contiguous() for images in (task.images, task.queries))
    _, logits = tsa(backbone.network, support, class_indices, queries, steps=steps, autocast=bench.autocast)
    return logits.argmax(1).tolist()


def time_tsa_evaluation(bench, *, architecture, ways, timed_count=100):
    """Return the seconds for 100 five-shot tasks from files, scaled from ``timed_count``, or from 4 for a baseline.

    The float32 side is TSA's default, in TF32 with the batched GPU paths. A CPU times 2 tasks on each side.
    """
    timed_count = bench.fewer((4 if bench.plain else timed_count) if bench.accelerated else 2)
    backbone = Embedder.create(architecture, 84, Runtime.choose(**bench.runtime), seed=0)
    tf32 = uses_batched_paths(backbone.runtime.device)
    methods = {steps: TSA({"": backbone}, steps=steps, tf32=tf32) for steps in (4, 40)}

    def sample_episodes(count, seed):
        return bench.load(FLOWERS).episodes(5, count, seed, ways=ways, queries=10)

    def run(episodes, steps):
        if not bench.plain:
            return fsslab.evaluate(methods[steps], episodes, progress=False)
        tasks = (load_episode(episodes.data, episode, None).task for episode in episodes)
        return [run_reference_tsa(bench, backbone, task, steps) for task in tasks]

    # Each call loads the dataset again, so the timed run finds no decoded image.
    warm_up_count = 1 if bench.plain else min(methods[40].get_episode_batch_size(5 * ways), timed_count)
    bench.warm_up(run, sample_episodes(warm_up_count, seed=1), 4)
    return bench.seconds(run, sample_episodes(timed_count, seed=0), 40) * 100 / timed_count


def task(bench, name, ways=5, shots=5):
    """At the method's defaults, after one other task. SUR and URT have three copies of the backbone for their bank.

    ``auto`` has no public code. Its baseline is a floor for any plain one: timm's backbone alone.
    """
    options = {"backbone": [DEFAULT_BACKBONE] * 3} if name in ("sur", "urt") else {}
    if name == "urt":
        brief = {"steps": 1, "progress": False} | bench.runtime
        options["attention"] = train_urt(options["backbone"], [fsslab.load_dataset("synthetic-blooms")], **brief)
    method, (support, labels, queries) = fsslab.classifier(name, **bench.runtime, **options), drawn(bench, ways, shots)
    numbers = torch.tensor(np.unique(labels, return_inverse=True)[1], device=bench.device)

    def run(support, queries):
        if not bench.plain:
            return method.fit(support, labels).predict(queries)
        if name != "auto":
            return heads.logits(method, support, numbers, queries)
        (member,), images = method.bank.values(), support + queries
        with torch.no_grad():
            vit = member.network.transformer.to(bench.device)
            return [vit(member.batch(images[i : i + 64]).contiguous()) for i in range(0, len(images), 64)]

    others = support, queries if bench.accelerated else queries[:1]
    bench.warm_up(run, *([image[::-1].copy() for image in images] for images in others))
    return bench.seconds(run, support, queries)


def centroid_evaluation(bench, count=600):
    """5-way 5-shot with 50 queries, from listing the files. easyfsl reuses nothing, so a thirtieth of it is timed."""
    if bench.plain:
        return 30 * easyfsl_evaluation(bench, count // 30)
    bench.folder(FLOWERS)

    def run():
        episodes = bench.load(FLOWERS).episodes(5, count, ways=5, queries=10)
        fsslab.evaluate(fsslab.classifier("ncc", **bench.runtime), episodes, progress=False)

    return bench.seconds(run)


def easyfsl_evaluation(bench, count):
    from easyfsl.methods import SimpleShot
    from easyfsl.samplers import TaskSampler
    from easyfsl.utils import evaluate

    Sampler.__init__ = lambda self, data_source=None: None  # easyfsl 1.5 passes an argument that torch has dropped
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    images = datasets.ImageFolder(
        bench.folder(FLOWERS), transforms.Compose([transforms.Resize((84, 84)), transforms.ToTensor(), normalise])
    )
    images.get_labels = lambda: images.targets
    sampler = TaskSampler(images, n_way=5, n_shot=5, n_query=10, n_tasks=count)
    loader = DataLoader(images, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)
    model = SimpleShot(timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0))
    run = partial(evaluate, model.to(bench.device), device=bench.device, use_tqdm=False)
    bench.warm_up(run, [next(iter(loader))])  # or the first episode's own costs would count 30 times
    return bench.seconds(run, loader)


JOBS = {
    "tsa-field-50": partial(tsa_task, architecture="resnet18-84", ways=10, shots=5),
    "tsa-timm-25": partial(tsa_task, architecture="resnet18", ways=5, shots=5),
    "tsa-timm-50-way": partial(tsa_task, architecture="resnet18", ways=50, shots=5, steps=10),
    "tsa-100-tasks": partial(time_tsa_evaluation, architecture="resnet18", ways=5),
    "tsa-field-100-tasks": partial(time_tsa_evaluation, architecture="resnet18-84", ways=10, timed_count=20),
    **{name: partial(task, name=name) for name in heads.HEADS},
    **{f"{name}-50-way": partial(task, name=name, ways=50) for name in ("pa", "transductive-cnaps-head")},
    "auto-task": partial(task, name="auto"),
    "auto-task-50-way": partial(task, name="auto", ways=50, shots=1),
    "ncc-600-episodes": centroid_evaluation,
}
