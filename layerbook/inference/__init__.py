"""Running a model on files: run configs and inputs of every kind in, rows of results out."""

from layerbook.inference.config import RunConfig
from layerbook.inference.evaluating import Evaluation, evaluate
from layerbook.inference.job import Job, Report, run
from layerbook.inference.predicting import predict, preprocess
from layerbook.inference.rows import Detection, Prediction, Row

__all__ = [
    "Detection",
    "Evaluation",
    "Job",
    "Prediction",
    "Report",
    "Row",
    "RunConfig",
    "evaluate",
    "predict",
    "preprocess",
    "run",
]
