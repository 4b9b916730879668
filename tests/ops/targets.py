"""A target that runs every op with an integer kernel, so that tests of kernels reach them all."""

from types import SimpleNamespace

from edgeexport.ops import lookup


def open_target(accumulator_bits=48):
    return SimpleNamespace(
        refusal=lambda node: None if lookup(node) and lookup(node).integer else "no integer kernel",
        accumulator_bits=lambda a_bits, b_bits: accumulator_bits,
        requantization_8=None,
    )
