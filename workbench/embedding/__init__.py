"""Sentence embeddings and the search over them."""
