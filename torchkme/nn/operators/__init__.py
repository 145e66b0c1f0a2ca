"""Layers that learn from data by one regularised solve."""

from torchkme.nn.operators._bayes import KernelBayesRule
from torchkme.nn.operators._conditional import ConditionalMeanEmbedding
from torchkme.nn.operators._filter import KernelBayesFilter
from torchkme.nn.operators._gaussian_process import GaussianProcess, ProcessValues
from torchkme.nn.operators._koopman import Koopman
from torchkme.nn.operators._machine import KernelMachine
from torchkme.nn.operators._ridge import KernelRidge

__all__ = [
    "ConditionalMeanEmbedding",
    "GaussianProcess",
    "KernelBayesFilter",
    "KernelBayesRule",
    "KernelMachine",
    "KernelRidge",
    "Koopman",
    "ProcessValues",
]
