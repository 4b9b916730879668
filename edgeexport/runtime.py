"""Inference with a bundle, on the emulated NPU."""

import os
from typing import TYPE_CHECKING, Any

from edgeexport.bundle import Bundle
from edgeexport.data.live import as_record
from edgeexport.graph import Arrays
from edgeexport.npu.emulator import Emulator
from edgeexport.npu.target import load_target

if TYPE_CHECKING:
    from edgeexport.report.report import Report


class Runtime:
    """`Runtime("out/detr").run("street.jpg")` gives the outputs by name, as the NPU would compute them."""

    def __init__(self, bundle: "str | os.PathLike[str] | Report") -> None:
        self.bundle = Bundle(bundle)
        self.emulator = Emulator(self.bundle.program(), load_target(self.bundle.recipe.target))
        self._loader = self.bundle.loader()

    def run(self, sample: Any = None, /, **inputs: Any) -> Arrays:
        """Run one sample: a file, a picture, an array or tensor, or several by input name or in order."""
        recipe = self.bundle.recipe
        names = [name for name in recipe.inputs if not recipe.rig.get(name)]
        record = as_record(inputs if sample is None else sample, names, "The sample")
        return self.emulator.run(self._loader.for_bundle(self._loader.load(record).inputs))

    __call__ = run
