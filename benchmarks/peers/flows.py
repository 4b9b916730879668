"""Each peer's own flow. Run by that peer's Python: flows.py ROW FLOAT.onnx ARRAYS OUT.onnx."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

Feeds = Callable[[], Iterator[dict[str, np.ndarray]]]


def ort_minmax(source: Path, feeds: Feeds, out: Path, activations: str) -> None:
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

    class Reader(quantization.CalibrationDataReader):
        samples = feeds()

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.samples, None)

    # Its settings for an NPU: unlike the defaults, they quantize every op.
    config = get_qnn_qdq_config(
        source,
        Reader(),
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType.QInt8,
        per_channel=True,
    )
    quantization.quantize(source, out, config)


def aimet(source: Path, feeds: Feeds, out: Path, percent_wide: float) -> None:
    import aimet_onnx
    from aimet_onnx.lite_mp import flip_layers_to_higher_precision
    from aimet_onnx.utils import make_psnr_eval_fn

    # The alias "htp_v81" would leave Gemm's weights with one scale.
    config = next(Path(aimet_onnx.__file__).parent.rglob("htp_quantsim_config_v81_per_channel_linear.json"))
    sim = aimet_onnx.QuantizationSimModel(onnx.load(source), config_file=str(config))
    sim.compute_encodings(feeds())
    if percent_wide:
        score = make_psnr_eval_fn(onnxruntime.InferenceSession(source), [next(feeds())], None)
        sensitivity = aimet_onnx.analyze_per_layer_sensitivity(sim, score)
        flip_layers_to_higher_precision(sim, sensitivity, percent_wide, aimet_onnx.int16)
        sim.compute_encodings(feeds())
    onnx.save(sim.to_onnx_qdq(prequantize_constants=True), out)


def nncf_transformer(source: Path, feeds: Feeds, out: Path) -> None:
    import nncf

    samples = list(feeds())
    model = nncf.quantize(
        onnx.load(source),
        nncf.Dataset(samples),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(samples),
    )
    onnx.save(model, out)


FLOWS: dict[str, Callable[[Path, Feeds, Path], None]] = {
    "ort-w8a8": partial(ort_minmax, activations="QUInt8"),
    "ort-w8a16": partial(ort_minmax, activations="QUInt16"),
    "aimet-w8a8": partial(aimet, percent_wide=0),
    "aimet-lite-mp": partial(aimet, percent_wide=20),
    "nncf": nncf_transformer,
}


def use_one_thread() -> None:
    """ONNX Runtime ignores OMP_NUM_THREADS, and its idle threads spin, which would count against the peer."""
    create = onnxruntime.InferenceSession.__init__

    def create_with_one(
        self: Any, path_or_bytes: Any, sess_options: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        options = sess_options or onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        create(self, path_or_bytes, options, *args, **kwargs)

    onnxruntime.InferenceSession.__init__ = create_with_one


def main(row: str, source: str, arrays: str, out: str) -> None:
    def feeds() -> Iterator[dict[str, np.ndarray]]:
        return (dict(np.load(file)) for file in sorted(Path(arrays).glob("*.npz")))

    use_one_thread()
    FLOWS[row](Path(source), feeds, Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
