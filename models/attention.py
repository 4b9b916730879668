"""Multi-head attention, and the post-norm transformer layers of the DETR family. Tokens are [B, N, C]."""

from itertools import pairwise

from torch import Tensor, nn


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.scale = (width // heads) ** -0.5
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))
        self.softmax = nn.Softmax(-1)  # a module, so that a hook can read the attention

    def forward(self, query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None = None) -> Tensor:
        """`padding` [B, keys] is true for the keys that no query may see."""
        q = self._split_heads(self.q_proj(query) * self.scale)
        k = self._split_heads(self.k_proj(key))
        v = self._split_heads(self.v_proj(value))
        logits = q @ k.transpose(-2, -1)  # [B, heads, queries, keys]
        if padding is not None:
            logits = logits.masked_fill(padding[:, None, None], float("-inf"))
        return self.out_proj((self.softmax(logits) @ v).transpose(1, 2).flatten(2))

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class MLP(nn.Module):
    """Linear layers through the given widths, with a ReLU between each two."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(x.relu() if index else x)
        return x


class EncoderLayer(nn.Module):
    """Position terms are added to queries and keys, never to values."""

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.self_attn, self.self_attn_norm = Attention(width, heads), nn.LayerNorm(width)
        self.ffn, self.ffn_norm = MLP(width, hidden, width), nn.LayerNorm(width)

    def forward(self, x: Tensor, position: Tensor, padding: Tensor | None = None) -> Tensor:
        placed = x + position
        x = self.self_attn_norm(x + self.self_attn(placed, placed, x, padding))
        return self.ffn_norm(x + self.ffn(x))


class DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.self_attn, self.self_attn_norm = Attention(width, heads), nn.LayerNorm(width)
        self.cross_attn, self.cross_attn_norm = Attention(width, heads), nn.LayerNorm(width)
        self.ffn, self.ffn_norm = MLP(width, hidden, width), nn.LayerNorm(width)

    def forward(
        self,
        x: Tensor,
        position: Tensor,
        memory: Tensor,
        memory_position: Tensor,
        memory_padding: Tensor | None = None,
    ) -> Tensor:
        placed = x + position
        x = self.self_attn_norm(x + self.self_attn(placed, placed, x))
        seen = self.cross_attn(x + position, memory + memory_position, memory, memory_padding)
        x = self.cross_attn_norm(x + seen)
        return self.ffn_norm(x + self.ffn(x))
