"""What a study finds: our table, the published one, and a verdict on each claim."""

import math
from dataclasses import asdict, dataclass
from typing import Self

import pandas as pd

from fsslab.estimates import Estimate
from fsslab.storage import PathLike, Record, load_json, save_json

Region = tuple[float, float]
POSITIVE: Region = 0, math.inf
NEGATIVE: Region = -math.inf, 0


@dataclass(frozen=True)
class Claim:
    """A paper's statement, as the open region in which it puts one measured effect.

    Attributes:
        what: The effect's definition.
        published: The same effect in the paper's own table, if it gives the values.
    """

    text: str
    what: str
    effect: Estimate
    holds: Region = POSITIVE
    published: float | None = None

    @property
    def verdict(self) -> str:
        """``supported`` if the 95% interval lies in the region, ``contradicted`` if outside, else ``inconclusive``."""
        (low, high), (least, most) = self.effect.interval, self.holds
        if least < low and high < most:
            return "supported"
        return "contradicted" if high <= least or low >= most else "inconclusive"


@dataclass(frozen=True, repr=False, eq=False)
class Finding:
    """One question, answered.

    Attributes:
        source: The paper's tables and figures that ask it.
        scale: The preset, data and sizes that made this answer.
        table: Ours: ``measure``, ``variant``, ``domain``, ``value`` and ``margin``, which is half the 95% interval.
            Curves have an ``x``, and surfaces also a ``y``.
        published: The paper's, in the same columns but for ``margin``. It is empty where the text gives no values.
        axes: What ``x`` and ``y`` are; or, with neither, two measures to plot against each other.
        matched: The published ``measure``, ``variant``, ``domain`` and ``value`` for the same domains as each row of
            ``table``. It is None in files that predate it.
        same_units: Whether the published values are measured as ours are, so that one axis can show both.
    """

    title: str
    source: str
    scale: str
    table: pd.DataFrame
    published: pd.DataFrame
    claims: list[Claim]
    notes: list[str]
    axes: list[str]
    same_units: bool = True
    matched: list[Record] | None = None

    def get_matched_published(self) -> pd.DataFrame:
        """Return the published values that cover the same domains as ours, in the columns of ``published``."""
        if self.matched is not None:
            return pd.DataFrame(self.matched, columns=["measure", "variant", "domain", "value"])
        our_domains, paper_domains = (
            {domain for domain in table.get("domain", ()) if not domain.startswith("mean")}
            for table in (self.table, self.published)
        )
        return (
            self.published
            if our_domains == paper_domains
            else self.published[self.published["domain"].isin(paper_domains)]
        )

    @property
    def verdicts(self) -> pd.DataFrame:
        """One row a claim."""
        return pd.DataFrame(
            {
                "source": self.source,
                "claim": claim.text,
                "effect": claim.what,
                "holds_from": claim.holds[0],
                "holds_to": claim.holds[1],
                "published": claim.published,
                "value": claim.effect.value,
                "margin": claim.effect.margin,
                "verdict": claim.verdict,
            }
            for claim in self.claims
        )

    def to_record(self) -> Record:
        """Return this finding as JSON data."""
        tables = {name: getattr(self, name).to_dict("list") for name in ("table", "published")}
        return vars(self) | tables | {"claims": [asdict(claim) for claim in self.claims]}

    def save(self, path: PathLike) -> None:
        save_json(path, "finding", self.to_record())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        stored = load_json(path, "finding")
        tables = {name: pd.DataFrame(stored[name]) for name in ("table", "published")}
        claims = [
            Claim(**claim | {"effect": Estimate(**claim["effect"]), "holds": tuple(claim["holds"])})
            for claim in stored["claims"]
        ]
        stored.update(tables, claims=claims)
        return cls(**stored)

    def __repr__(self) -> str:
        lines = [f"{c.verdict}: {c.text} ({c.effect.value:+.3g} ± {c.effect.margin:.2g})" for c in self.claims]
        return "\n  ".join([f"{self.title} ({self.source})", self.scale, *lines, *self.notes])
