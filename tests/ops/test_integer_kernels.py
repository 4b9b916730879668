"""Every integer kernel against ONNX Runtime's float simulation of the same QDQ file."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from edgeexport.npu.emulator import Emulator
from edgeexport.npu.qdq import read_qdq, write_qdq
from edgeexport.ops import TABLE, open_session
from tests.ops.cases import CASES, case
from tests.ops.graphs import min_max
from tests.ops.targets import open_target


def test_every_integer_kernel_has_a_case():
    assert {op for op, _, _ in CASES.values()} == {name for name, op in TABLE.items() if op.integer}


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_the_float_simulation(name, dtype):
    model, feeds = case(name)
    written = write_qdq(min_max(model, feeds, dtype, weights=np.int16 if dtype is np.uint16 else np.int8))
    onnx.checker.check_model(ir.to_proto(written), full_check=True)
    program = read_qdq(written)
    emulator = Emulator(program, open_target())
    found = emulator.run(feeds)
    assert emulator.in_float == []
    for value, expected in zip(
        program.model.graph.outputs, open_session(written).run(None, feeds), strict=True
    ):
        result = found[value.name]
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        if value not in program.stored:
            np.testing.assert_array_equal(result, expected)
            continue
        steps = np.abs(result - expected) / program.stored[value].scale
        assert steps.max() < (1.1 if np.dtype(dtype).itemsize == 1 else 4.1)
        assert steps.mean() < (0.05 if np.dtype(dtype).itemsize == 1 else 0.7)
