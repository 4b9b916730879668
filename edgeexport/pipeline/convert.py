"""source model -> capture -> rewrite -> quantize -> emulate and price -> check -> bundle"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np
import onnx_ir as ir

from edgeexport import bundle
from edgeexport.capture.load import capture
from edgeexport.capture.onnx_file import load_onnx
from edgeexport.capture.source import Source
from edgeexport.data.dataset import Loader, doubts, split
from edgeexport.data.files import read_arrays, write_arrays
from edgeexport.data.sample import Lazy, Record, Sample
from edgeexport.errors import UserError
from edgeexport.graph import Arrays, save
from edgeexport.npu.latency import estimate
from edgeexport.npu.parts import write_parts
from edgeexport.npu.qdq import is_quantized, read_qdq, write_qdq
from edgeexport.npu.target import Target
from edgeexport.pipeline.job import BUILTIN_NOTE, Data, Job, Location, Model, Options, open_job
from edgeexport.progress import note, track
from edgeexport.quantize import Quantized, quantize
from edgeexport.recipe import Recipe
from edgeexport.report.report import Report
from edgeexport.rewrite import Rewritten, rewrite
from edgeexport.verify import Judge, infer_kinds
from edgeexport.verify.check import check_export


def convert(
    model: Model, samples: Data | None = None, out: Location | None = None, **options: Unpack[Options]
) -> Report:
    """Write a checked bundle to `out`, by default a new temporary folder, and return its report.

    `model` is a live module, which stays as it is, or any SOURCE of the command line. `samples` is a path or
    any iterable of samples. A missed goal raises nothing: see `passed`. Bad input raises `UserError`.
    """
    out = Path(tempfile.mkdtemp(prefix="edgeexport-")) if out is None else Path(out).expanduser()
    with bundle.writing(out) as draft:
        job = open_job(model, options)
        records = job.calibration_data(samples, draft.path / bundle.SAMPLES, draft.scratch)
        calibration, held_out = split(records, job.recipe.calibration.samples)

        captured = capture_job(job, calibration)
        save(captured.model, draft.path / bundle.SOURCE)
        reference = _record_outputs(job.source, captured.loader.samples(held_out), draft.scratch)
        name, recipe, target, reference_name = job.name, job.recipe, job.target, job.source.description
        draft.write_recipe(_repeatable(job, draft.path), target)
        draft.write_split(calibration, held_out)
        del job  # the source's weights and buffers would otherwise add to the peak of memory

        rewritten, judge, quantized = rewrite_and_quantize(captured, calibration, target, recipe)
        save(quantized.float_model, draft.path / bundle.FLOAT)
        exported = write_qdq(quantized.program)
        save(exported, draft.path / bundle.MODEL)
        write_parts(exported, draft.path / bundle.PARTS)

        program = read_qdq(load_onnx(draft.path / bundle.MODEL))  # what is judged is the file
        report = Report(
            model=name,
            estimate=estimate(program.model.graph, program.widths, target),
            target=target.name,
            precision=recipe.precision,
            rewrites=rewritten.log.to_json(),
            advice=rewritten.advice,
            curve=quantized.curve,
            notes=[*captured.notes, *quantized.notes],
            max_latency=recipe.max_latency,
            bundle=out,
        )
        if held_out:
            report.check = check_export(
                captured.loader.samples(held_out),
                reference,
                quantized.float_model,
                program,
                target,
                judge,
                reference_name=reference_name,
                feed=lambda sample: captured.loader.for_bundle(sample.inputs),
                float_file=draft.path / bundle.FLOAT,
            )
        else:
            report.notes.append("A single sample leaves none to check on. Give two or more, or run `check`.")
        report.write(draft.path)
    return report


@dataclass
class Captured:
    model: ir.Model
    loader: Loader
    notes: list[str]


def capture_job(job: Job, calibration: Sequence[Record]) -> Captured:
    """Capture and verify the job's model, and complete its recipe with what the data shows."""
    loader = job.settle(calibration[0])
    feeds = loader.feeds(calibration)
    notes = doubts(feeds, job.recipe.inputs)
    for doubt in notes:
        note(f"Warning: {doubt}")
    if job.recipe.calibration.data is None:
        notes.append(BUILTIN_NOTE)
    note(f"Capturing {job.name} ...")
    # A second sample shows what the trace has frozen of the first.
    model = capture(job.source, feeds[0], probes=feeds[:2])
    if is_quantized(model):
        raise UserError(
            f"{job.name} is quantized already. Give the float model, or price it with `benchmark`."
        )
    declared = job.recipe.outputs
    job.recipe.outputs = infer_kinds(_finite_outputs(job.source, loader.load(calibration[0])), declared)
    for name, spec in job.recipe.outputs.items():
        if name not in declared or declared[name].kind is None:
            background = "" if spec.background == "none" else f", background {spec.background}"
            note(f"Inferred output '{name}': {spec.kind}{background}.")
    return Captured(model, loader, notes)


def rewrite_and_quantize(
    captured: Captured, calibration: Sequence[Record], target: Target, recipe: Recipe, fold_only: bool = False
) -> tuple[Rewritten, Judge, Quantized]:
    feeds = captured.loader.feeds(calibration)
    note(f"Rewriting for {target.name} ...")
    rewritten = rewrite(captured.model, target, recipe, feeds, fold_only=fold_only)
    del captured.model
    judge = Judge(recipe.outputs, recipe.accuracy, rewritten.model.graph)
    if not fold_only:
        feeds = Lazy(captured.loader.for_bundle, feeds)
    return rewritten, judge, quantize(rewritten.model, feeds, target, recipe, judge)


def _finite_outputs(source: Source, sample: Sample) -> Arrays:
    outputs = source.run(sample.inputs)
    for name, array in outputs.items():
        if np.isnan(array).any():
            raise UserError(
                f"Output '{name}' of {source.description} holds NaN for the sample '{sample.name}', before "
                "any conversion. Check the weights, and that the data is preprocessed as in training."
            )
    return outputs


def _record_outputs(source: Source, samples: Sequence[Sample], scratch: Path) -> Callable[[Sample], Arrays]:
    """Run the source once on each sample, and return a lookup of the results, which wait on disk."""
    files = {}
    for index, sample in enumerate(track(samples, "Running the source on the held-out samples")):
        files[sample.name] = scratch / "reference" / f"{index}.npz"
        write_arrays(files[sample.name], _finite_outputs(source, sample))
    return lambda sample: dict(read_arrays(files[sample.name]))


def _repeatable(job: Job, folder: Path) -> Recipe:
    """A recipe cannot name a live module, so it names the module's captured graph."""
    if not job.is_live:
        return job.recipe
    captured = {"model": str(folder / bundle.SOURCE), "weights": None, "args": {}, "swaps": {}}
    return job.recipe.model_copy(update=captured)
