"""Writing up a finding: measurements become rows, and comparisons of rows become claims."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd

from fsslab.storage import Record
from fsslab.studies.finding import POSITIVE, Claim, Finding, Region
from fsslab.studies.measurement import Measurement, Scores
from fsslab.studies.study import Study

_KEYS = ["measure", "variant"]


class Row(NamedTuple):
    measure: str
    variant: str
    measurement: Measurement


class Draft:
    """A finding in the making. ``tables`` are those of the paper whose values stand beside ours."""

    def __init__(self, study: Study, title: str, source: str, tables: Sequence[int | str] = ()) -> None:
        self.study, self.title, self.source = study, title, f"{study.paper} {source}"
        known = published(study.paper)
        own = known[known["table"].isin(map(str, tables))]
        self._published = own.drop(columns="table").drop_duplicates([*_KEYS, "domain"])
        self._published_values: dict[tuple[str, str], dict[Any, float]] = {}
        for measure, variant, domain, value in self._published[[*_KEYS, "domain", "value"]].itertuples(index=False):
            self._published_values.setdefault((measure, variant), {})[domain] = value
        self._cells: list[Record] = []
        self._matched: list[Record] = []
        self._claims: list[Claim] = []
        self._caveats: dict[str, dict[str, None]] = {}
        self.notes: list[str] = []
        self.same_units = True

    def add(self, measure: str, variants: Mapping[str, Measurement], **position: float) -> dict[str, Row]:
        """Put rows in the table. ``x`` and ``y`` place them on a curve or a surface."""
        for variant, measurement in variants.items():
            domains = list(measurement.values)
            means = {name: own for name, own in self.study.groups(domains).items() if name == "mean" or own != domains}
            for group, members in ({d: [d] for d in domains} | (means if len(domains) > 1 else {})).items():
                cell = measurement.cell(members)
                key = {"measure": measure, "variant": variant, "domain": group}
                self._cells.append(key | position | {"value": cell.value, "margin": cell.margin})
                if (published_value := self._match_published(measure, variant, members)) is not None:
                    self._matched.append(key | {"value": published_value})
            for domain, parts in measurement.parts.items() if isinstance(measurement, Scores) else ():
                for note in parts[0].notes:
                    self._caveats.setdefault(note, {})[domain] = None
        return {variant: Row(measure, variant, measurement) for variant, measurement in variants.items()}

    def claim(
        self,
        text: str,
        row: Row,
        minus: Row | None = None,
        holds: Region = POSITIVE,
        *,
        group: str = "mean",
        published: float | None = None,
    ) -> None:
        """Judge a row, or its difference from another, in one domain or group. An absent group makes no claim."""
        domains = list(row.measurement.values)
        if not (members := ({d: [d] for d in domains} | self.study.groups(domains)).get(group)):
            return
        published = published if members == ["mean"] or self.study.find_paper_group(members) else None
        minuend, subtrahend = (
            self._match_published(term.measure, term.variant, members) if term else 0 for term in (row, minus)
        )
        if minuend is not None and subtrahend is not None:
            published = minuend - subtrahend
        if minus is None or minus.measure == row.measure:
            what = f"{row.measure}: {row.variant}" + (f" − {minus.variant}" if minus else "")
        else:
            what = f"{row.variant}: {row.measure} − {minus.measure}"
        effect = row.measurement.effect(members, minus.measurement if minus else None)
        self._claims.append(Claim(text, what + ("" if group == "mean" else f" ({group})"), effect, holds, published))

    def printed(self, row: Row, domain: str = "mean") -> float | None:
        """The paper's value for a row, if it has one."""
        return self._published_values.get((row.measure, row.variant), {}).get(domain)

    def printed_table(self, measure: str) -> pd.DataFrame:
        """The paper's variants × domains, without means."""
        own = self._published[self._published["measure"] == measure]
        return own.pivot(index="variant", columns="domain", values="value").filter(regex="^(?!mean)")

    def finish(self, scale: str, axes: Sequence[str] = (), also: Sequence[str] = ()) -> Finding:
        """The published table keeps the measures that we took, and ``also`` those."""
        table = pd.DataFrame(self._cells)
        shown = self._published[self._published["measure"].isin([*table["measure"], *also])].reset_index(drop=True)
        silent = ["The paper's text gives no values for this."] if shown.empty else []
        caveats = [f"{', '.join(domains)}: {note}" for note, domains in self._caveats.items()]
        notes = silent + self.notes + caveats
        scale = f"{self.study}; {scale}"
        return Finding(
            self.title,
            self.source,
            scale,
            table,
            shown,
            self._claims,
            notes,
            list(axes),
            self.same_units,
            self._matched,
        )

    def _match_published(self, measure: str, variant: str, domains: Sequence[str]) -> float | None:
        """Return the paper's value for exactly ``domains``: its printed mean, or the mean of its values for them."""
        values = self._published_values.get((measure, variant), {})
        if (group := self.study.find_paper_group(domains)) in values:
            return values[group]
        if all(domain in values for domain in domains):
            return fmean(values[domain] for domain in domains)
        is_source_measurement = list(domains) == [self.study.sources[0].name] and list(values) == ["mean"]
        return values["mean"] if is_source_measurement else None


@cache
def published(paper: str) -> pd.DataFrame:
    """A paper's tables as printed, one value a row. A mean that it leaves out is that of its domains."""
    wide = pd.read_csv(Path(__file__).parent / paper.lower() / "published.csv", dtype={"table": str})
    domains = wide.iloc[:, 3:].filter(regex="^(?!mean)")
    wide["mean"] = wide.get("mean", pd.Series(float("nan"), wide.index)).fillna(domains.mean(axis=1))
    long = wide.set_index(["table", *_KEYS]).rename_axis(columns="domain").stack().dropna()
    return long.rename("value").reset_index()
