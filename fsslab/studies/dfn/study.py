"""The DFN paper's variants, at three sizes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from fsslab.data import Episodes
from fsslab.ranks import alone
from fsslab.segmentation import segmenter
from fsslab.segmentation.checkpoint import BUNDLED, PAPER_BACKBONE, PAPER_SIZE
from fsslab.segmentation.dfn import PAPER_RATES
from fsslab.segmentation.fptrans.network import PAPER_SIDE, PAPER_TRANSFORMER
from fsslab.storage import Record
from fsslab.studies.benchmark import trivial_segmenters
from fsslab.studies.domains import (
    BENCHMARK_SOURCE,
    BENCHMARK_TARGETS,
    create_missing_data_error,
    held_out,
    load_segmentation_domains,
)
from fsslab.studies.measurement import Scores
from fsslab.studies.study import Study, counted, create_for_each_seed
from fsslab.training import SegmentationRecipe, train, train_variants
from fsslab.training.job import source_splits
from fsslab.training.loop import seconds_per_step
from fsslab.training.segmentation import SegmentationJob

HSNET, DFN, SAM, SVN, SAM_EVERYWHERE = "HSNet", "DFN", "DFN + SAM", "DFN + SAM-SVN", "SAM on everything"
VARIANTS: dict[str, Record] = {
    HSNET: {"adapter": "none", "sam": "none"},
    DFN: {"adapter": "dfn", "sam": "none"},
    SAM: {"adapter": "dfn", "sam": "dfn"},
    SVN: {"adapter": "dfn", "sam": "svn"},
    SAM_EVERYWHERE: {"adapter": "dfn", "sam": "model"},
    "shallow": {"adapter": "shallow", "sam": "none"},
    "before decoder": {"adapter": "decoder", "sam": "none"},
    "LoRA": {"adapter": "deep,lora", "sam": "none"},
    "serial": {"adapter": "deep,conv,serial", "sam": "none"},
    "ρ = 0.1": {"adapter": "dfn", "sam": "svn", "rho": 0.1},
    "ρ = 2": {"adapter": "dfn", "sam": "svn", "rho": 2.0},
}

PATNET_LEARNING_RATES = {"fss": 5e-5, "deepglobe": 1e-3, "isic": 1e-3, "lung": 5e-5}
"""PATNet's fine-tuning learning rates, as its authors state them in issues 20 and 32 of their repository."""

