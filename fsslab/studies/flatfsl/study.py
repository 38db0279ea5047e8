"""FlatFSL's banks, at three sizes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from fsslab.backbones.architectures import MINIATURE
from fsslab.backbones.bank import GENERAL_DOMAIN, bank_members
from fsslab.classification import classifier
from fsslab.data import Episodes, load_dataset
from fsslab.data.classification import DOMAINS
from fsslab.ranks import alone
from fsslab.storage import Record
from fsslab.studies.domains import create_missing_data_error, held_out, load_installed_datasets
from fsslab.studies.measurement import Scores
from fsslab.studies.study import Study, counted
from fsslab.training import build_bank

_SYNTHETIC = [f"synthetic-{name}" for name in ("shapes", "glyphs", "weaves", "blooms", "signs")]
_SCRATCH = {"base": MINIATURE, "pretrained": False, "validate_every": 0}
_WAYS = 5
_SEEN_DOMAINS = tuple(name for name, domain in DOMAINS.items() if domain.classes[0])


class ClassificationStudy(Study):
    """Banks trained on the domains that have training classes, and scored on every domain's test classes.

    The small presets train a miniature ResNet from scratch, so that, as in the paper, all that a
    backbone knows comes from the objective under test. Choosing data sets changes what is scored, not what trains.
    """

    paper, task = "FlatFSL", "classification"
    paper_sources = _SEEN_DOMAINS
    paper_groups: ClassVar[dict[str, Sequence[str]]] = {
        "mean": list(DOMAINS),
        "mean seen": _SEEN_DOMAINS,
        "mean unseen": [name for name in DOMAINS if name not in _SEEN_DOMAINS],
    }
    presets: ClassVar[dict[str, Record]] = {
        "smoke": {
            **{"shots": 2, "count": 2, "seeds": 1, "replicates": 2, "images": 8, "probes": 2, "steps": 1},
            "tasks": {"queries": 2},
            "bank": _SCRATCH | {"steps": 1, "batch_size": 4},
            "bsam": {"micro_batch": 2},
            "vit": _SCRATCH | {"base": "vit_tiny_patch16_224", "image_size": 32, "steps": 1, "batch_size": 2},
            "urt": {"steps": 1},
            "selector": "ncc",
        },
        "laptop": {
            **{"shots": 5, "count": 18, "seeds": 1, "replicates": 3, "images": 64, "probes": 16, "steps": 10},
            "tasks": {},
            "bank": _SCRATCH | {"steps": 200, "batch_size": 32, "lr": 0.05},
            "bsam": {"lr": 0.1, "micro_batch": 16},
            "vit": {
                "base": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
                **{"image_size": 64, "steps": 25, "batch_size": 16, "lr": 0.001, "validate_every": 0},
            },
            "urt": {"steps": 200},
            "selector": "ncc",
        },
        "paper": {
            **{"shots": None, "count": 600, "seeds": 1, "replicates": 3, "images": 1024, "probes": 100, "steps": 40},
            "tasks": {},
            "bank": {},
            "bsam": {},
            "vit": {"base": "vit_small_patch16_224.dino", "steps": 10_000, "batch_size": 64, "lr": 0.001},
            "urt": {},
            "selector": "tsa",
        },
    }

    def _find_data(self) -> tuple[list[Any], list[Any]]:
        self._banks: dict[tuple[str, str, bool, int], Path] = {}
        installed = None if self.preset == "smoke" else load_installed_datasets("classification")
        if installed is None:
            names = [*_SYNTHETIC[:3], _SYNTHETIC[-1]] if self.preset == "smoke" else _SYNTHETIC
            found = list(map(load_dataset, names))
            seen = found[:-1]
        else:
            found = list(installed.values())
            if not (seen := [data for data in found if "train" in data.splits]):
                raise create_missing_data_error("a classification dataset with a train split")
        seen.sort(key=lambda data: data.name != GENERAL_DOMAIN)
        ordered = seen + [data for data in found if data not in seen]
        return seen, [data for data in ordered if len(held_out(data).classes) >= _WAYS]

    def _draw(self, data: Any, count: int) -> Episodes:
        return data.episodes(self.shots, count, **self.settings["tasks"])

    @property
    def unseen(self) -> list[Any]:
        return [data for data in self.targets if data.name not in {source.name for source in self.sources}]

    def groups(self, domains: Sequence[str]) -> dict[str, list[str]]:
        seen = [name for name in domains if name in {data.name for data in self.sources}]
        groups = {"mean seen": seen, "mean unseen": [name for name in domains if name not in seen]}
        return {name: members for name, members in groups.items() if members} | super().groups(domains)

    @alone()
    def bank(self, fusion: str, objective: str, seed: int, *, vit: bool = False) -> Path:
        if (key := (fusion, objective, vit, seed)) not in self._banks:
            options = self.settings["vit" if vit else "bank"] | (self.settings["bsam"] if objective == "bsam" else {})
            preset = "paper" if self.preset == "paper" and not vit else "laptop"
            self._banks[key] = build_bank(
                self.sources,
                fusion=fusion,
                objective=objective,
                seed=seed,
                preset=preset,
                progress=self.progress,
                **options,
            )
        return self._banks[key]

    def members(self, objective: str, seed: int) -> dict[str, Path]:
        """Each training domain's own backbone, trained on it alone."""
        return bank_members(self.bank("none", objective, seed))

    def method(self, name: str, checkpoint: Any, **options: Any) -> Any:
        steps = {"steps": self.settings["steps"]} if name in ("tsa", "pa", "sur") else {}
        return classifier(name, checkpoint=checkpoint, **steps | options)

    def score(self, name: str, fusion: str, objective: str, on: list[Any] | None = None) -> Scores:
        return self.scores(lambda seed: self.method(name, self.bank(fusion, objective, seed)), on=on)

    def scale(self, *, scored: bool = True, adapted: bool = True, vit: bool = False) -> str:
        bank = self.settings["vit" if vit else "bank"]
        model = f"{bank['base']}, {counted(bank['steps'], 'step')} a domain" if bank else "the paper's recipes"
        training = f"{model}, {counted(self.seeds, 'seed')}"
        if not scored:
            return f"{training}; {self.replicates} replicates of {self.settings['images']} images a domain"
        kind = f"{_WAYS}-way {self.shots}-shot" if self.shots else "varying-way varying-shot"
        adaptation = "" if vit or not adapted else f", {counted(self.settings['steps'], 'adaptation step')}"
        return f"{training}; {counted(self.count, f'{kind} task')} a domain{adaptation}"
