"""Every rule and step. At one node, the rules are tried in this order."""

from collections.abc import Callable

from edgeexport.rewrite import (
    activations,
    affine,
    arithmetic,
    broadcasts,
    folding,
    layers,
    norms,
    slices,
    views,
)
from edgeexport.rewrite.engine import Engine
from edgeexport.rewrite.rule import Rule, Stage

RULES: tuple[Rule, ...] = (
    *folding.RULES,
    *views.RULES,
    *slices.RULES,
    *arithmetic.RULES,
    *broadcasts.RULES,
    *activations.RULES,
    *norms.RULES,
    *layers.RULES,
    *affine.RULES,
)

STEPS: tuple[tuple[Stage, Callable[[Engine], None]], ...] = ()
"""Work on the whole graph, each after the stage named with it. The baseline runs none."""
