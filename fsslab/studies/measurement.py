"""One variant's numbers in each domain, and what can be inferred from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from fsslab.analysis import seed_fluctuation
from fsslab.estimates import Estimate, average, sample_mean
from fsslab.evaluation import Results, compare


@dataclass(eq=False)
class Measurement:
    """``values`` has a column for each domain and a row for each replicate.

    Replicates see different images and, where a study has several training seeds, different models.
    """

    values: pd.DataFrame

    def cell(self, domains: Sequence[str]) -> Estimate:
        """The mean of some domains, as a table shows it."""
        return self.effect(domains)

    def effect(self, domains: Sequence[str], minus: Any = None) -> Estimate:
        """That mean, or its paired difference from another variant's, as a claim is judged."""
        values = self.values if minus is None else self.values - minus.values
        return sample_mean(values[list(domains)].mean(axis=1).to_numpy())


def measurements(records: Sequence[Mapping[str, Any]]) -> dict[str, Measurement]:
    """Each number in records of a ``replicate`` and a ``domain``, averaged where several share those."""
    table = pd.DataFrame(records)
    means = table.groupby(["replicate", "domain"]).mean()
    return {name: Measurement(means[name].unstack()[table["domain"].unique()]) for name in means}


class Exact(Measurement):
    """A count, which has no error."""

    def effect(self, domains: Sequence[str], minus: Any = None) -> Estimate:
        return Estimate(super().effect(domains, minus).value, 0)


class Spread(Measurement):
    """Best minus worst over the rows, which are training seeds on the same episodes. Claims vary over domains."""

    def cell(self, domains: Sequence[str]) -> Estimate:
        return average(seed_fluctuation(self.values[domain].tolist()) for domain in domains)

    def effect(self, domains: Sequence[str], minus: Any = None) -> Estimate:
        ranges = [self.cell([d]).value - (0 if minus is None else minus.cell([d]).value) for d in domains]
        return sample_mean(ranges)


@dataclass(eq=False)
class Scores(Measurement):
    """A method's results. A cell's interval is over episodes.

    Where replicates are different training seeds, a claim takes the wider of that and the interval over seeds.
    """

    parts: Mapping[str, Sequence[Results]]
    across_seeds: bool
    metric: str | None = None

    @classmethod
    def of(cls, parts: Mapping[str, Sequence[Results]], across_seeds: bool, metric: str | None = None) -> Self:
        """From each domain's results, one for each replicate."""
        values = {domain: [part.estimate(metric).value for part in own] for domain, own in parts.items()}
        return cls(pd.DataFrame(values), parts, across_seeds, metric)

    def under(self, metric: str) -> Self:
        return self.of(self.parts, self.across_seeds, metric)

    def pooled(self, domain: str) -> Results:
        tables = [part.table.assign(key=f"{i} " + part.table["key"]) for i, part in enumerate(self.parts[domain])]
        return replace(self.parts[domain][0], table=pd.concat(tables, ignore_index=True))

    @property
    def seconds(self) -> Measurement:
        """For one episode, from fitting to scoring."""
        each = {d: [part.record["seconds"] / len(part.table) for part in own] for d, own in self.parts.items()}
        return Measurement(pd.DataFrame(each))

    def cell(self, domains: Sequence[str]) -> Estimate:
        return average(self.pooled(domain).estimate(self.metric) for domain in domains)

    def effect(self, domains: Sequence[str], minus: Any = None) -> Estimate:
        by_replicate = super().effect(domains, minus)
        if minus is None:
            pooled = self.cell(domains)
        elif isinstance(minus, Scores) and minus.metric == self.metric:
            pooled = average(compare(self.pooled(d), minus.pooled(d), self.metric) for d in domains)
        else:
            return replace(by_replicate, value=self.cell(domains).value - minus.cell(domains).value)
        across_seeds = self.across_seeds or (minus is not None and minus.across_seeds)
        wider = across_seeds and by_replicate.margin > pooled.margin
        return replace(by_replicate, value=pooled.value) if wider else pooled
