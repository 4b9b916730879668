import math

import pytest
import torch
from torch import nn

from edgeexport.models.attention import Attention
from edgeexport.models.position import SinePosition
from tests.front.tiny import detector


def test_attention_equals_pytorchs_own():
    torch.manual_seed(0)
    ours, theirs = Attention(8, 2), nn.MultiheadAttention(8, 2, batch_first=True)
    projections = (ours.q_proj, ours.k_proj, ours.v_proj)
    theirs.in_proj_weight.data = torch.cat([layer.weight for layer in projections])
    theirs.in_proj_bias.data = torch.cat([layer.bias for layer in projections])
    theirs.out_proj.load_state_dict(ours.out_proj.state_dict())
    query, key, value = torch.randn(1, 3, 8), torch.randn(1, 4, 8), torch.randn(1, 4, 8)
    padding = torch.tensor([[False, False, True, False]])
    torch.testing.assert_close(ours(query, key, value, padding), theirs(query, key, value, padding)[0])


def test_sine_positions_ignore_padding():
    padding = torch.ones(1, 5, 6, dtype=torch.bool)
    padding[:, :4, :2] = False
    encoded = SinePosition(8)(padding)
    torch.testing.assert_close(encoded[:, :4, :2], SinePosition(8)(padding[:, :4, :2]))
    y, x = math.pi / 2, math.pi
    expected = [f(angle / period) for angle in (y, x) for period in (1, 100) for f in (math.sin, math.cos)]
    assert encoded[0, 0, 0].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("position", ["sine", "learned"])
def test_detr_does_not_see_what_is_padded(position):
    model, image = detector(position), torch.randn(1, 3, 16, 128)
    padding = torch.zeros(1, 16, 128, dtype=torch.bool)
    torch.testing.assert_close(model(image, padding), model(image))
    padding[..., 32:] = True
    changed = torch.cat((image[..., :96], 5 + image[..., 96:]), -1)  # beyond the backbone's reach
    torch.testing.assert_close(model(changed, padding), model(image, padding))
    assert not torch.allclose(model(changed)["logits"], model(image)["logits"], atol=1e-3)
