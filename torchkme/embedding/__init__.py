"""Distributions as vectors: embeddings, their algebra, covariance operators, spectra, herding and selection."""

from torchkme.embedding._embedding import Embedding, Herd, joint

__all__ = ["Embedding", "Herd", "joint"]
