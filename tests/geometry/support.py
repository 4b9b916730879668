"""Targets and quantized runs for the tests of the geometry rules."""

import numpy as np
import onnx_ir as ir

from edgeexport.graph import GRID, Builder, operand, shape
from edgeexport.npu.placement import place
from tests.rewrite.helpers import TARGETS, run

J6M = TARGETS["j6m"]


def host_ops(model, target=J6M):
    return [node.op_type for node in place(model.graph, target)]


def highest_rank(model):
    return max(len(value.shape) for node in model.graph for value in node.outputs)


def run_with_int16_grids(model, feeds):
    """Run a copy in which each index grid is rounded as the quantizer rounds it."""
    model = model.clone()
    names, operands = Builder(model.graph), [np.array(1 / 32767, np.float32), np.array(0, np.int16)]
    for node in [
        node for node in model.graph if node.op_type == "GridSample" and GRID in node.metadata_props
    ]:
        grid = operand(node, 1)
        integers = names.insert(node, "QuantizeLinear", [grid, *operands], shape(grid), ir.DataType.INT16)
        node.replace_input_with(1, names.insert(node, "DequantizeLinear", [integers, *operands], shape(grid)))
    return run(model, feeds)
