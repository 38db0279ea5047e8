"""The outcome of an evaluation, and paired comparison."""

import warnings
from dataclasses import dataclass

import pandas as pd

from fsslab.errors import InputError
from fsslab.estimates import Estimate
from fsslab.evaluation.statistics import estimate
from fsslab.storage import PathLike, Record, load_json, save_json


@dataclass(frozen=True, repr=False, eq=False)
class Results:
    """One method on one list of episodes.

    Attributes:
        table: One row an episode. Its ``key`` is a hash of the episode's samples.
        record: The ``method``, ``data`` and ``episodes`` that made the table, and the ``seconds`` it took.
    """

    table: pd.DataFrame
    record: Record

    @property
    def task(self) -> str:
        return self.record["data"]["task"]

    @property
    def score(self) -> float:
        """Class-wise mIoU or accuracy, in percent."""
        return self.estimate().value

    @property
    def interval(self) -> tuple[float, float]:
        """The score's 95% interval over episodes."""
        return self.estimate().interval

    @property
    def fb_iou(self) -> float:
        return self.estimate("fb_iou").value

    @property
    def per_class(self) -> pd.Series:
        """Each class's IoU in percent. Their mean is the segmentation score."""
        if self.task != "segmentation":
            raise InputError("Only segmentation results have classes of their own. See `table` for each episode.")
        areas = self.table.groupby("class")[["intersection", "union"]].sum()
        return (100 * areas["intersection"] / areas["union"].clip(lower=1)).rename("iou")

    @property
    def notes(self) -> list[str]:
        """What a reader must know before quoting the score."""
        data = self.record["data"]
        notes = ["The data are synthetic."] if data["synthetic"] else []
        if self.record["episodes"].get("placeholder"):
            notes.append("Each class only repeats one image, so queries equal supports and the score is meaningless.")
        return (
            notes + [f"Off protocol: {note}" for note in data["off_protocol"]] + self.record["method"].get("notes", [])
        )

    def estimate(self, metric: str | None = None) -> Estimate:
        """``miou``, ``fb_iou``, ``pooled_iou`` or ``episode_iou``; or ``accuracy``."""
        return estimate(self.task, metric, _in_order(self.table))

    def save(self, path: PathLike) -> None:
        save_json(path, "results", {"record": self.record, "table": self.table.to_dict("list")})

    @classmethod
    def load(cls, path: PathLike) -> "Results":
        stored = load_json(path, "results")
        return cls(pd.DataFrame(stored["table"]), stored["record"])

    def __repr__(self) -> str:
        if self.task == "segmentation":
            score = f"mIoU {self.estimate()}, FB-IoU {self.estimate('fb_iou')}"
        else:
            score = f"accuracy {self.estimate()}"
        what = f"{self.record['method']['name']} on {self.record['data']['name']}, {len(self.table)} episodes"
        return "\n  ".join([f"{what}: {score}", *self.notes])


def compare(results: Results, baseline: Results, metric: str | None = None) -> Estimate:
    """How far ``results`` is above ``baseline`` on the same episodes, with a paired interval and p-value."""
    ours, theirs = _in_order(results.table), _in_order(baseline.table)
    if ours["key"].tolist() != theirs["key"].tolist():
        raise InputError("These results come from different episodes. Evaluate both methods on the same ones.")
    sizes = [tuple(entry.record.get("size") or ()) or None for entry in (results, baseline)]
    if sizes[0] != sizes[1]:
        raise InputError(
            f"`results` was scored at size={sizes[0]} and `baseline` at size={sizes[1]}. "
            "Pass the same `size` to both calls of `evaluate`."
        )
    if results.record["data"]["fingerprint"] != baseline.record["data"]["fingerprint"]:
        warnings.warn("These results come from different copies of the data: their fingerprints differ.", stacklevel=2)
    return estimate(results.task, metric, ours, minus=theirs)


def _in_order(table: pd.DataFrame) -> pd.DataFrame:
    """So that no score or interval depends on the order in which episodes ran."""
    return table.sort_values("key")
