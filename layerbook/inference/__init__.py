"""Running a model on files: run configs, images and arrays in, rows of results out."""

from layerbook.inference.config import RunConfig
from layerbook.inference.job import Job, Report, run
from layerbook.inference.predicting import predict
from layerbook.inference.rows import Prediction, Row

__all__ = ["Job", "Prediction", "Report", "Row", "RunConfig", "predict", "run"]
