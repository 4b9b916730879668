"""ONNX Runtime, set to run a file as it is written."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import onnx_ir as ir
import torch

from edgeexport.graph import is_too_large_for_one_file, save

if TYPE_CHECKING:
    import onnxruntime


def open_session(model: ir.Model | Path) -> "onnxruntime.InferenceSession":
    """By default ONNX Runtime merges Q and DQ pairs, and fuses them into kernels that can saturate."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.disable_double_qdq_remover", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors arrive as exceptions
    start = partial(onnxruntime.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"])
    if not isinstance(model, ir.Model):
        return start(str(model))
    if not is_too_large_for_one_file(model):
        return start(ir.to_proto(model).SerializeToString())
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder) / "model.onnx"
        save(model, path)
        return start(str(path))
