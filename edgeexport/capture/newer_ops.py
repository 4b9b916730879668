"""Ops that came after opset 21, such as the fused Attention, replaced by the standard's definitions."""

from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from edgeexport.graph import OPSET

DOMAIN = "edgeexport.definition"


def inline_newer_ops(model: ir.Model) -> None:
    """In place, before the opset is lowered. The rewrite rules then simplify the definitions."""
    version = model.opset_imports.get("", OPSET)
    newer = [node for node in model.graph if not node.domain and not onnx.defs.has(node.op_type, OPSET)]
    newer = [node for node in newer if onnx.defs.has(node.op_type, version)]
    if not newer:
        return
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for index, node in enumerate(newer):
        if (definition := _definition(node, version)) is not None:
            definition.domain, definition.name = DOMAIN, f"{node.op_type}_{index}"
            function = ir.serde.deserialize_function(definition)
            model.functions[function.identifier()] = function
            node.domain, node.op_type = definition.domain, definition.name
    model.opset_imports[DOMAIN] = 1
    common.InlinePass()(model)
    del model.opset_imports[DOMAIN]


def _definition(node: ir.Node, version: int) -> onnx.FunctionProto | None:
    schema: Any = onnx.defs.get_schema(node.op_type, version)  # the stubs lack the function bodies
    if schema.has_context_dependent_function:
        types = [onnx.TypeProto() if x is None else ir.serde.serialize_value(x).type for x in node.inputs]
        body = schema.get_context_dependent_function(
            ir.serde.serialize_node(node).SerializeToString(), [t.SerializeToString() for t in types]
        )
        definition = onnx.FunctionProto.FromString(body)
    elif schema.has_function:
        definition = schema.function_body
    else:
        return None
    for imported in definition.opset_import:  # the body was written for the version that brought the op
        imported.version = version
    for name, attribute in schema.attributes.items():
        if name not in node.attributes and attribute.default_value.type:
            node.attributes.add(ir.serde.deserialize_attribute(attribute.default_value))
    del definition.output[len(node.outputs) :]
    return definition
