"""From a float graph and samples to an integer program. `docs/quantization.md` explains the method."""

from edgeexport.quantize.fixed import data_free_widths
from edgeexport.quantize.quantizer import Quantized, quantize
from edgeexport.quantize.search import CurvePoint

__all__ = ["CurvePoint", "Quantized", "data_free_widths", "quantize"]
