"""Pretrained and trained networks: feature pyramids for segmentation, and embeddings for classification."""
