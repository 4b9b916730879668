"""Detectors from `transformers`, unmodified and with seeded weights: models that we did not write.

Each factory is a SOURCE, as in `edgeexport convert checks/detectors.py:rt_detr`. Without arguments it builds
the class's default configuration; `small=True` gives a narrow and shallow one with the same structure.
"""

from typing import Any

import torch
import transformers as hf
from torch import nn

STAGES = ["stage2", "stage3", "stage4"]
SMALL_BACKBONE = {"embedding_size": 8, "hidden_sizes": [16, 32, 64, 64], "depths": [1, 1, 1, 1]}
SMALL_TRANSFORMER = {
    "encoder_layers": 1,
    "decoder_layers": 3,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "num_queries": 20,
}
SMALL_HYBRID = {
    **SMALL_TRANSFORMER,
    "d_model": 64,
    "encoder_hidden_dim": 64,
    "encoder_in_channels": [32, 64, 64],
    "decoder_in_channels": [64, 64, 64],
}


def seeded(model: nn.Module, seed: int = 0) -> nn.Module:
    """Redraw every matrix and take the BatchNorm statistics from one batch.

    The default initialization zeroes deformable attention's offsets and ties top-k, so it tests nothing.
    """
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(2, 3, 128, 160, generator=generator)

    def take_statistics(norm: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        norm.running_var.copy_(inputs[0].var((0, 2, 3)))

    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                nn.init.kaiming_normal_(parameter, nonlinearity="linear", generator=generator)
        norms = [module for module in model.modules() if hasattr(module, "running_var")]
        hooks = [norm.register_forward_pre_hook(take_statistics) for norm in norms]
        logits = model.eval()(images).logits
    for hook in hooks:
        hook.remove()
    assert not torch.allclose(logits[0], logits[1], atol=1e-3), "the outputs ignore the input"
    return model


def _detector(kind: Any, backbone: Any, settings: dict[str, Any]) -> nn.Module:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return seeded(kind(kind.config_class(backbone_config=backbone, num_labels=80, **settings)))


def _resnet(small: bool, stages: list[str]) -> Any:
    settings: dict[str, Any] = {"out_features": stages, **(SMALL_BACKBONE if small else {})}
    return hf.ResNetConfig(**settings)


def _single_scale(kind: Any, small: bool, width: str = "d_model") -> nn.Module:
    return _detector(kind, _resnet(small, STAGES[-1:]), {**SMALL_TRANSFORMER, width: 64} if small else {})


def _hybrid(kind: Any, small: bool, **settings: Any) -> nn.Module:
    return _detector(kind, _resnet(small, STAGES), {**(SMALL_HYBRID if small else {}), **settings})


def deformable_detr(small: bool = False, two_stage: bool = False) -> nn.Module:
    """With box refinement."""
    settings = {**SMALL_TRANSFORMER, "d_model": 64, "two_stage_num_proposals": 20} if small else {}
    settings |= {"with_box_refine": True, "two_stage": two_stage}
    return _detector(hf.DeformableDetrForObjectDetection, _resnet(small, STAGES), settings)


def rt_detr(small: bool = False) -> nn.Module:
    return _hybrid(hf.RTDetrForObjectDetection, small)


def rt_detr_v2(small: bool = False, method: str = "default") -> nn.Module:
    """With `method="discrete"` the decoder indexes its maps where it would sample them."""
    return _hybrid(hf.RTDetrV2ForObjectDetection, small, decoder_method=method)


def d_fine(small: bool = False) -> nn.Module:
    return _hybrid(hf.DFineForObjectDetection, small)


def conditional_detr(small: bool = False) -> nn.Module:
    return _single_scale(hf.ConditionalDetrForObjectDetection, small)


def dab_detr(small: bool = False) -> nn.Module:
    return _single_scale(hf.DabDetrForObjectDetection, small, width="hidden_size")


def table_transformer(small: bool = False) -> nn.Module:
    return _single_scale(hf.TableTransformerForObjectDetection, small)
