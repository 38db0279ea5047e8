"""The findings of the DFN paper (Tong et al., 2025)."""
