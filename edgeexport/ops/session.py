"""ONNX Runtime, set to run a file as it is written."""

from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir
import torch

if TYPE_CHECKING:
    import onnxruntime


def session_options() -> "onnxruntime.SessionOptions":
    """By default ONNX Runtime merges Q and DQ pairs, and fuses them into kernels that can saturate."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.disable_double_qdq_remover", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors arrive as exceptions
    return options


def open_session(model: ir.Model | Path) -> "onnxruntime.InferenceSession":
    import onnxruntime

    source = ir.to_proto(model).SerializeToString() if isinstance(model, ir.Model) else str(model)
    return onnxruntime.InferenceSession(source, session_options(), providers=["CPUExecutionProvider"])
