"""Conditions that stay in the exported graph, so that a stand-in of fixed size cannot fail silently."""

import torch
from torch import Tensor

from edgeexport.capture.custom_ops import OWN_DOMAIN
from edgeexport.errors import UserError


def require(holds: Tensor, name: str, message: str) -> Tensor:
    """An int64 zero, to be added to an index that relies on `holds`. Otherwise an error, in any runtime.

    Ours give the `message`. Others report an index out of range in a Gather with this `name`.
    """
    if torch.compiler.is_exporting():
        return torch.onnx.ops.symbolic(
            f"{OWN_DOMAIN}::Require",
            (holds,),
            {"name": name, "message": message},
            dtype=torch.int64,
            shape=(),
            version=1,
        )
    if not holds:
        raise UserError(message)
    return holds.new_zeros((), dtype=torch.int64)
