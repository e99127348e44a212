"""The public interface for declaring a method, built-in or plug-in; see docs/plugins.md. It does not import torch."""

from synthfaces.core.settings import File, Model, Name, Names, Weights
from synthfaces.methods.base import (
    GUIDED_BY,
    LEARNED_ELSEWHERE_FROM,
    LEARNS_FROM,
    DatasetMethod,
    FilteredDataset,
    GeneratorMethod,
    Method,
    Metric,
    ModelMethod,
    QualityAlgorithm,
    RecognizerMethod,
    Ref,
    Resources,
    ValidationContext,
)
from synthfaces.methods.generators.protocols import ClassConditional, Editable, Generator, JointSampling
from synthfaces.methods.job import Job, Summary
from synthfaces.methods.registry import register

__all__ = [
    "GUIDED_BY",
    "LEARNED_ELSEWHERE_FROM",
    "LEARNS_FROM",
    "ClassConditional",
    "DatasetMethod",
    "Editable",
    "File",
    "FilteredDataset",
    "Generator",
    "GeneratorMethod",
    "Job",
    "JointSampling",
    "Method",
    "Metric",
    "Model",
    "ModelMethod",
    "Name",
    "Names",
    "QualityAlgorithm",
    "RecognizerMethod",
    "Ref",
    "Resources",
    "Summary",
    "ValidationContext",
    "Weights",
    "register",
]  # fmt: skip
