"""``fsslab train``, ``bank`` and ``urt``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fsslab
from fsslab.cli import options as o
from fsslab.errors import require_choice


def train(
    source: Annotated[str, Argument(help="A data set's folder, or a built-in name.")],
    out: Annotated[Path, Option(help="The checkpoint to write, NAME.safetensors.")],
    steps: o.Steps = None,
    batch_size: int | None = None,
    lr: float | None = None,
    schedule: Annotated[str | None, Option(help="constant or cosine.")] = None,
    method: Annotated[str | None, Option(help="Segmentation: dfn, patnet or fptrans.")] = None,
    adapter: Annotated[str | None, Option(help="Segmentation: dfn, none, or POSITION,DESIGN,CONNECTION.")] = None,
    sam: Annotated[str | None, Option(help="Segmentation: what SAM perturbs; svn, dfn, model or none.")] = None,
    objective: Annotated[str | None, Option(help="Classification: erm, sam, asam or bsam.")] = None,
    rho: Annotated[float | None, Option(help="SAM's radius.")] = None,
    backbone: o.Backbone = None,
    image_size: o.ImageSize = None,
    init: Annotated[Path | None, Option(help="A checkpoint to start from.")] = None,
    validation: Annotated[str | None, Option(help="Another data set to choose the best step on.")] = None,
    validate_every: Annotated[int | None, Option(help="Steps between validations; 0 keeps the last step.")] = None,
    split: o.Split = None,
    seed: o.Seed = None,
    device: o.Device = None,
    precision: o.Precision = None,
    data_options: o.DataOptions = None,
    force: o.Force = False,
    settings: o.Settings = None,
) -> None:
    """Train a segmentation head or a classification backbone. Run it again to resume."""
    options = o.gather(
        settings, steps=steps, batch_size=batch_size, lr=lr, schedule=schedule, adapter=adapter, sam=sam,
        objective=objective, rho=rho, backbone=backbone, image_size=image_size, init=init,
        method=method, validate_every=validate_every, seed=seed, device=device, precision=precision,
    )  # fmt: skip
    data = fsslab.load_dataset(source, split=split, **o.gather(data_options))
    print(data, flush=True)
    check = fsslab.load_dataset(validation) if validation else None
    check = check.narrow("val") if check and "val" in check.splits else check
    print(f"Wrote {fsslab.train(data, out, validation=check, force=force, **options)}")


def bank(
    sources: o.Sources,
    objective: Annotated[list[str] | None, Option(help="erm, sam, asam or bsam; by default erm and sam.")] = None,
    base: Annotated[str | None, Option(help="A timm name, resnet18-84 or a checkpoint.")] = None,
    fusion: Annotated[str, Option(help="none, finetune, lora or distill.")] = "finetune",
    preset: Annotated[str, Option(help="smoke, laptop or paper.")] = "laptop",
    method: Annotated[str, Option(help="The classifier that scores each bank.")] = "tsa",
    count: Annotated[int | None, Option(help="Tasks for each domain, in place of the preset's.")] = None,
    out: Annotated[Path | None, Option(help="A folder to keep the banks and the results in.")] = None,
    steps: o.Steps = None,
    device: o.Device = None,
    precision: o.Precision = None,
    data_options: o.DataOptions = None,
    force: o.Force = False,
    settings: o.Settings = None,
) -> None:
    """Build a backbone bank with each objective, and score it on seen and unseen domains."""
    from fsslab import studies
    from fsslab.cli.evaluate import present
    from fsslab.studies.banks import TASKS

    require_choice("preset", preset, TASKS)
    datasets = studies.load_domains(sources, "classification", **o.gather(data_options))
    episodes, passed_over = studies.draw_episodes(datasets, **TASKS[preset] | o.gather(count=count))
    options = o.gather(
        settings, base=base, fusion=fusion, preset=preset, steps=steps, device=device, precision=precision
    )
    grid = studies.compare_banks(
        datasets, episodes, objective or ("erm", "sam"), method=method, out=out, force=force, **options
    )
    print(f"Preset {preset}: {method} on banks fused by {fusion}, with PARC choosing the backbone on unseen domains.")
    present(grid, next(iter(grid)), passed_over, out)


def urt(
    bank: Annotated[Path, Argument(help="A bank's folder.")],
    sources: o.Sources,
    out: Annotated[Path, Option(help="The file to write, NAME.safetensors.")],
    steps: o.Steps = None,
    device: o.Device = None,
    precision: o.Precision = None,
    force: o.Force = False,
    settings: o.Settings = None,
) -> None:
    """Train URT's attention over a bank, on the data sets that have training classes."""
    from fsslab.studies import load_domains, training_domains
    from fsslab.training import train_urt

    datasets = training_domains(load_domains(sources, "classification"))
    options = o.gather(settings, steps=steps, device=device, precision=precision)
    print(f"Wrote {train_urt(bank, datasets, out, force=force, **options)}")
