"""Every rule and step. At one node, the rules are tried in this order."""

from collections.abc import Callable

from edgeexport.rewrite import (
    activations,
    affine,
    alignment,
    arithmetic,
    attention,
    branches,
    broadcasts,
    coordinates,
    deformable,
    einsum,
    ends,
    folding,
    gathers,
    host,
    layers,
    logits,
    lowering,
    masks,
    nearest,
    norms,
    perspective,
    pixels,
    ranks,
    rig,
    sampling,
    scatters,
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
    *branches.RULES,
    *einsum.RULES,
    *masks.RULES,
    *attention.RULES,
    *logits.RULES,
    *perspective.RULES,
    *ends.RULES,
    *deformable.RULES,  # it reads queries and points off a grid that `sampling` then makes one list
    *sampling.RULES,
    *scatters.RULES,
    *gathers.RULES,
    *coordinates.RULES,
    *lowering.RULES,
    *alignment.RULES,
    *ranks.RULES,
)

STEPS: tuple[tuple[Stage, Callable[[Engine], None]], ...] = (
    (Stage.FOLD, pixels.take_pixels),
    (Stage.FOLD, rig.fold_fixed),
    (Stage.TUNE, rig.hoist),
    (Stage.TUNE, nearest.mark_lookups),
    (Stage.TUNE, host.index_grids),
    (Stage.TUNE, ends.pose_arithmetic),
    (Stage.TUNE, host.projections),
    (Stage.TUNE, host.mask_geometry),
    (Stage.TUNE, host.infinite_outputs),
    (Stage.TUNE, ends.final_selection),
    (Stage.TUNE, host.decoding),
    (Stage.TUNE, host.refusals),
    (Stage.TUNE, alignment.advise),
)
"""Work on the whole graph, each after the stage named with it. The baseline runs none."""
