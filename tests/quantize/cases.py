"""Converting a small module under default settings, and running the result as a user would."""

import numpy as np
import torch
from torch import nn

import edgeexport
from edgeexport.ops import open_session


class Net(nn.Module):
    """A module from a function of (self, x) and the parts that it uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.register_buffer(name, part) if torch.is_tensor(part) else self.add_module(name, part)

    def forward(self, x):
        return self.function(self, x)


def normal(*shape, count=24, seed=0):
    rng = np.random.default_rng(seed)
    return [{"x": rng.standard_normal(shape, np.float32)} for _ in range(count)]


class Converted:
    def __init__(self, model, samples, folder, **options):
        self.model, self.folder = model.eval(), folder / "bundle"
        self.report = edgeexport.convert(model, samples, self.folder, **options)
        self.runtime = edgeexport.Runtime(self.folder)

    def compare(self, sample):
        """The first output of PyTorch, of the emulator and of ONNX Runtime."""
        with torch.no_grad():
            want = self.model(torch.from_numpy(sample["x"]))
        want = next(iter(want.values())) if isinstance(want, dict) else want
        emulated = next(iter(self.runtime.run(sample).values()))
        return want.numpy(), emulated, open_session(self.folder / "model.onnx").run(None, sample)[0]

    def widths(self, op):
        return [row.widths for row in self.report.estimate.ops if row.op == op]
