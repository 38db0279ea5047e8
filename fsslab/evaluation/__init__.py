"""Scoring any method on episodes."""

from fsslab.estimates import Estimate, average
from fsslab.evaluation.audit import Audit, audit
from fsslab.evaluation.loop import evaluate
from fsslab.evaluation.results import Results, compare

__all__ = ["Audit", "Estimate", "Results", "audit", "average", "compare", "evaluate"]
