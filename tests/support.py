"""What the tests of several areas share."""

import numpy as np
from hypothesis import settings

seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def decibels(want, got):
    """The signal-to-noise ratio, computed apart from the check's own."""
    noise = np.square(np.subtract(got, want), dtype=float).sum()
    return 10 * np.log10(np.square(want, dtype=float).sum() / (noise + 1e-30))
