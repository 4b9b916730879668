import math

import pytest
import torch

from edgeexport.calib_data.drive import Scene
from edgeexport.data.sample import Sample
from edgeexport.models.petr import Prediction
from edgeexport.models.seeded import camera_ring
from edgeexport.models.small import petr_small
from edgeexport.models.training.boxes import box_losses, encode
from edgeexport.models.training.finetuning import box_loss, map_loss
from edgeexport.models.training.image_head import cell_labels, padded
from edgeexport.models.training.maptr import bev_masks, ground_points
from edgeexport.models.training.matching import assign, focal_loss
from edgeexport.models.training.petr import guide_loss, plain_codes
from edgeexport.models.training.polylines import equivalent_orders, polyline_losses

LINE = torch.tensor([[0.1, 0.5], [0.3, 0.5], [0.5, 0.5], [0.7, 0.5], [0.9, 0.5]])
SQUARE = torch.tensor([[0.1, 0.1], [0.3, 0.1], [0.3, 0.3], [0.1, 0.3], [0.1, 0.1]])
DIVIDER, CROSSING, CENTERLINE = 0, 1, 3


def box(x, y, heading=0.0):
    return torch.tensor([x, y, 0, 4, 2, 1.5, heading, 1, 2])


def line_losses(found, label, class_):
    classes = torch.tensor([class_])
    orders = equivalent_orders(label[None], classes)
    return polyline_losses(
        torch.zeros(1, 1, 4), found[None, None], [classes], [orders], torch.tensor([60, 30])
    )


def test_assignment_is_optimal_where_greed_is_not():
    costs = [torch.tensor([[1.0, 2], [2, 9], [8, 8]]), torch.zeros(3, 0), torch.tensor([[5.0], [4], [3]])]
    assert torch.stack(assign(costs), 1).tolist() == [[0, 0, 1], [0, 1, 0], [2, 2, 2]]


def test_one_label_takes_several_queries():
    pairs = assign([torch.tensor([[1.0, 9], [9, 1], [5, 5], [2, 9], [9, 2]])], copies=2)
    assert (pairs.queries.tolist(), pairs.labels.tolist()) == ([0, 1, 3, 4], [0, 1, 0, 1])


def test_focal_loss_by_hand():
    logits = torch.tensor([0.8, 0.1]).logit()
    expected = -0.25 * 0.2**2 * math.log(0.8) - 0.75 * 0.1**2 * math.log(0.9)
    assert focal_loss(logits, torch.tensor([True, False])).item() == pytest.approx(expected)


def test_boxes_match_by_place_and_then_by_class():
    labels = encode(torch.stack([box(0, 0), box(10, 0)]))
    codes = encode(torch.stack([box(10, 2), box(0, 0), box(0, 0)]))
    logits = torch.tensor([[0.0, 0], [-3, 3], [3, -3]])
    losses, pairs = box_losses(logits[None], codes[None], [torch.tensor([0, 1])], [labels])
    assert (pairs.queries.tolist(), pairs.labels.tolist()) == ([0, 2], [1, 0])
    assert losses["box"].item() == pytest.approx(0.5 * 2 / 2)


def test_a_frame_without_labels_only_lowers_scores():
    logits, none = torch.zeros(1, 3, 4, requires_grad=True), torch.zeros(0, dtype=torch.long)
    boxes, _ = box_losses(logits, torch.zeros(1, 3, 10), [none], [torch.zeros(0, 10)])
    orders = equivalent_orders(torch.zeros(0, 5, 2), none)
    lines = polyline_losses(logits, torch.rand(1, 3, 5, 2), [none], [orders], torch.ones(2))
    assert boxes["box"] == lines["points"] == lines["direction"] == 0
    assert (torch.autograd.grad(boxes["class"] + lines["class"], logits)[0] > 0).all()


def test_petr_is_trained_in_the_code_that_it_decodes():
    codes = torch.randn(1, 1, 10, generator=torch.Generator().manual_seed(0))
    codes[..., 6:8] = torch.tensor([0.6, 0.8])
    boxes = petr_small(trained=False, detections=1).decode(Prediction(torch.zeros(1, 1, 10), codes))["boxes"]
    torch.testing.assert_close(encode(boxes[0]), plain_codes(codes)[0])


