"""The damage that each choice of 8 bits does, as the allocator needs it."""

import math
from dataclasses import dataclass, field

import onnx_ir as ir

from edgeexport.graph import is_constant
from edgeexport.quantize.build import constant_encoding
from edgeexport.quantize.flow import Tap, is_index_grid, tapped
from edgeexport.quantize.ranges import Ranges


@dataclass
class Damage:
    """All figures are on top of `floor`, which remains with everything in 16 bits."""

    taps: dict[Tap, float] = field(default_factory=dict)  # if the values that reach the tap have had 8 bits
    stored: dict[ir.Value, float] = field(default_factory=dict)  # more, where unlike parts then share a range
    floor: float = 0.0


def tabulate_damage(ranges: Ranges) -> Damage:
    flow, damage = ranges.flow, Damage()
    for tap in flow.all_taps():
        value = tapped(tap)
        unit = flow.units.get(tap[0]) if isinstance(tap, tuple) else None
        if isinstance(tap, tuple) and tap[1] == 1 and tap[0] in ranges.sensitivity.weights:
            damage.taps[tap] = ranges.sensitivity.weights[tap[0]]
            continue
        if is_index_grid(tap):  # exact in 16 bits
            damage.taps[tap] = math.inf
            continue
        if isinstance(tap, tuple) and unit is not None and is_constant(value):
            narrow, wide = (
                ranges.damage(tap, constant_encoding(ranges, unit, tap, bits)) for bits in (8, 16)
            )
        else:
            narrow, wide = (ranges.damage(tap, ranges.encoding(value, bits)) for bits in (8, 16))
        damage.floor += wide
        damage.taps[tap] = max(narrow - wide, 0.0)
    for value, writer in flow.writer.items():
        moved = [tap for tap in flow.taps(value) if tapped(tap) is not value]
        if len(moved) > 1 and not writer.moves:
            shared = sum(ranges.damage(tap, ranges.encoding(value, 8)) for tap in moved)
            damage.stored[value] = max(shared - sum(damage.taps[tap] for tap in moved), 0.0)
    return damage
