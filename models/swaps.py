"""Static stand-ins for the modules whose shapes depend on the camera rig. Recipes name them under `swaps`.

Each builds tables of indices from the rig, which export moves to the host, and reads through them with
nearest GridSamples. A table takes its size from the first rig that it meets, plus headroom. A later rig that
does not fit is an error, here and in the exported graph.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeexport.capture.guards import require
from edgeexport.errors import UserError
from edgeexport.models.bevformer import CameraAttention
from edgeexport.models.lift_splat import VoxelPooling

CHUNK = 4  # items that one round of pooling sums
TABLE_WIDTH = 128  # long lists are folded into rows, so that a 16-bit grid can address them


def look_up(maps: Tensor, index: Tensor) -> Tensor:
    """The cells of `maps` [B, C, H, W], numbered row by row, at `index` [B, h, w], as [B, C, h, w]."""
    height, width = maps.shape[2:]
    x, y = (index % width).float(), (index // width).float()
    grid = torch.stack(((2 * x + 1) / width - 1, (2 * y + 1) / height - 1), -1)
    return functional.grid_sample(maps, grid, "nearest", "border", align_corners=False)


def _positions(chosen: Tensor, slots: int, filler: int, zero: Tensor) -> Tensor:
    """`nonzero` along the last axis, at the fixed length `slots`."""
    slot = torch.where(chosen, chosen.long().cumsum(-1) - 1, slots) + zero
    numbers = torch.arange(chosen.shape[-1], device=chosen.device).expand_as(slot)
    return slot.new_full((*slot.shape[:-1], slots + 1), filler).scatter(-1, slot, numbers)[..., :slots]


def _fits(needed: Tensor, room: int, what: str, remedy: str) -> Tensor:
    return require(
        needed <= room,
        f"rig_overflow_in_{what.replace(' ', '_')}",
        f"The camera rig overflows the exported tables: expected at most {room} {what}, found more. "
        f"Check the camera matrices, or convert again with this rig in the first sample or a larger "
        f"swap_args.{remedy}.",
    )


def _check_sizing(headroom: float, sees_something: Tensor) -> None:
    if not (isinstance(headroom, int | float) and 0 <= headroom < math.inf):
        raise UserError(f"swap_args: expected a headroom of 0 or more, such as 0.25; found {headroom!r}.")
    if not sees_something:
        raise UserError(
            "No camera of the first sample sees the BEV, so its tables cannot be sized. Give data with real "
            "camera matrices, which must fit the size of the input images."
        )


class SampledCameraAttention(nn.Module):
    """Packs each camera's cells into a virtual grid as wide as the BEV, and samples the results back.

    It has rows for `headroom` more cells than a camera of the first rig sees. A cell reads from as many
    cameras as overlap in that rig, or from `overlap` if that is more.
    """

    def __init__(self, original: CameraAttention, headroom: float = 0.1, overlap: int = 2) -> None:
        super().__init__()
        self.sampling = original.sampling
        self.headroom, self.overlap, self.rows = headroom, overlap, 0

    def forward(self, bev: Tensor, features: Tensor, references: Tensor, seen: Tensor) -> Tensor:
        batch, rows, columns, _ = bev.shape
        counts, overlaps = seen.long().sum(2), seen.long().sum(1)
        if not self.rows:
            _check_sizing(self.headroom, seen.any())
            self.rows = min(rows, math.ceil(int(counts.max()) * (1 + self.headroom) / columns))
            self.overlap = max(self.overlap, int(overlaps.max()))
        slots = self.rows * columns
        zero = _fits(counts.max(), slots, "cells a camera", "CameraAttention.headroom")
        cells = _positions(seen, slots, 0, zero)  # [B, cameras, slots]
        used = torch.arange(slots, device=bev.device) < counts[..., None]
        references = references.gather(2, cells[..., None, None].expand(-1, -1, -1, *references.shape[3:]))
        references = torch.where(used[..., None, None], references, 0.5)  # cell 0 may project anywhere
        results = self.sampling(self.pack(bev, cells), features.flatten(0, 1), references.flatten(0, 1))
        return self.unpack(results.unflatten(0, (batch, -1)), seen, cells, used).unflatten(1, (rows, columns))

    def pack(self, bev: Tensor, cells: Tensor) -> Tensor:
        """The queries [B * cameras, slots, C]."""
        packed = look_up(bev.permute(0, 3, 1, 2), cells)
        return packed.permute(0, 2, 3, 1).flatten(0, 1)

    def unpack(self, results: Tensor, seen: Tensor, cells: Tensor, used: Tensor) -> Tensor:
        """`results` [B, cameras, slots, C] to their mean for each cell [B, cells, C]."""
        overlaps = seen.long().sum(1)
        zero = _fits(overlaps.max(), self.overlap, "cameras a cell", "CameraAttention.overlap")
        cameras = _positions(seen.transpose(1, 2), self.overlap, 0, zero).transpose(1, 2)
        slot = (seen.long().cumsum(2) - 1).clamp(min=0).gather(1, cameras)  # [B, overlap, cells]
        turns = torch.arange(self.overlap, device=seen.device)[:, None]
        shares = (turns < overlaps[:, None]).float() / overlaps[:, None].clamp(min=1).float()
        virtual = results.flatten(1, 2).transpose(1, 2).unflatten(2, (seen.shape[1] * self.rows, -1))
        samples = look_up(virtual, cameras * results.shape[2] + slot)
        return (samples * shares[:, None]).sum(2).transpose(1, 2)


class GatheredCameraAttention(SampledCameraAttention):
    """The same tables, read by a gather and written back by a scatter, for targets without GridSample."""

    def pack(self, bev: Tensor, cells: Tensor) -> Tensor:
        index = cells.flatten(1)[..., None].expand(-1, -1, bev.shape[3])
        return bev.flatten(1, 2).gather(1, index).view(-1, cells.shape[2], bev.shape[3])

    def unpack(self, results: Tensor, seen: Tensor, cells: Tensor, used: Tensor) -> Tensor:
        shares = (
            used.float() / seen.long().sum(1).clamp(min=1).gather(1, cells.flatten(1)).view_as(used).float()
        )
        rows = (results * shares[..., None]).flatten(1, 2)
        total = rows.new_zeros(len(rows), seen.shape[2], rows.shape[2])
        return total.scatter_add(1, cells.flatten(1)[..., None].expand_as(rows), rows)


class SampledPooling(nn.Module):
    """LSS pooling as a tree of lookups and sums, and a last lookup that puts the sums in their cells.

    Most cells hold no point or a few, and those near a camera over fifty, so one padded table would be
    mostly padding. Instead each round sums chunks of four items of one cell. The chunks of a cell that has
    several are the items of the next round. A round's last chunk stays empty, as a zero to pad with.
    """

    def __init__(self, original: VoxelPooling, headroom: float = 0.5) -> None:
        super().__init__()
        self.rows, self.columns, self.headroom = original.rows, original.columns, headroom
        self.room: list[int] = []  # the chunks of each round

    def forward(self, depth: Tensor, context: Tensor, cells: Tensor) -> Tensor:
        batch, cameras, bins, pixels = depth.shape
        self.room = self.room or self.measure(cells.flatten(1))
        (points, *later), places = self.tables(cells.flatten(1))
        filled, points = (points >= 0).float(), points.clamp(min=0)
        weights = look_up(depth.view(batch, 1, cameras * bins, pixels), points) * filled[:, None]
        features = look_up(context.transpose(1, 2), points // (bins * pixels) * pixels + points % pixels)
        sums = [(features * weights).sum(2).unflatten(2, (-1, TABLE_WIDTH))]
        for items, room in zip(later, self.room, strict=False):
            samples = look_up(sums[-1], torch.where(items < 0, room - 1, items))
            sums.append(samples.sum(2).unflatten(2, (-1, TABLE_WIDTH)))
        return look_up(torch.cat(sums, 2), places.view(batch, self.rows, self.columns))

    def counts(self, cells: Tensor) -> Tensor:
        """The items of each cell [B, cells], from the cell of each item [B, N], which is -1 for none."""
        counts = cells.new_zeros(len(cells), 1 + self.rows * self.columns)
        return counts.scatter_add(1, cells + 1, torch.ones_like(cells))[:, 1:]

    def measure(self, cells: Tensor) -> list[int]:
        """Later rounds vary more between rigs and cost little, so each gets a third of the last, or more."""
        counts = self.counts(cells)
        _check_sizing(self.headroom, counts.any())
        rooms, fullest = [0.0], int(counts.max())
        while counts.any():
            counts = (counts + CHUNK - 1) // CHUNK
            rooms.append(max(int(counts.sum(1).max()) * (1 + self.headroom), rooms[-1] / 3))
            counts[counts == 1] = 0
        while CHUNK ** (len(rooms) - 1) < fullest * (1 + self.headroom):
            rooms.append(rooms[-1] / 3)
        return [(int(room) // TABLE_WIDTH + 1) * TABLE_WIDTH for room in rooms[1:]]

    def tables(self, cells: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each round's items [B, CHUNK, chunks], -1 for padding, and each cell's place among all chunks."""
        remedy = "VoxelPooling.headroom"
        rounds, places = [], cells.new_full((len(cells), self.rows * self.columns), self.room[0] - 1)
        for turn, room in enumerate(self.room):
            counts = self.counts(cells)
            chunks = (counts + CHUNK - 1) // CHUNK
            first_item, first_chunk = counts.cumsum(1) - counts, chunks.cumsum(1) - chunks
            zero = _fits(chunks.sum(1).max(), room - 1, f"chunks in pooling round {turn + 1}", remedy)
            places = torch.where(chunks == 1, sum(self.room[:turn]) + first_chunk, places)

            numbers = torch.arange(cells.shape[1], device=cells.device)
            keys = torch.where(cells < 0, counts.shape[1], cells) * len(numbers) + numbers
            order = keys.sort(1).indices  # the items cell by cell, and then those of no cell
            cell = cells.gather(1, order)
            slot = (first_chunk * CHUNK - first_item).gather(1, cell.clamp(min=0)) + numbers
            slot = torch.where(cell < 0, room * CHUNK, slot) + zero
            items = cells.new_full((len(cells), room * CHUNK + 1), -1).scatter(1, slot, order)
            rounds.append(items[:, :-1].unflatten(1, (room, CHUNK)).transpose(1, 2))

            first = rounds[-1][:, 0]
            cells = cells.gather(1, first.clamp(min=0))
            cells = torch.where((first >= 0) & (chunks.gather(1, cells.clamp(min=0)) > 1), cells, -1)
        most = CHUNK ** len(self.room)
        return rounds, places + _fits(chunks.max() * most, most, "points a cell", remedy)
