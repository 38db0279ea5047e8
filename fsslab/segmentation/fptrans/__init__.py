"""FPTrans (Zhang et al., 2022), the transformer that the DFN paper's Table 15 builds on."""

from fsslab.segmentation.fptrans.method import FPTrans, fptrans

__all__ = ["FPTrans", "fptrans"]
