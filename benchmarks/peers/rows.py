"""The rows of the table: what each runs, in which environment, and how it is printed."""

from dataclasses import dataclass
from typing import Any

# What pip installs, step by step. Torch goes first so that AIMET does not pull a CUDA build, where the
# index has a CPU one (set PIP_EXTRA_INDEX_URL to PyTorch's CPU index).
ENVIRONMENTS = {
    "onnxruntime": [["onnxruntime==1.32.*", "onnx", "sympy"]],
    "aimet": [["torch==2.13.0"], ["aimet-onnx==2.42.*", "onnxruntime==1.32.*"]],
    "nncf": [["nncf==3.4.*", "onnx", "onnxruntime==1.32.*"]],
}
YARDSTICK = "aimet-lite-mp"


@dataclass(frozen=True)
class Row:
    tool: str
    setting: str
    environment: str | None = None  # None: ours
    target: str | None = None


ROWS = {
    YARDSTICK: Row("AIMET 2.42", "`lite_mp`: sweep on one image, 20% of layers to W16A16", "aimet"),
    "ort-w8a8": Row("ONNX Runtime 1.32", "W8A8 min-max", "onnxruntime"),
    "ort-w8a16": Row("ONNX Runtime 1.32", "W8A16 min-max", "onnxruntime"),
    "aimet-w8a8": Row("AIMET 2.42", "W8A8", "aimet"),
    "nncf": Row("NNCF 3.4", "Transformer preset", "nncf"),
    "edgeexport-j6m": Row("edgeexport", "`j6m`, defaults", target="j6m"),
    "edgeexport-sa8775p": Row("edgeexport", "`sa8775p`, defaults", target="sa8775p"),
}


def markdown(results: dict[str, dict[str, Any]]) -> str:
    lines = [
        "| Tool | Setting | Images | Retention | Agreement | MAC cost | Float ops | CPU s | Peak GB |",
        "|---|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for name, result in results.items():
        score = result["score"]
        cells = [
            ROWS[name].tool,
            ROWS[name].setting,
            str(score["images"]),
            f"{score['retention']:.1f}",
            f"{score['agreement_ap']:.1f}",
            f"{score['mac_cost']:.2f}",
            str(sum(score["float_ops"].values())),
            f"{result['cpu_s']:.0f}",
            f"{result['peak_gb']:.1f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    for name, result in results.items():
        if ROWS[name].target and YARDSTICK in results:
            ratio = result["cpu_s"] / results[YARDSTICK]["cpu_s"]
            lines.append(f"\nedgeexport for `{ROWS[name].target}` takes {ratio:.2f} of `lite_mp`'s CPU time.")
    return "\n".join(lines)