_SMALL = {"loss": "balanced", "validate_every": 0}
_PAPER = {"backbone": PAPER_BACKBONE, "image_size": PAPER_SIZE}
_TINY = {"backbone": "resnet18.a1_in1k", "image_size": 64}
_VIT = {"backbone": "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "validate_every": 0}


class SegmentationStudy(Study):
    """Heads trained on VOC, or on the synthetic source, and scored on the target domains.

    At the small presets every variant of a seed goes on from one ``start``, an HSNet head; at ``paper`` each is
    trained from scratch. Questions that need no new variant use the bundled heads, at the ``bundled`` settings.
    """

    paper, task = "DFN", "segmentation"
    paper_sources = (BENCHMARK_SOURCE,)
    paper_groups: ClassVar[dict[str, Sequence[str]]] = {"mean": BENCHMARK_TARGETS}
    presets: ClassVar[dict[str, Record]] = {
        "smoke": {
            **{"shots": 1, "count": 2, "seeds": 1, "replicates": 2, "images": 4, "draws": 1, "points": 2},
            "recipe": _SMALL | _TINY | {"batch_size": 1},
            "start": {"steps": 1},
            "branch": {"steps": 1},
            "tuning": {"steps": 1, "lr": 1e-3},
            "bundled": {"steps": 1, "image_size": 64},
            "patnet": {"steps": 1, "batch_size": 1},
            "counted": _TINY,
            "vit": {"recipe": _VIT | {"image_size": 48, "batch_size": 1}, "start": 0, "branch": 1},
        },
        "laptop": {
            **{"shots": 1, "count": 12, "seeds": 1, "replicates": 3, "images": 24, "draws": 10, "points": 9},
            "recipe": _SMALL | {"backbone": "resnet18.tv_in1k", "image_size": 96, "batch_size": 8, "micro_batch": 8},
            "start": {"steps": 500},
            "branch": {"steps": 100, "schedule": "cosine"},
            "tuning": {"steps": 8, "lr": 1e-3, "batch_size": 5},
            "bundled": {"steps": 8, "lr": 1e-3, "image_size": 224},
            "patnet": {"steps": 120, "batch_size": 4, "schedule": "cosine", "loss": "balanced"},
            "vit": {"recipe": _VIT | {"image_size": 128}, "start": 80, "branch": 20},
            "counted": _PAPER,
        },
        "paper": {
            **{"shots": 1, "count": 1200, "seeds": 1, "replicates": 5, "images": 200, "draws": 20, "points": 21},
            "recipe": _PAPER,
            "start": None,
            "branch": {"steps": 20_000},
            "tuning": {"steps": 50, "loss": "plain"},
            "bundled": None,
            "patnet": {"steps": 20_000},
            "vit": {"recipe": {"backbone": PAPER_TRANSFORMER, "image_size": PAPER_SIDE}, "start": 0, "branch": 60_000},
            "counted": _PAPER,
        },
    }

    def _find_data(self) -> tuple[list[Any], list[Any]]:
        self._checkpoints: dict[tuple[str, int], Path] = {}
        source, targets = load_segmentation_domains(self.preset)
        if source is None:
            raise create_missing_data_error(f"the source domain {BENCHMARK_SOURCE} (PASCAL VOC 2012)")
        return [source], targets

    def _draw(self, data: Any, count: int) -> Episodes:
        return data.episodes(self.shots, count)

    def groups(self, domains: Sequence[str]) -> dict[str, list[str]]:
        """Return the domains of the mean, which excludes the source unless that is the only one."""
        return super().groups([name for name in domains if name != self.source.name] or domains)

    @property
    def episode_summary(self) -> str:
        """The number of episodes per domain, for a finding's ``scale``."""
        counts = {dataset.name: self.get_episode_count(dataset) for dataset in self.targets}
        exceptions = "".join(f" ({count:,} for {name})" for name, count in counts.items() if count != self.count)
        return f"{counted(self.count, 'episode')} a domain{exceptions}"

    @property
    def source(self) -> Any:
        return self.sources[0]

    @property
    def validation(self) -> Any:
        return held_out(self.source)

    @property
    def size(self) -> int:
        return self.settings["recipe"]["image_size"]

    @property
    def benchmark_size(self) -> int:
        return (self.settings["bundled"] or self.settings["recipe"])["image_size"]

    @property
    def miou(self) -> str:
        return f"{self.shots}-shot mIoU"

    def recipe(self, variant: str, seed: int) -> Record:
        options = self.settings["recipe"] | self.settings["branch"] | VARIANTS[variant] | {"seed": seed}
        if variant == SAM_EVERYWHERE and self.preset != "paper":
            options["rho"] = 0.05  # at the paper's 0.5, these small heads collapse to predicting no foreground
        return options

    def prepare_checkpoints(self, variants: Iterable[str]) -> None:
        """Train ``variants`` in lockstep for each seed, so that they share every backbone pass."""
        create_for_each_seed(partial(self._train_missing, list(variants)), self.seeds)

    def checkpoint(self, variant: str, seed: int) -> Path:
        self._train_missing([variant], seed)
        return self._checkpoints[variant, seed]

    @alone()
    def _train_missing(self, variants: list[str], seed: int) -> None:
        recipes = {name: self.recipe(name, seed) for name in variants if (name, seed) not in self._checkpoints}
        if not recipes:
            return
        shared_options: Record = {}
        if start := self.settings["start"]:
            start_options = self.settings["recipe"] | start | {"adapter": "none", "seed": seed}
            shared_options["init"] = train(self.source, progress=self.progress, **start_options)
        else:
            for name, options in recipes.items():
                trial = SegmentationJob(*source_splits(self.source, None), SegmentationRecipe(**options))
                self.announce(f"Training {name}", seconds_per_step(trial) * options["steps"])
        checkpoints = train_variants(self.source, recipes, progress=self.progress, **shared_options)
        self._checkpoints |= {(name, seed): path for name, path in checkpoints.items()}

    def method(self, variant: str, seed: int, **options: Any) -> Any:
        """A trained variant, which fine-tunes its adapters on each support unless ``steps=0``."""
        if variant == HSNET:
            return segmenter("hsnet", checkpoint=self.checkpoint(variant, seed))
        options = self.settings["tuning"] | options
        method = partial(segmenter, "dfn", checkpoint=self.checkpoint(variant, seed), seed=seed, **options)
        return method() if "lr" in options else PublishedRateMethod(method, PAPER_RATES)

    def reference(self, variant: str) -> Any:
        """``HSNET`` or ``SVN`` on the paper's backbone: the bundled head, unless this is the ``paper`` preset."""
        if not (bundled := self.settings["bundled"]):
            return self.method(variant, 0)
        return segmenter("hsnet", image_size=bundled["image_size"]) if variant == HSNET else segmenter("dfn", **bundled)

    @alone()
    def patnet(self) -> Any:
        """No PATNet is bundled, so at the small presets one is trained on from the bundled HSNet head."""
        options, tuning = self.settings["patnet"] | {"image_size": self.benchmark_size}, {}
        if bundled := self.settings["bundled"]:
            options |= {"init": BUNDLED / "hsnet.safetensors", "validate_every": 0}
            tuning = {"steps": bundled["steps"]}
        checkpoint = train(self.source, method="patnet", progress=self.progress, **options)
        create_method = partial(segmenter, "patnet", checkpoint=checkpoint, **tuning)
        return create_method() if bundled else PublishedRateMethod(create_method, PATNET_LEARNING_RATES)

    def score(self, variant: str, on: list[Any] | None = None, **options: Any) -> Scores:
        return self.scores(partial(self.method, variant, **options), on=on, size=self.size)

    def trivial(self, on: list[Any] | None = None, size: int | None = None) -> dict[str, Scores]:
        return {
            name: self.scores(lambda _: method, on=on, trained=False, size=size or self.size)  # noqa: B023
            for name, method in trivial_segmenters().items()
        }

    def trained_scale(self, *, scored: bool = True, tuned: bool = True, seeds: int | None = None) -> str:
        steps = self.settings["branch"]["steps"] + (self.settings["start"] or {}).get("steps", 0)
        model = f"{self.settings['recipe']['backbone']} at {self.size} px"
        training = f"{model}, {counted(steps, 'training step')}, {counted(seeds or self.seeds, 'seed')}"
        if not scored:
            return f"{training}; {self.replicates} replicates of up to {self.settings['images']} images a domain"
        tuning = counted(self.settings["tuning"]["steps"], "fine-tuning step") if tuned else "no fine-tuning"
        return f"{training}; {self.episode_summary}, {tuning}"


class PublishedRateMethod:
    """A segmenter that fine-tunes at its paper's learning rate for each target, and at its default elsewhere."""

    task = "segmentation"

    def __init__(self, create_method: Callable[..., Any], learning_rates: Mapping[str, float]) -> None:
        self._create_method = create_method
        self._learning_rates = learning_rates
        self._default_method = create_method()
        self.record = self._default_method.record
        self.fit = self._default_method.fit
        self.network = self._default_method.network
        self.size = self._default_method.size

    def for_domain(self, domain: str, classes: Any) -> Any:
        if domain not in self._learning_rates or not self._default_method.steps:
            return self._default_method
        method = self._create_method(lr=self._learning_rates[domain])
        method.record["notes"].append(f"The fine-tuning rate is the paper's for {domain}, tuned on that target.")
        return method

    def __repr__(self) -> str:
        return repr(self._default_method)