@pytest.mark.parametrize(
    ("line", "class_", "count"), [(LINE, DIVIDER, 2), (SQUARE, CROSSING, 8), (LINE, CENTERLINE, 1)]
)
def test_number_of_equivalent_orders(line, class_, count):
    assert len(equivalent_orders(line[None], torch.tensor([class_]))[0].unique(dim=0)) == count


def test_an_equivalent_order_costs_nothing():
    for losses in (
        line_losses(LINE.flip(0), LINE, DIVIDER),
        line_losses(SQUARE[[2, 1, 0, 3, 2]], SQUARE, CROSSING),
    ):
        assert losses["points"].item() == 0
        assert losses["direction"].item() == pytest.approx(0, abs=1e-6)


def test_a_centerline_has_a_direction():
    losses = line_losses(LINE.flip(0), LINE, CENTERLINE)
    assert losses["points"].item() == pytest.approx(100 * (0.8 + 0.4 + 0 + 0.4 + 0.8) / 5)
    assert losses["direction"].item() == pytest.approx(0.1 * 2)


def test_directions_are_compared_in_metres():
    rising = LINE + torch.stack((torch.zeros(5), 2 * (LINE[:, 0] - 0.5)), 1)  # 45 degrees on 60 by 30 m
    assert line_losses(rising, LINE, DIVIDER)["direction"].item() == pytest.approx(0.1 * (1 - 0.5**0.5))


def test_a_line_is_drawn_into_its_class():
    masks = bev_masks([LINE[None]], [torch.tensor([2])], (1, 3, 3, 5))
    assert masks[0, 2, 1].tolist() == [1] * 5 and masks.sum() == 5


def test_ground_points_project_back_to_their_cells():
    lifted = torch.eye(4)
    lifted[2, 3] = -1.5
    to_image = (camera_ring(2, 48, 160) @ lifted)[None]
    points, below = ground_points(to_image, (48, 160), (6, 20))
    assert below[0, 0, :, 0].tolist() == [False] * 2 + [True] * 4
    u, v, depth, _ = to_image[0, 1] @ torch.tensor([*points[0, 1, 4, 7], 0, 1])
    assert (u / depth, v / depth) == pytest.approx((60, 36), abs=1e-3)


def test_the_nearer_box_has_the_cell():
    boxes = padded([torch.stack([box(0, 24), box(0, 12)]), torch.zeros(0, 9)], torch.nan)
    cells = cell_labels(boxes, camera_ring(2, 48, 160).expand(2, -1, -1, -1), (48, 160), (6, 20))
    assert cells.objects[0, 0].unique().tolist() == [-1, 1]
    assert cells.geometry[0, 0, 1, 9].tolist() == pytest.approx([0.5, 0.5, -0.5])
    assert (cells.objects[0, 1] == -1).all() and (cells.objects[1] == -1).all()


def test_attention_is_guided_to_near_objects_only():
    references, centres, objects = (
        torch.tensor([[0.0, 0], [30, 0]]),
        torch.zeros(1, 1, 2),
        torch.tensor([[-1, 0]]),
    )
    right = torch.tensor([[0.24, 0.76], [1, 0]]).expand(1, 4, 2, 2)
    assert guide_loss(right, references, centres, objects).item() == pytest.approx(0, abs=1e-3)
    assert guide_loss(right.flip(2), references, centres, objects) > 1


def test_task_losses_grow_from_zero_at_the_labels():
    frame = Scene(0, 0, 1).frame(0)
    sample, boxes = Sample("frame", {}, frame=frame), torch.tensor(frame.objects.boxes).float()
    rows = {"scores": torch.ones(len(boxes)), "labels": torch.tensor(frame.objects.classes)}
    classes, lines = map(torch.tensor, frame.map_labels("ego", 5))
    logits, points = 24 * torch.eye(3)[classes][None] - 12, lines[None, ..., :2].float()
    for metres in (0, 0.1):
        moved = boxes + metres * torch.eye(9)[0]
        assert box_loss(rows | {"boxes": moved}, sample).item() == pytest.approx(0.5 * metres, abs=1e-3)
        outputs = {"logits": logits, "points": points + torch.tensor([metres, 0])}
        assert map_loss(outputs, sample).item() == pytest.approx(100 * metres / 60, abs=1e-3)
