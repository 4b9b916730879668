import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgeexport.errors import UserError
from edgeexport.models.bevformer import CameraAttention
from edgeexport.models.deformable import DeformableSampling
from edgeexport.models.lift_splat import VoxelPooling
from edgeexport.models.swaps import GatheredCameraAttention, SampledCameraAttention, SampledPooling
from tests.support import seeded


def camera_inputs(seen):
    batch, cameras, cells = seen.shape
    references = torch.where(seen[..., None, None], torch.rand(batch, cameras, cells, 2, 2), 1e9)
    return torch.randn(batch, 6, 5, 8), torch.randn(batch, cameras, 3, 4, 8), references, seen


def seeing(*spans):
    cells = torch.arange(30)
    return torch.stack([(start <= cells) & (cells < stop) for start, stop in spans])[None]


@pytest.mark.parametrize("stand_in", [SampledCameraAttention, GatheredCameraAttention])
@seeded
@given(seed=st.integers(0, 999), share=st.floats(0.1, 1), batch=st.integers(1, 2))
def test_packed_camera_attention_equals_the_original(stand_in, seed, share, batch):
    torch.manual_seed(seed)
    original, inputs = (
        CameraAttention(DeformableSampling(8, 2, 4)),
        camera_inputs(torch.rand(batch, 4, 30) < share),
    )
    torch.testing.assert_close(stand_in(original)(*inputs), original(*inputs))


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([(0, 16), (16, 20), (20, 30)], "at most 15 cells a camera"),
        ([(0, 10), (5, 15), (9, 19)], "at most 2 cameras a cell"),
    ],
)
def test_a_rig_beyond_the_virtual_grid_is_an_error(spans, message):
    original = CameraAttention(DeformableSampling(8, 2, 4))
    stand_in = SampledCameraAttention(original)
    stand_in(*camera_inputs(seeing((0, 10), (10, 20), (20, 30))))
    full = camera_inputs(seeing((0, 15), (10, 25), (0, 0)))
    torch.testing.assert_close(stand_in(*full), original(*full))
    with pytest.raises(UserError, match=message):
        stand_in(*camera_inputs(seeing(*spans)))


def test_a_blind_rig_sizes_nothing():
    with pytest.raises(UserError, match="No camera"):
        SampledCameraAttention(CameraAttention(DeformableSampling(8, 2, 4)))(*camera_inputs(seeing((0, 0))))


def pooling_inputs(cells):
    return torch.rand(cells.shape), torch.randn(*cells.shape[:2], 3, cells.shape[3]), cells


@seeded
@given(seed=st.integers(0, 999), crowding=st.floats(1, 12), batch=st.integers(1, 2))
def test_pooling_by_lookups_equals_the_original(seed, crowding, batch):
    torch.manual_seed(seed)
    cells = (torch.rand(batch, 2, 9, 40) ** crowding * 600).long()
    cells[torch.rand(cells.shape) < 0.3] = -1
    original, inputs = VoxelPooling(20, 30), pooling_inputs(cells)
    torch.testing.assert_close(SampledPooling(original)(*inputs), original(*inputs))


@pytest.mark.parametrize(
    ("cells", "message"),
    [(torch.arange(600), "chunks in pooling round 1"), (torch.arange(600) // 50, "16 points a cell")],
)
def test_a_rig_beyond_the_pooling_tables_is_an_error(cells, message):
    stand_in = SampledPooling(VoxelPooling(20, 30))
    stand_in(*pooling_inputs(torch.arange(600).view(1, 2, 10, 30) // 4))
    with pytest.raises(UserError, match=message):
        stand_in(*pooling_inputs(cells.view(1, 2, 10, 30)))
