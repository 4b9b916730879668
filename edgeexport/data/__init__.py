"""Samples from images, arrays and data sets, preprocessed in one place and loaded one at a time."""

from edgeexport.data.sample import Labels, Lazy, Sample

__all__ = ["Labels", "Lazy", "Sample"]
