"""Small vision networks from `transformers`, with seeded weights: spellings that we did not choose."""

from typing import Any

import torch
import transformers as hf
from torch import nn

SHAPE = (1, 3, 64, 64)
TOKENS = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": 64,
    "patch_size": 8,
}
STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [16, 32, 48, 64]}
WINDOWS = {"image_size": 64, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}

ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "beit": ("BeitForImageClassification", {**TOKENS, "use_relative_position_bias": True}),
    "bit": (
        "BitForImageClassification",
        {**STAGES, "embedding_size": 16, "num_groups": 4, "hidden_sizes": [32] * 4},
    ),
    "convnext": ("ConvNextForImageClassification", {**STAGES, "layer_scale_init_value": 0.3}),
    "convnext_v2": ("ConvNextV2ForImageClassification", STAGES),
    "dinov2": ("Dinov2ForImageClassification", {**TOKENS, "layerscale_value": 0.3}),
    "efficientnet": (
        "EfficientNetForImageClassification",
        {"width_coefficient": 0.25, "depth_coefficient": 0.3, "hidden_dim": 320, "image_size": 64},
    ),
    "levit": ("LevitForImageClassification", {"image_size": 64, "depths": [1, 1, 1]}),
    "mobilenet_v2": ("MobileNetV2ForImageClassification", {"depth_multiplier": 0.25}),
    "mobilevit": ("MobileViTForImageClassification", {"image_size": 64, "hidden_sizes": [16, 24, 32]}),
    "mobilevit_v2": (
        "MobileViTV2ForImageClassification",
        {"width_multiplier": 0.25, "n_attn_blocks": [1, 1, 1]},
    ),
    "poolformer": ("PoolFormerForImageClassification", {**STAGES, "layer_scale_init_value": 0.3}),
    "regnet": ("RegNetForImageClassification", {**STAGES, "groups_width": 8}),
    "segformer": ("SegformerForSemanticSegmentation", {"depths": [1, 1, 1, 1], "decoder_hidden_size": 32}),
    "swin": ("SwinForImageClassification", WINDOWS),
    "swin_v2": ("Swinv2ForImageClassification", {**WINDOWS, "pretrained_window_sizes": [0, 0]}),
    "yolos": ("YolosForObjectDetection", {**TOKENS, "image_size": [96, 128], "num_detection_tokens": 10}),
}


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.model(image).logits


def architecture(name: str) -> nn.Module:
    """Matrices are redrawn and vectors disturbed, so that no fold is trivially right."""
    class_name, settings = ARCHITECTURES[name]
    kind = getattr(hf, class_name)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = Logits(kind(kind.config_class(num_labels=10, **settings)))
        for parameter in model.parameters():
            if parameter.ndim > 1:
                nn.init.kaiming_normal_(parameter, nonlinearity="linear")
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.momentum = 1.0
        model.train()(torch.randn(8, *SHAPE[1:]))
    return model.eval()
