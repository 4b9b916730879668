"""Position encodings of a feature map: its padding mask [B, H, W], true on padding, to [B, H, W, C]."""

import math

import torch
from torch import Tensor, nn


def sine_features(coordinate: Tensor, features: int, temperature: float = 10000.0) -> Tensor:
    """[...] to [..., features]: sine and cosine interleaved, at wavelengths that grow geometrically."""
    exponents = torch.arange(0, features, 2, dtype=torch.float32, device=coordinate.device) / features
    angles = coordinate[..., None] / temperature**exponents
    return torch.stack((angles.sin(), angles.cos()), -1).flatten(-2)


class SinePosition(nn.Module):
    """Rows, then columns, each counted over the unpadded cells and scaled to end at 2 pi."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.features = width // 2

    def forward(self, padding: Tensor) -> Tensor:
        inside = (~padding).float()
        y, x = inside.cumsum(1), inside.cumsum(2)
        y = y / (y[:, -1:, :] + 1e-6) * (2 * math.pi)
        x = x / (x[:, :, -1:] + 1e-6) * (2 * math.pi)
        return torch.cat((sine_features(y, self.features), sine_features(x, self.features)), -1)


class LearnedPosition(nn.Module):
    """An embedding of the column, then one of the row, for maps of up to `cells` a side."""

    def __init__(self, width: int, cells: int = 50) -> None:
        super().__init__()
        self.rows, self.columns = nn.Embedding(cells, width // 2), nn.Embedding(cells, width // 2)

    def forward(self, padding: Tensor) -> Tensor:
        batch, height, width = padding.shape
        x = self.columns(torch.arange(width, device=padding.device)).expand(batch, height, -1, -1)
        y = self.rows(torch.arange(height, device=padding.device))[:, None].expand(batch, -1, width, -1)
        return torch.cat((x, y), -1)
