"""Sharpness-aware optimisers for any PyTorch model."""

from fsslab.optim.bsam import BayesianSAM
from fsslab.optim.perturbations import Ball, SingularValues
from fsslab.optim.sam import SAM

__all__ = ["SAM", "Ball", "BayesianSAM", "SingularValues"]
