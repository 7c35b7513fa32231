"""Noise-contrastive estimation: samplers, the loss, and word vectors."""
