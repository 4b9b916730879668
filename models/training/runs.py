"""How each small model is trained."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from edgeexport.calib_data.drive import named_records
from edgeexport.models import small
from edgeexport.models.training.data import Example, batches, paint
from edgeexport.models.training.loop import Schedule, fit
from edgeexport.models.training.maptr import MapObjective
from edgeexport.models.training.objective import Objective
from edgeexport.models.training.petr import PetrObjective
from edgeexport.models.training.score import mean_ap
from edgeexport.models.training.sparse4d import Sparse4DObjective
from edgeexport.pipeline.job import open_job
from edgeexport.progress import note
from edgeexport.recipe_file import load_recipe

SCENES = 800
HELD_OUT = "drive:30x10"  # of another seed than any scene for training or calibration
REPORT_EVERY = 500  # steps


@dataclass(frozen=True)
class Run:
    objective: Callable[[Any, Sequence[Example]], Objective]
    schedule: Schedule


RUNS = {
    "maptroe_small": Run(MapObjective, Schedule(steps=3000, batch=4, rate=5e-3)),
    "petr_small": Run(PetrObjective, Schedule(steps=2000, batch=4, rate=4e-3)),
    "sparse4d_small": Run(Sparse4DObjective, Schedule(steps=2000, batch=4, rate=4e-3)),
}


def painted(name: str, scenes: int = SCENES, seed: int = 0) -> list[list[Example]]:
    """Training scenes with the inputs of a recipe."""
    recipe = load_recipe(name)
    return paint({x: spec for x, spec in recipe.inputs.items() if x not in recipe.state}, scenes, seed)


def train(
    name: str, scenes: list[list[Example]], schedule: Schedule, file: Path, seed: int = 0, **settings: Any
) -> None:
    """Train from scratch. `file` gets the weights so far at every report. `settings` go to the factory."""
    torch.manual_seed(seed)
    model = getattr(small, name)(trained=False, **settings)
    objective = RUNS[name].objective(model, [example for scene in scenes for example in scene])
    image = load_recipe(name).inputs["images"].image
    assert image is not None
    recent = []
    steps = fit(objective, batches(scenes, image, schedule.batch, objective.clip, seed), schedule)
    for step, losses in enumerate(steps, 1):
        recent.append(losses)
        if step % REPORT_EVERY == 0 or step == schedule.steps:
            means = ", ".join(f"{x} {statistics.fmean(each[x] for each in recent):.2f}" for x in losses)
            note(f"{name}, step {step} of {schedule.steps}: {means}")
            save_file({key: x.contiguous() for key, x in model.state_dict().items()}, file)
            recent.clear()


def float_map(name: str, data: str, file: Path | None = None, skip: int = 0, **settings: Any) -> float:
    """The PyTorch model's mAP on a part of the drive, with the weights of `file` or else its own."""
    job = open_job(name, {"weights": file, "settings": {"args": {"trained": file is None, **settings}}})
    records = named_records(data)
    job.settle(records[0])
    return mean_ap(job.source.run, job.recipe, records, skip)
