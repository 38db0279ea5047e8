"""Making a data set of what a loader found: its splits, and how it departs from the benchmark."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fsslab.data.classification.dataset import ClassificationDataset
from fsslab.data.classification.domains import DOMAINS
from fsslab.data.classification.sampler import Hierarchy
from fsslab.data.classification.sources import Source
from fsslab.data.classification.splits import Lookup, Splits, generate_splits, read_splits, rule_order
from fsslab.data.dataset import Classes


@dataclass
class Found:
    """What a loader found.

    Attributes:
        published: The benchmark's splits, where the layout tells them better than the class names do.
    """

    classes: Classes
    source: Source
    published: Splits | None = None
    hierarchy: Hierarchy | None = None
    left_out: Mapping[str, Sequence[str]] = field(default_factory=dict)
    notes: Sequence[str] = ()


def assemble(name: str, found: Found, lookup: Lookup) -> ClassificationDataset:
    domain, labels = DOMAINS.get(name), sorted(found.classes)
    published = found.published
    if domain and not published:
        published = {"test": labels} if domain.test_only else generate_splits(name, rule_order(name, labels))
    file = lookup.split_file(name)
    splits = read_splits(file, labels, numbered=bool(domain and domain.numbered)) if file else published
    owners = _owners(splits, labels)
    notes = [*_shortfall(name, found.classes), *found.notes]
    if domain and not splits:
        notes.append(
            f"There is no split file, and the published splits cannot be derived from these classes. "
            f"Put {name}_splits.json in the folder, or give splits=."
        )
    if file and published and owners != _owners(published, labels):
        notes.append(f"The splits of {file.name} are not the published ones.")
    if splits and (unlisted := [label for label in labels if label not in owners]):
        notes.append(f"{len(unlisted)} classes, such as {unlisted[0]!r}, are in no split.")
    return ClassificationDataset(
        name,
        {label: found.classes[label] for label in labels},
        found.source,
        splits={
            split: {label: found.classes[label] for label in labels if owners.get(label) == split}
            for split in splits or {}
        },
        treatment=domain.treatment if domain else None,
        hierarchy=found.hierarchy,
        left_out=found.left_out,
        off_protocol=notes,
    )


def _owners(splits: Splits | None, labels: Sequence[str]) -> dict[str, str]:
    present = set(labels)
    return {label: split for split, own in (splits or {}).items() for label in own if label in present}


def _shortfall(name: str, classes: Classes) -> list[str]:
    if name not in DOMAINS:
        return []
    here = len(classes), sum(map(len, classes.values()))
    full = sum(DOMAINS[name].classes), DOMAINS[name].images
    note = "This copy has {:,} classes and {:,} images; the benchmark has {:,} and {:,}."
    return [note.format(*here, *full)] if here != full else []
