"""Small modules that remember, each in another way."""

from collections import deque

import numpy as np
import torch
from torch import nn


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encode, self.mix = nn.Linear(8, 8), nn.Linear(8, 8)
        self.reset()


class LastOutput(Remembering):
    """Mixes in its last output, and has a branch for the empty cache."""

    def reset(self):
        self.cache = None

    def forward(self, x):
        y = self.encode(x)
        y = y.tanh() if self.cache is None else y + 0.5 * self.mix(self.cache)
        self.cache, self.shown = y.detach(), x * 2
        return y


class Average(Remembering):
    """Writes to a buffer that does not start at zero."""

    def reset(self):
        self.mean = nn.Buffer(torch.ones(4, 8))

    def forward(self, x):
        self.mean.mul_(0.7).add_(0.3 * self.encode(x))
        return self.mix(self.mean)


class Queue(Remembering):
    def reset(self):
        self.past = deque(maxlen=3)

    def forward(self, x):
        self.past.append(self.encode(x))
        return self.mix(sum(age * y for age, y in enumerate(self.past, 1)) / len(self.past))


class Window(Remembering):
    """One tensor that grows to its final length."""

    def reset(self):
        self.rows, self.calls = None, 0

    def forward(self, x):
        y, self.calls = self.encode(x)[None], self.calls + 1
        self.rows = y if self.calls == 1 else torch.cat((self.rows, y))[-2:]
        return self.mix(self.rows.mean(0))


class Speed(Remembering):
    """Divides by the time since the last frame."""

    def reset(self):
        self.last = None

    def forward(self, x, time):
        y = self.encode(x)
        before, then = self.last or (torch.zeros_like(y), time - 0.5)
        self.last = y, time
        return (y - before) / (time - then).float()


class Cached(Remembering):
    """Keeps a constant, and remembers nothing."""

    def reset(self):
        self.table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(8.0)
        return self.encode(x) + self.table


class Counting(Remembering):
    def reset(self):
        self.count = 0

    def forward(self, x):
        self.count += 1
        return self.encode(x) * self.count


class Endless(Remembering):
    def reset(self):
        self.past = []

    def forward(self, x):
        self.past.append(self.encode(x))
        return sum(self.past)


class Cell(Remembering):
    """Explicit state."""

    def reset(self):
        pass

    def forward(self, x, hidden):
        hidden = 0.9 * hidden + self.encode(x).tanh()
        return {"y": self.mix(hidden), "new_hidden": hidden}


def frames(count, seed=0):
    """Each with an input `x` and a time near 1.5e9 s, where float32 has steps of 128 s."""
    rng = np.random.default_rng(seed)
    times = 1.5e9 + np.cumsum(rng.choice([0.45, 0.5, 0.55], count))
    return [{"x": rng.standard_normal((4, 8), np.float32), "time": np.array(time)} for time in times]
