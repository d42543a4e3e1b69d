"""A model at a glance: as a table of text, in a notebook, and as a page that draws its graph."""

from layerbook.summary.rows import Row
from layerbook.summary.summary import Summary, at_a_glance, summarize

__all__ = ["Row", "Summary", "at_a_glance", "summarize"]
