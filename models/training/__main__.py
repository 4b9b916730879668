"""`python -m edgeexport.models.training`: train the small models on the synthetic drive."""

from dataclasses import replace
from pathlib import Path

import click
import torch

from edgeexport.models.training.runs import HELD_OUT, RUNS, SCENES, float_map, painted, train


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(RUNS)))
@click.option(
    "-o", "--out", type=click.Path(file_okay=False, path_type=Path), default="out/weights", show_default=True
)
@click.option("--seed", type=click.IntRange(0, 2**31), default=0, help="Of the weights and of the scenes.")
@click.option("--steps", type=click.IntRange(1), help="In place of each model's own number.")
@click.option("--scenes", type=click.IntRange(1), default=SCENES, show_default=True)
@click.option("--data", default=HELD_OUT, show_default=True, help="Where the final mAP is measured.")
def main(names: tuple[str, ...], out: Path, seed: int, steps: int | None, scenes: int, data: str) -> None:
    """Train NAMES, by default all three, and write NAME.safetensors for `convert NAME --weights`."""
    torch.set_num_threads(1)  # the tensors are too small to share, and the result then repeats exactly
    torch.set_flush_denormal(True)
    out.mkdir(parents=True, exist_ok=True)
    for name in names or RUNS:
        schedule, file = RUNS[name].schedule, out / f"{name}.safetensors"
        train(name, painted(name, scenes, seed), replace(schedule, steps=steps or schedule.steps), file, seed)
        click.echo(f"{file}: float mAP {float_map(name, data, file):.1f} on {data} (synthetic)")


if __name__ == "__main__":
    main()
