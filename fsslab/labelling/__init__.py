"""From a few labelled pictures of one's own to labels for the rest."""

__lazy_modules__ = [
    "fsslab.labelling.opening",
    "fsslab.labelling.project",
    "fsslab.labelling.saved",
    "fsslab.labelling.trust",
]

from fsslab.labelling.batch import classify_files, segment_files
from fsslab.labelling.opening import open_project
from fsslab.labelling.project import LabelProject, MaskProject, Project
from fsslab.labelling.saved import load_predictor
from fsslab.labelling.trust import Trust, leave_one_out

__all__ = [
    "LabelProject",
    "MaskProject",
    "Project",
    "Trust",
    "classify_files",
    "leave_one_out",
    "load_predictor",
    "open_project",
    "segment_files",
]
