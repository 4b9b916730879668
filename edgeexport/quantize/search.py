"""`auto`: the fastest plan that meets the goal, found with the allocator and confirmed on the emulator.

Predicted damage ranks plans well, but its scale is only roughly that of the goal. Running one plan fixes
the scale, since noise power grows in step with damage, and lost AP with its root.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgeexport.quantize.allocate import Allocator, Plan
from edgeexport.verify import Figure, Verdict

AP_MARGIN = 0.7  # on the calibration data, a plan may lose this share of what the goal allows
DB_MARGIN = 1.5
BONUS = 0.02  # of the time, spent on further accuracy
FIRST_TRY = 0.10  # above the fastest plan's time: about where the curve bends
MOST_RUNS = 4
LARGEST_STEP = 8.0  # by which one run may raise the damage
CURVE_POINTS = 8


@dataclass
class CurvePoint:
    latency_ms: float  # estimated
    mac_cost: float
    figure: str
    value: float  # predicted from the damage; measured on the calibration data where `chosen`
    chosen: bool


@dataclass
class Trial:
    plan: Plan
    verdict: Verdict

    @property
    def limiting(self) -> Figure | None:
        return min((f for f in self.verdict.figures if f.goal is not None), key=_room, default=None)

    @property
    def room(self) -> float:
        """By what factor the damage may grow before the goal's margin is used up."""
        room = LARGEST_STEP if self.limiting is None else _room(self.limiting)
        return min(room, 0.25 if self.verdict.faults else LARGEST_STEP)


def find_plan(allocator: Allocator, run: Callable[[Plan], Verdict]) -> Trial:
    """The fastest plan that meets the goal with its margin; the most accurate if none does."""
    fastest = allocator.trade(0.0)
    plan = _improved(allocator, fastest, FIRST_TRY)
    trials: list[Trial] = []
    while True:
        trials.append(trial := Trial(plan, run(plan)))
        good = [t for t in trials if t.room >= 1]
        best = min(good, key=lambda t: t.plan.cost, default=None)
        if len(trials) >= MOST_RUNS and best is not None:
            return best
        # Each retreat is bolder, so that the runs stay few however far off the prediction is.
        budget = plan.damage * (trial.room if trial.room >= 1 else trial.room * 0.8 ** len(trials))
        cheapest = allocator.cheapest(budget) if len(trials) < MOST_RUNS else None
        if cheapest is None:
            if best is not None:
                return best
            plan = _improved(allocator, plan, math.inf)
            if plan.damage < 0.9 * trial.plan.damage:
                trials.append(Trial(plan, run(plan)))
            return max(trials, key=lambda t: (t.verdict.passed, t.room))
        plan = _improved(allocator, cheapest, BONUS)
        if best is not None and plan.cost > best.plan.cost - BONUS * best.plan.latency_ms:
            return best


def fit_latency(allocator: Allocator, latency_ms: float, run: Callable[[Plan], Verdict]) -> Trial:
    """The most accurate plan within the time; the fastest if none is."""
    limit, around = latency_ms, allocator.trade(0.0).damage or 1.0
    for _ in range(3):  # crossings to the host depend on widths in a way that the program does not see
        plan = allocator.most_accurate(max(around / 100, allocator.floor), latency_ms=limit)
        if plan is None or plan.latency_ms <= latency_ms:
            break
        limit -= plan.latency_ms - latency_ms + 1e-6
    if plan is None or plan.latency_ms > latency_ms:
        plan = allocator.quickest
    return Trial(plan, run(plan))


def trace_curve(allocator: Allocator, chosen: Trial) -> list[CurvePoint]:
    """Accuracy against latency, from the fastest plan to the most accurate."""
    figure = chosen.limiting
    if figure is None or not chosen.plan.damage:
        return []
    rates = np.geomspace(1e-3, 30, CURVE_POINTS - 1) * chosen.plan.latency_ms / chosen.plan.damage
    plans = {round(plan.latency_ms, 6): plan for plan in map(allocator.trade, (0.0, *rates))}
    plans[round(chosen.plan.latency_ms, 6)] = chosen.plan
    return [
        CurvePoint(
            plan.latency_ms,
            plan.mac_cost,
            figure.name,
            _predict(figure, plan.damage / chosen.plan.damage),
            plan is chosen.plan,
        )
        for _, plan in sorted(plans.items())
    ]


def _improved(allocator: Allocator, plan: Plan, extra: float) -> Plan:
    """The most accurate plan that takes at most that share longer."""
    around = max(plan.damage / 10, allocator.floor, 1e-30)
    better = allocator.most_accurate(around, cost=plan.cost + extra * plan.latency_ms)
    return better if better is not None and better.damage < plan.damage else plan


def _room(figure: Figure) -> float:
    assert figure.goal is not None
    if figure.unit == "dB":
        return 10 ** (min(figure.value - figure.goal - DB_MARGIN, 100) / 10)
    lost = 100 - figure.value
    return (AP_MARGIN * (100 - figure.goal) / lost) ** 2 if lost > 0 else math.inf


def _predict(figure: Figure, growth: float) -> float:
    if figure.unit == "dB":
        return figure.value - 10 * math.log10(max(growth, 1e-12))
    return 100 * (figure.value / 100) ** math.sqrt(growth)
