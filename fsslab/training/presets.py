"""The settings of each stage of building a bank, at three sizes."""

from typing import Any

from fsslab.errors import InputError, require_choice
from fsslab.training.distillation import Weighting

PRESETS = ("smoke", "laptop", "paper")

_SGD = "batch_size", "lr", "steps", "restart"
_SUR = {
    "ilsvrc_2012": (64, 0.03, 480_000, 48_000),
    "omniglot": (16, 0.03, 50_000, 3_000),
    "aircraft": (8, 0.03, 50_000, 3_000),
    "cu_birds": (16, 0.03, 50_000, 3_000),
    "dtd": (32, 0.03, 50_000, 1_500),
    "quickdraw": (64, 0.01, 480_000, 48_000),
    "fungi": (32, 0.03, 480_000, 15_000),
    "vgg_flower": (8, 0.03, 50_000, 1_500),
}
"""SUR's, which made FlatFSL's ERM backbones."""
_TABLE_8 = _SUR | {"ilsvrc_2012": (128, 0.01, 480_000, 48_000)}
_TABLE_8_RHO = dict(zip(_SUR, (0.05, 0.01, 0.1, 0.1, 0.1, 0.05, 0.05, 0.1), strict=True))
_TABLE_9 = {
    "ilsvrc_2012": (500, 0.1, 250_000, 50_000),
    "omniglot": (200, 0.1, 10_000, 2_000),
    "aircraft": (200, 0.5, 5_000, 1_000),
    "cu_birds": (200, 0.5, 5_000, 1_000),
    "dtd": (200, 0.1, 5_000, 1_000),
    "quickdraw": (200, 0.5, 30_000, 6_000),
    "fungi": (200, 0.1, 30_000, 6_000),
    "vgg_flower": (200, 0.1, 5_000, 1_000),
}
_TABLE_9_PRIOR = dict(zip(_SUR, (100, 100, 10, 10, 10, 50, 50, 10), strict=True))
_TABLE_10 = {
    "omniglot": (16, 0.01, 10_000, 2_000),
    "aircraft": (8, 0.001, 10_000, 2_000),
    "cu_birds": (16, 0.001, 10_000, 2_000),
    "dtd": (32, 0.001, 10_000, 1_000),
    "quickdraw": (64, 0.005, 100_000, 5_000),
    "fungi": (32, 0.01, 80_000, 5_000),
    "vgg_flower": (8, 0.001, 10_000, 2_000),
}
_TABLE_11 = {
    "omniglot": (16, 0.005, 40_000, 2_000),
    "aircraft": (8, 0.005, 40_000, 2_000),
    "cu_birds": (16, 0.005, 10_000, 2_000),
    "dtd": (32, 0.001, 10_000, 2_000),
    "quickdraw": (64, 0.01, 100_000, 5_000),
    "fungi": (32, 0.005, 80_000, 5_000),
    "vgg_flower": (8, 0.001, 10_000, 2_000),
}
_TABLE_12 = {
    "omniglot": (16, 0.01, 20_000, 2_000),
    "aircraft": (8, 0.001, 20_000, 2_000),
    "cu_birds": (16, 0.001, 20_000, 2_000),
    "dtd": (32, 0.001, 20_000, 1_000),
    "quickdraw": (64, 0.01, 100_000, 5_000),
    "fungi": (32, 0.01, 80_000, 5_000),
    "vgg_flower": (8, 0.001, 10_000, 2_000),
}
_URL = 64, 0.03, 240_000, 48_000
_URL_WEIGHTINGS = {"ilsvrc_2012": Weighting(7, 4, 5)} | dict.fromkeys(
    ("omniglot", "quickdraw", "fungi"), Weighting(periods=2)
)

_SMALL: dict[str, dict[str, Any]] = {
    "smoke": {"batch_size": 4, "lr": 0.01, "steps": 2, "validate_every": 2, "validation_episodes": 2},
    "laptop": {"batch_size": 32, "lr": 0.01, "steps": 150, "validate_every": 50, "validation_episodes": 50},
}


def stage_settings(preset: str, fusion: str, objective: str, domain: str) -> dict[str, Any]:
    """Options of a ``BackboneRecipe``. The small presets treat every domain and objective alike.

    ``paper`` has FlatFSL's Tables 8-12. They leave some pairs out: adaptive SAM takes SAM's schedule with its own
    ρ, and b-SAM fine-tunes on SAM's.
    """
    require_choice("preset", preset, PRESETS)
    settings: dict[str, Any] = {"objective": objective} | ({"lora_rank": 10} if fusion == "lora" else {})
    if preset != "paper":
        return settings | _SMALL[preset]
    table = {
        "none": {"erm": _SUR, "bsam": _TABLE_9}.get(objective, _TABLE_8),
        "finetune": _TABLE_10 if objective == "erm" else _TABLE_12,
        "lora": _TABLE_11,
        "distill": {domain: _URL},
    }[fusion]
    if domain not in table:
        raise InputError(
            f"The paper gives no settings for {domain} with fusion={fusion!r}; it has them for {', '.join(table)}. "
            "Use preset='laptop' with your own `steps`."
        )
    settings |= dict(zip(_SGD, table[domain], strict=True)) | {"validate_every": table[domain][3], "keep_start": False}
    if objective == "sam" and fusion == "none":
        settings["rho"] = _TABLE_8_RHO[domain]
    if objective == "bsam" and domain in _TABLE_9_PRIOR:
        settings["prior_precision"] = _TABLE_9_PRIOR[domain]
    return settings


def weighting(preset: str, domain: str) -> Weighting:
    """URL's, which suit the full data sets' very unequal sizes. The small presets weigh domains equally."""
    return _URL_WEIGHTINGS.get(domain, Weighting()) if preset == "paper" else Weighting()
