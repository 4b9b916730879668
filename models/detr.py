"""DETR: End-to-End Object Detection with Transformers (Carion et al., 2020)."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeexport.models.attention import MLP, DecoderLayer, EncoderLayer
from edgeexport.models.checkpoint import accept_names
from edgeexport.models.position import LearnedPosition, SinePosition
from edgeexport.models.resnet import ResNet, resnet50

POSITIONS = {"sine": SinePosition, "learned": LearnedPosition}

HUGGING_FACE_NAMES = {
    r"^model\.backbone\.conv_encoder\.model\.": "backbone.",
    r"^model\.backbone\.position_embedding\.(row|column)_embeddings\.": r"position.\1s.",
    r"^model\.input_projection\.": "projection.",
    r"^model\.query_position_embeddings\.": "queries.",
    r"^model\.decoder\.layernorm\.": "decoder_norm.",
    r"^model\.(encoder|decoder)\.layers\.": r"\1.",
    r"^class_labels_classifier\.": "class_head.",
    r"^bbox_predictor\.": "box_head.",
    r"\.encoder_attn": ".cross_attn",
    r"\.final_layer_norm\.": ".ffn_norm.",
    r"_layer_norm\.": "_norm.",
    r"\.fc1\.": ".ffn.layers.0.",
    r"\.fc2\.": ".ffn.layers.1.",
}


class DETR(nn.Module):
    def __init__(
        self,
        backbone: ResNet,
        classes: int = 91,
        queries: int = 100,
        width: int = 256,
        heads: int = 8,
        hidden: int = 2048,
        layers: int = 6,
        position: Literal["sine", "learned"] = "sine",
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.projection = nn.Conv2d(backbone.channels[-1], width, 1)
        self.position = POSITIONS[position](width)
        self.encoder = nn.ModuleList(EncoderLayer(width, heads, hidden) for _ in range(layers))
        self.queries = nn.Embedding(queries, width)
        self.decoder = nn.ModuleList(DecoderLayer(width, heads, hidden) for _ in range(layers))
        self.decoder_norm = nn.LayerNorm(width)
        self.class_head = nn.Linear(width, classes + 1)
        self.box_head = MLP(width, width, width, 4)
        accept_names(self, HUGGING_FACE_NAMES)

    def forward(self, image: Tensor, padding: Tensor | None = None) -> dict[str, Tensor]:
        """Detect objects in `image` [B, 3, H, W]; `padding` [B, H, W] is true where it is padded.

        Returns `logits` [B, queries, classes + 1], the last class being the background, and `boxes`
        [B, queries, 4] as (cx, cy, w, h) in fractions of the unpadded image.
        """
        features = self.projection(self.backbone(image)[-1])
        batch, _, height, width = features.shape
        if padding is None:
            cells = torch.zeros(batch, height, width, dtype=torch.bool, device=image.device)
            hidden_keys = None
        else:
            cells = functional.interpolate(padding[:, None].float(), (height, width))[:, 0].bool()
            hidden_keys = cells.flatten(1)
        position = self.position(cells).flatten(1, 2)

        memory = features.flatten(2).transpose(1, 2)
        for layer in self.encoder:
            memory = layer(memory, position, hidden_keys)

        queries = self.queries.weight.expand(batch, -1, -1)
        objects = torch.zeros_like(queries)
        for layer in self.decoder:
            objects = layer(objects, queries, memory, position, hidden_keys)
        objects = self.decoder_norm(objects)
        return {"logits": self.class_head(objects), "boxes": self.box_head(objects).sigmoid()}


def detr_r50(classes: int = 91, queries: int = 100, position: Literal["sine", "learned"] = "sine") -> DETR:
    return DETR(resnet50(), classes, queries, position=position)
