"""ONNX's own node tests, against every op that the table claims."""

import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.backend.test.case.node import collect_testcases

from edgeexport.graph import OPSET
from edgeexport.ops import TABLE, Executor, lookup


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose
        return [case for case in collect_testcases() if len(case.model.graph.node) == 1]


def _speaks_our_opset(model, op_type):
    """Older versions of an op never reach the table, nor do the attributes that later ones add."""
    (version,) = [entry.version for entry in model.opset_import if entry.domain == ""]
    ours = onnx.defs.get_schema(op_type, OPSET)
    known = all(attribute.name in ours.attributes for attribute in model.graph.node[0].attribute)
    return known and onnx.defs.get_schema(op_type, version).since_version >= ours.since_version


def _array(data):
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)


@pytest.mark.parametrize("op_type", sorted(TABLE))
def test_op(op_type, cases):
    claimed = 0
    for case in cases:
        if case.model.graph.node[0].op_type != op_type or not _speaks_our_opset(case.model, op_type):
            continue
        graph, (inputs, outputs) = ir.from_proto(case.model).graph, case.data_sets[0]
        if not all(isinstance(value.type, ir.TensorType) for value in graph.inputs):
            continue
        for value, data in list(zip(graph.inputs, inputs, strict=True))[1:]:
            value.const_value = ir.tensor(_array(data), name=value.name)
            graph.register_initializer(value)
        if (
            op_type == "LayerNormalization"
        ):  # every case also asks for the statistics, which only training needs
            del graph.outputs[1:]
            graph[0].resize_outputs(1)
            outputs = outputs[:1]
        if lookup(graph[0]) is None:
            continue
        claimed += 1
        results = Executor(graph).run({graph.inputs[0].name: _array(inputs[0])})
        for found, expected in zip(results.values(), map(_array, outputs), strict=True):
            rtol, atol = (4e-3, 1e-3) if expected.dtype == np.float16 else (case.rtol, 1e-5)
            np.testing.assert_allclose(found.numpy(), expected, rtol, atol, err_msg=case.name, strict=True)
    print(f"{op_type}: {claimed} cases")
    assert claimed
