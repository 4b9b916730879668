"""Judging an export against its source: output kinds, figures with intervals, and the diagnosis."""

from edgeexport.verify.judge import Judge
from edgeexport.verify.kinds import infer_kinds
from edgeexport.verify.verdict import Figure, Verdict

__all__ = ["Figure", "Judge", "Verdict", "infer_kinds"]
