"""The recipe: every setting of a conversion."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ImageSpec(Section):
    color: Literal["rgb", "bgr", "grey"] = "rgb"
    resize: Literal["stretch", "letterbox", "crop"] = "stretch"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # of pixels scaled to [0, 1]
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    uint8: bool = False  # the bundle takes raw pixels, and the first layer normalizes them


class InputSpec(Section):
    shape: tuple[int, ...] | None = None
    dtype: str = "float32"
    image: ImageSpec | None = None


class OutputSpec(Section):
    kind: (
        Literal["tensor", "class_logits", "class_scores", "class_ids", "boxes_cxcywh", "boxes_xyxy"] | None
    ) = None
    background: Literal["first", "last", "none"] = "none"  # with a background class softmax, else sigmoid


class Accuracy(Section):
    agreement: float = 96.0  # AP against the float model's confident detections
    sqnr_db: float = 25.0
    confidence: float | None = None  # by default 0.9 for softmax scores and 0.3 for sigmoid


class Override(Section):
    """Applies to the results and the operands of the modules that match a pattern."""

    bits: Literal[8, 16] | None = None
    weight_bits: Literal[8, 16] | None = None
    range: tuple[float, float] | None = None  # of the modules' results


class Calibration(Section):
    data: str | None = None  # a path; without one, the built-in photos
    samples: int = 32
    method: Literal["gradient", "minmax", "percentile", "mse", "entropy"] = "gradient"
    percentile: float = 99.99


class Recipe(Section):
    model: str
    args: dict[str, Any] = {}
    weights: str | None = None
    inputs: dict[str, InputSpec] = {}
    outputs: dict[str, OutputSpec] = {}
    target: str = "j6m"
    precision: str = "auto"  # auto, int8, int16, grid16 or top:K
    max_latency: float | None = None  # ms
    calibration: Calibration = Calibration()
    accuracy: Accuracy = Accuracy()
    overrides: dict[str, Override] = {}  # by module-path pattern
    rig: dict[str, str | None] = {}  # input name: a .npy file that fixes its value, or null
    swaps: dict[
        str, str
    ] = {}  # module-path pattern or class name: "file.py:function" that returns its stand-in
    device: str = "cpu"
    seed: int = 0
