"""Measurements of any PyTorch model. Each works on a copy in inference mode, so the model stays untouched."""

from fsslab.analysis.cost import count_flops, count_parameters, flops_of
from fsslab.analysis.curvature import hessian_trace, top_eigenvalues
from fsslab.analysis.domains import domain_similarity, mmd, proxy_distance
from fsslab.analysis.landscape import loss_fluctuation, loss_landscape
from fsslab.analysis.robustness import seed_fluctuation, shift_style, style_robustness
from fsslab.analysis.similarity import cka, layer_cka
from fsslab.analysis.taps import activations

__all__ = [
    "activations",
    "cka",
    "count_flops",
    "count_parameters",
    "domain_similarity",
    "flops_of",
    "hessian_trace",
    "layer_cka",
    "loss_fluctuation",
    "loss_landscape",
    "mmd",
    "proxy_distance",
    "seed_fluctuation",
    "shift_style",
    "style_robustness",
    "top_eigenvalues",
]
