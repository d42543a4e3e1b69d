"""`quantize`: from sample inputs, which layers can be Int8. `choosing` has the method."""

from layerbook.quantizing.choosing import quantize
from layerbook.quantizing.report import Report

__all__ = ["Report", "quantize"]
