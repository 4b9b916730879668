"""Writing and reading QDQ files, ours and other tools'."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime import quantization

from edgeexport.graph import HOST, MODULE, constant
from edgeexport.npu.emulator import Emulator
from edgeexport.npu.qdq import is_quantized, read_qdq, write_qdq
from edgeexport.npu.target import load_target
from edgeexport.ops import open_session
from tests.ops.graphs import build, min_max, noise
from tests.support import decibels

J6M = load_target("j6m")
FEEDS = {"x": noise(1, 4, 8, 8)}
SAME = {"pads": [1, 1, 1, 1]}


def network():
    nodes = [
        ("Conv", "x,w,b", "c", SAME),
        ("Relu", "c", "r", {}),
        ("Conv", "r,w,b", "d", SAME),
        ("Add", "d,r", "sum", {}),
        ("LRN", "sum", "host", {"size": 3}),
        ("MaxPool", "host", "pool", {"kernel_shape": [2, 2], "strides": [2, 2]}),
        ("Reshape", "pool,rows", "flat", {}),
        ("Gemm", "flat,v,u", "head", {"transB": 1}),
        ("Transpose", "head", "y", {}),
    ]
    constants = {"w": noise(4, 4, 3, 3) / 6, "b": noise(4), "rows": [4, 16], "v": noise(5, 16), "u": noise(5)}
    return build(nodes, FEEDS, constants, outputs=["y", "sum"])


def mixed_program():
    model = network()
    model.graph.node("LRN_host").metadata_props[HOST] = "no LRN"
    model.graph.node("Conv_c").metadata_props[MODULE] = "stem"
    stored = {"d": np.int16, "sum": np.int16, "host": None, "y": None}
    return min_max(
        model,
        FEEDS,
        lambda node: stored.get(node.outputs[0].name, np.int8),
        lambda node, _: np.int16 if node.op_type == "Add" else np.int8,
        accumulators=["head"],
    )


def _by_name(program):
    return (
        {value.name: encoding for value, encoding in program.stored.items()},
        {(node.name, i): encoding for (node, i), encoding in program.read.items()},
        {(node.name, i): array.tolist() for (node, i), array in program.integers.items()},
        [
            (node.name, dict(node.metadata_props), [v.name for v in node.outputs])
            for node in program.model.graph
        ],
    )


def _bytes(model):
    return ir.to_proto(model).SerializeToString()


def _assert_runs_as_written(model, feeds=FEEDS, least_db=45):
    emulator = Emulator(read_qdq(model), J6M)
    for found, expected in zip(
        emulator.run(feeds).values(), open_session(model).run(None, feeds), strict=True
    ):
        assert found.dtype == expected.dtype
        assert decibels(expected, found) > least_db
    return [node.op_type for node in emulator.in_float]


def test_a_program_comes_back_as_it_was():
    program = mixed_program()
    assert _by_name(read_qdq(ir.from_proto(ir.to_proto(write_qdq(program))))) == _by_name(program)


def test_writing_and_reading_change_nothing_and_repeat():
    program = mixed_program()
    before, written = _bytes(program.model), write_qdq(program)
    first = _bytes(written)
    read_qdq(written)
    assert (_bytes(program.model), _bytes(written)) == (before, first)
    assert _bytes(write_qdq(mixed_program())) == first
    assert is_quantized(written) and not is_quantized(program.model)


def test_the_file_is_standard_and_holds_no_float_weights():
    written = write_qdq(mixed_program())
    onnx.checker.check_model(ir.to_proto(written), full_check=True)
    assert [value.name for value in written.graph.outputs] == ["y", "sum"]
    assert not {"w", "b", "v", "u"} & set(written.graph.initializers)
    assert _assert_runs_as_written(written) == ["LRN", "Transpose"]


def test_shared_weights_are_stored_once_and_a_shared_bias_twice():
    graph = write_qdq(mixed_program()).graph
    first, second = graph.node("Conv_c"), graph.node("Conv_d")
    assert first.inputs[1] is second.inputs[1]
    assert first.inputs[2] is not second.inputs[2]


def test_constants_read_back_as_their_rounded_values():
    program = read_qdq(write_qdq(mixed_program()))
    assert decibels(noise(5, 16), constant(program.model.graph.node("Gemm_head").inputs[1])) > 40


class _Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [FEEDS]

    def get_next(self):
        return self.left.pop() if self.left else None


@pytest.mark.parametrize(
    ("opset", "options", "extras"),
    [
        (21, {}, {}),
        (13, {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}, {}),
        (
            13,
            {"weight_type": quantization.QuantType.QUInt8, "activation_type": quantization.QuantType.QUInt8},
            {},
        ),
        (21, {"per_channel": True}, {"AddQDQPairToWeight": True, "QuantizeBias": False}),
        (21, {}, {"DedicatedQDQPair": True, "ActivationSymmetric": True}),
        (17, {"activation_type": quantization.QuantType.QUInt16}, {"UseQDQContribOps": True}),
        (21, {"weight_type": quantization.QuantType.QInt4, "per_channel": True}, {}),
        (21, {"nodes_to_exclude": ["Conv_d"]}, {}),
    ],
)
def test_files_of_onnx_runtimes_quantizer_run(opset, options, extras, tmp_path):
    model = network()
    model.opset_imports[""] = opset
    for name in ("w", "b"):  # that quantizer mishandles shared constants
        array = constant(model.graph.initializers[name])
        copy = ir.val(f"{name}2", ir.DataType.FLOAT, array.shape, const_value=ir.tensor(array))
        model.graph.register_initializer(copy)
        model.graph.node("Conv_d").replace_input_with(1 + (name == "b"), copy)
    ir.save(model, tmp_path / "float.onnx")
    quantization.quantize_static(
        tmp_path / "float.onnx", tmp_path / "qdq.onnx", _Reader(), extra_options=extras, **options
    )
    in_float = _assert_runs_as_written(ir.load(tmp_path / "qdq.onnx"), least_db=35)
    assert in_float == ["Conv"] * ("nodes_to_exclude" in options) + ["LRN"]


def _pair(source, result, scale):
    return [
        ("QuantizeLinear", f"{source},{scale},zero", f"{result}_q", {}),
        ("DequantizeLinear", f"{result}_q,{scale},zero", result, {}),
    ]


SCALES = {
    "fine": np.float32(0.02),
    "coarse": np.float32(0.07),
    "odd": np.float32(0.033),
    "zero": np.uint8(128),
}


def test_each_pair_of_a_chain_rounds():
    nodes = [
        *_pair("x", "a", "fine"),
        *_pair("a", "b", "coarse"),
        *_pair("b", "c", "odd"),
        ("Neg", "c", "n", {}),
    ]
    model = build([*nodes, *_pair("n", "y", "odd")], FEEDS, SCALES, outputs=["y", "b"])
    assert _assert_runs_as_written(model, least_db=100) == []


def test_integer_inputs_and_outputs_stay_so():
    feeds = {"x": np.arange(256, dtype=np.uint8)}
    nodes = [("DequantizeLinear", "x,fine,zero", "a", {}), ("Tanh", "a", "t", {}), _pair("t", "y", "fine")[0]]
    in_float = _assert_runs_as_written(build(nodes, feeds, SCALES), feeds, least_db=100)
    assert "Tanh" not in in_float


def test_moves_without_pairs_carry_the_encoding():
    nodes = [
        *_pair("x", "a", "fine"),
        ("Transpose", "a", "t", {}),
        ("Tanh", "t", "h", {}),
        *_pair("h", "y", "fine"),
    ]
    assert _assert_runs_as_written(build(nodes, FEEDS, SCALES), least_db=100) == []
