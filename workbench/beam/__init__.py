"""Beam search, and the decoders that feed it."""
