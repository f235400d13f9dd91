"""Fused CPU kernels for convolutional networks, compiled for this processor when first used."""
