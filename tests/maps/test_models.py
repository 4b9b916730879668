import pytest
import torch

from edgeexport.models import maptr
from edgeexport.models.bev import Grid, align_history
from edgeexport.models.henet import HENet
from tests.maps.narrow import NARROW, frame, narrow, pose

VARIANTS = [
    ("maptr_tiny", {"backbone": "resnet18"}),
    ("maptr_tiny_bevformer", {"encoder_layers": 2}),
    ("maptr_tiny", {"encoder": "ipm"}),
    ("maptrv2_r50", {"centerlines": True, "dimensions": 3}),
    ("maptrv2_r50", {"attend": "images"}),
    ("maptrv2_r50", {"attend": "both", "dimensions": 3, "frame": "ego"}),
    ("maptrv2_bevformer", {"frame": "ego"}),
    ("maptroe", {}),
]


@pytest.mark.parametrize(("name", "settings"), VARIANTS)
def test_a_batch_is_its_frames_and_each_depends_on_its_images(name, settings):
    model, frames = narrow(name, **settings), [frame(0), frame(1, focal=70.0)]
    both = model(**{key: torch.stack([one[key] for one in frames]) for key in frames[0]})
    assert both["logits"].shape == (2, 12, 3 + settings.get("centerlines", 0))
    assert both["points"].shape == (2, 12, 4, settings.get("dimensions", 2))
    for index, one in enumerate(frames):
        torch.testing.assert_close(model(**one)["points"][0], both["points"][index], atol=2e-3, rtol=0)
    other = model(**frames[0] | {"images": frames[1]["images"]})
    assert (other["logits"][0] - both["logits"][0]).abs().mean() > 0.05


def test_every_layer_predicts_and_gradients_reach_the_images_and_the_sd_map():
    model, batch = narrow("maptroe"), {key: x[None].requires_grad_() for key, x in frame().items()}
    predictions, bev = model.predict(batch)
    assert len(predictions.points) == len(predictions.logits) == 2
    assert bev.shape == (1, 10, 20, 32)
    predictions.points[-1].sum().backward()
    assert batch["images"].grad.any() and batch["sd_map"].grad.any()


def test_the_one_to_many_group_has_its_own_queries():
    model, batch = (
        narrow("maptrv2_bevformer", extra_polylines=7),
        {key: x[None] for key, x in frame().items()},
    )
    views = model.look(batch)
    assert model.head(model.encode(views, batch), views, extra=True).logits[0].shape == (1, 7, 3)


def test_history_stays_where_it_was_in_the_world():
    grid, last = Grid(10, 20, (60.0, 30.0), 0.0), torch.zeros(1, 10, 20, 1)
    last[0, 6, 13] = 1  # 10.5 m ahead and 4.5 m to the left
    before = pose(4e5, 5e6, 30)
    ahead = align_history(last, before[None], (before @ pose(6, 0, 0))[None], grid)
    assert ahead[0, 6, 11, 0] == pytest.approx(1, abs=1e-4)
    turned_left = align_history(last, before[None], (before @ pose(0, 0, 90))[None], grid)
    assert turned_left[0, 1, 11, 0] == pytest.approx(1, abs=1e-4)


def test_history_starts_as_zeros_and_then_matters():
    model, inputs = narrow("maptroe", history=True), frame() | {"pose": pose(5, 5, 0)}
    first = model(**inputs, last_pose=torch.zeros(4, 4).double(), last_bev=torch.zeros(1, 10, 20, 32))
    second = model(**inputs, last_pose=pose(4, 5, 0), last_bev=first["bev"])
    assert first["points"].isfinite().all()
    assert not torch.allclose(first["points"], second["points"], atol=0.01)


def test_decoding_ranks_pairs_of_polyline_and_class():
    found = maptr.decode(
        torch.tensor([[[0.0, -1], [3, 2]]]), torch.arange(2.0).view(1, 2, 1, 1).expand(1, 2, 3, 2)
    )
    assert found["labels"].tolist() == [[0, 1]]
    assert (found["polylines"] == 1).all()


def test_henet_has_four_strides():
    maps = HENet((1, 1, 2, 1))(torch.zeros(2, 3, 64, 96))
    assert [x.shape[1:] for x in maps] == [(64, 16, 24), (128, 8, 12), (192, 4, 6), (384, 2, 3)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": "lss", "history": True}, "history needs"),
        ({"sd_map": True}, "frame must be ego"),
        ({"encoder": "lift"}, "encoder"),
        ({"heads": 5}, "multiple"),
    ],
)
def test_contradictory_arguments_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        maptr.MapTR(**NARROW | settings)


def test_a_missing_input_is_named():
    with pytest.raises(ValueError, match="needs 'ego2img'"):
        narrow("maptroe")(frame()["images"])
