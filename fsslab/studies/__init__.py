"""Questions as variants × data, answered in tidy tables."""

__lazy_modules__ = [
    "fsslab.studies.banks",
    "fsslab.studies.catalogue",
    "fsslab.studies.dfn.study",
    "fsslab.studies.flatfsl.study",
    "fsslab.studies.start",
]

from fsslab.studies.banks import compare_banks
from fsslab.studies.benchmark import notes, run_benchmark, seen_domains, summarise, trivial_segmenters
from fsslab.studies.catalogue import QUESTIONS, run
from fsslab.studies.dfn.study import SegmentationStudy
from fsslab.studies.domains import draw_episodes, load_domains, training_domains
from fsslab.studies.finding import Claim, Finding
from fsslab.studies.flatfsl.study import ClassificationStudy
from fsslab.studies.start import FirstLook

__all__ = [
    "QUESTIONS",
    "Claim",
    "ClassificationStudy",
    "Finding",
    "FirstLook",
    "SegmentationStudy",
    "compare_banks",
    "draw_episodes",
    "load_domains",
    "notes",
    "run",
    "run_benchmark",
    "seen_domains",
    "summarise",
    "training_domains",
    "trivial_segmenters",
]
