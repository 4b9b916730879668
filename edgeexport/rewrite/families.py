"""Every rule and step. At one node, the rules are tried in this order."""

from collections.abc import Callable

from edgeexport.rewrite import folding
from edgeexport.rewrite.engine import Engine
from edgeexport.rewrite.rule import Rule, Stage

RULES: tuple[Rule, ...] = (*folding.RULES,)

STEPS: tuple[tuple[Stage, Callable[[Engine], None]], ...] = ()
"""Work on the whole graph, each after the stage named with it. The baseline runs none."""
