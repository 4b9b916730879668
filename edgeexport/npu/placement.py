"""Which nodes stay on the host, and why."""

import onnx_ir as ir

from edgeexport.graph import HOST, RIG
from edgeexport.npu.target import Target


def host_reason(node: ir.Node, target: Target) -> str | None:
    if RIG in node.metadata_props:
        return node.metadata_props.get(HOST) or "runs only when the rig changes"
    return node.metadata_props.get(HOST) or target.refusal(node)


def place(graph: ir.Graph, target: Target) -> dict[ir.Node, str]:
    """The host's nodes with their reasons, in the graph's order. All others run on the NPU."""
    return {node: reason for node in graph if (reason := host_reason(node, target))}
