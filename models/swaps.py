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

CHUNK = 16  # points that pooling sums in its first step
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
        f"Check the camera matrices, or convert again with a larger {remedy}.",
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

    def __init__(self, original: CameraAttention, headroom: float = 0.25, overlap: int = 2) -> None:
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
        zero = _fits(counts.max(), slots, "cells a camera", "swap_args.CameraAttention.headroom")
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
        zero = _fits(overlaps.max(), self.overlap, "cameras a cell", "swap_args.CameraAttention.overlap")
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
    """LSS pooling as three lookups: points into chunks of one cell, chunks into cells, cells into the map.

    Most cells are empty, and those near a camera hold a hundred points, so one padded table would be mostly
    padding. The last slot of each table is never used: it sums to zero, and all padding points to it.
    """

    def __init__(self, original: VoxelPooling, headroom: float = 0.5) -> None:
        super().__init__()
        self.rows, self.columns, self.headroom = original.rows, original.columns, headroom
        self.room: list[int] = []  # for chunks, for occupied cells, and for the chunks of one cell

    def forward(self, depth: Tensor, context: Tensor, cells: Tensor) -> Tensor:
        batch, cameras, bins, pixels = depth.shape
        points, filled, chunks, places = self.tables(cells.flatten(1))
        pixel = points // (bins * pixels) * pixels + points % pixels
        weights = look_up(depth.view(batch, 1, cameras * bins, pixels), points) * filled[:, None].float()
        sums = (look_up(context.transpose(1, 2), pixel) * weights).sum(2)
        sums = look_up(sums.unflatten(2, (-1, TABLE_WIDTH)), chunks).sum(2)
        return look_up(sums.unflatten(2, (-1, TABLE_WIDTH)), places.view(batch, self.rows, self.columns))

    def tables(self, cells: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """From each point's cell [B, N]: the points of each chunk [B, CHUNK, chunks] and which are no padding,
        the chunks of each occupied cell [B, most, occupied], and each cell's place among those [B, cells]."""
        total, numbers = self.rows * self.columns, torch.arange(cells.shape[1], device=cells.device)
        cells = torch.where(cells < 0, total, cells)
        counts = cells.new_zeros(len(cells), total + 1).scatter_add(1, cells, torch.ones_like(cells))[
            :, :total
        ]
        lengths = (counts + CHUNK - 1) // CHUNK
        occupied = counts > 0
        needs = lengths.sum(1).max(), occupied.long().sum(1).max(), lengths.max()
        if not self.room:
            _check_sizing(self.headroom, occupied.any())
            *lists, most = (math.ceil(int(need) * (1 + self.headroom)) for need in needs)
            self.room = [*(length | (TABLE_WIDTH - 1) for length in lists), most]
        chunk_room, cell_room, most = self.room
        names = ("chunks of points", "occupied cells", "chunks a cell")
        zero = torch.stack(
            [
                _fits(*limit, "swap_args.VoxelPooling.headroom")
                for limit in zip(needs, self.room, names, strict=True)
            ]
        ).sum()

        order = (cells * len(numbers) + numbers).sort(1).indices  # the points, cell by cell
        first_point, first_chunk = counts.cumsum(1) - counts, lengths.cumsum(1) - lengths
        cell = cells.gather(1, order)
        slot = (first_chunk * CHUNK - first_point).gather(1, cell.clamp(max=total - 1)) + numbers
        slots = (chunk_room + 1) * CHUNK
        points = cells.new_full((len(cells), slots + 1), -1)
        points = points.scatter(1, torch.where(cell < total, slot, slots) + zero, order)
        points = points[:, :slots].unflatten(1, (-1, CHUNK)).transpose(1, 2)

        listed = _positions(occupied, cell_room + 1, total, zero)
        start, length = (functional.pad(x, (0, 1)).gather(1, listed)[:, None] for x in (first_chunk, lengths))
        steps = torch.arange(most, device=cells.device)[:, None]
        chunks = torch.where(steps < length, start + steps, chunk_room)
        return (
            points.clamp(min=0),
            points >= 0,
            chunks,
            torch.where(occupied, occupied.long().cumsum(1) - 1, cell_room),
        )
