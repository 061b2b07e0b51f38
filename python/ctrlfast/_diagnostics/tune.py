"""`ctrlfast tune`: time both sides of each CUDA crossover, and keep what is right and faster."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ctrlfast._diagnostics import cases, frameworks, implementations, routes, timing
from ctrlfast._diagnostics.cases import LIMITS, Case, Errors
from ctrlfast._diagnostics.crossovers import Crossover, crossovers
from ctrlfast._diagnostics.isolation import Failure, Worker
from ctrlfast._diagnostics.reports import ResultTable, machine
from ctrlfast._io.old_paths import old_names
from ctrlfast._rates import tuning

__getattr__ = old_names(__name__)

Settings = Mapping[str, int]

# Times this close count as equal.
_NOISE = 1.03
# No shape may lose more than this to a new value, whatever the others gain.
_WORST_LOSS = 1.1
# A new value may have so many times the error of the default. Plain TF32 has hundreds.
_ERROR_GROWTH = 10


@dataclass(frozen=True)
class TunedSetting:
    setting: str
    default: int
    chosen: int
    best_gain: float | None = None  # the default's time over the chosen one's, on the best shape
    note: str = ""
    seconds: dict[int, list[float]] = field(default_factory=dict)  # by value, for each shape
    failed: bool = field(default=False, repr=False)

    def cells(self) -> list[str]:
        gain = "" if self.best_gain is None else f"{self.best_gain:.2f}×"
        return [self.setting, f"{self.default:,}", f"{self.chosen:,}", gain, self.note]


def _as_good(errors: Errors, default: Errors, dtype: str) -> bool:
    floor = 10 * float(np.finfo(dtype).eps)
    return errors.within(LIMITS[dtype]) and errors.worst <= _ERROR_GROWTH * max(
        default.worst, floor
    )


def route_errors(library: str, settings: Settings) -> dict[tuple[str, str], Errors]:
    """The errors of `ctrlfast check` under these settings, by route and input type."""
    with tuning.overridden(settings):
        return {
            (route.name, dtype): errors
            for route in routes.KERNEL_ROUTES["cuda"]
            if route.cases[0].runs_in(library)
            for dtype, errors in routes.worst_errors((route,), library, "cuda").items()
        }


def trials(case: Case, library_name: str, tried: Sequence[Settings]) -> list[tuple[Errors, float]]:
    """A case's errors and seconds under each of these settings."""
    library, workload = frameworks.framework(library_name, "cuda", case.dtype), cases.Workload(case)
    ours = implementations.ours(workload, library)

    def timer_under(settings: Settings) -> timing.Timer:
        if library.has_graphs:
            with tuning.overridden(settings):
                return library.replay_timer(library.capture(ours.call)[0])
        eager = library.eager_timer(ours.call)
        return tuning.overridden(settings)(eager)

    errors = []
    for settings in tried:
        with tuning.overridden(settings):
            errors.append(ours.errors(workload))
    seconds = timing.best_turns([*map(timer_under, tried)], budget=0.005, turns=3, at_least=5)
    return list(zip(errors, seconds, strict=True))


def fastest(seconds: Mapping[int, Sequence[float]], default: int) -> int:
    """The value that gains most over all the shapes. Of near equals, that nearest the default."""
    gains = {}
    for value, times in seconds.items():
        ratios = [before / after for before, after in zip(seconds[default], times, strict=True)]
        if min(ratios) * _WORST_LOSS >= 1:
            gains[value] = math.prod(r for r in ratios if not 1 / _NOISE < r < _NOISE)
    near_best = [value for value in gains if gains[value] * _NOISE > max(gains.values())]
    return min(near_best, key=lambda value: abs(value - default))


class _Tuner:
    """Settles one crossover after another, from the defaults, whatever was saved before."""

    def __init__(self, worker: Worker, library: str) -> None:
        self.worker, self.library, self.known = worker, library, tuning.settings()
        self.settings = {name: setting.default for name, setting in self.known.items()}
        self.default_errors = worker.run(route_errors, library, self.settings)
        if route := self.wrong_route(self.settings):
            raise RuntimeError(f"the kernels are wrong here ({route}); run `ctrlfast check`")

    def wrong_route(self, settings: Settings) -> str | None:
        for (route, dtype), errors in self.worker.run(route_errors, self.library, settings).items():
            if not _as_good(errors, self.default_errors[route, dtype], dtype):
                return f"{route}, {dtype}: error {errors.worst:.0e}"
        return None

    def settle(self, crossover: Crossover) -> TunedSetting:
        default = self.known[crossover.name].default
        unchanged = TunedSetting(crossover.name, default, default)
        try:
            return self._choose(crossover, unchanged)
        except Failure as failure:
            return replace(unchanged, note=f"a trial failed: {failure}")

    def _choose(self, crossover: Crossover, choice: TunedSetting) -> TunedSetting:
        name, known = crossover.name, self.known[crossover.name]
        values = [v for v in crossover.values if known.least <= v <= known.most]
        values = list(dict.fromkeys([known.default, *values]))
        shapes = [case for case in crossover.cases if case.runs_in(self.library)]
        if len(values) == 1 or not shapes:
            return replace(choice, note="no choice here")

        tried = [{**self.settings, **crossover.held, name: value} for value in values]
        seconds: dict[int, list[float]] = {value: [] for value in values}
        faults = {}
        for case in shapes:
            results = self.worker.run(trials, case, self.library, tried)
            for value, (errors, time) in zip(values, results, strict=True):
                seconds[value].append(time)
                if not _as_good(errors, results[0][0], case.dtype):
                    faults[value] = f"{case.name}: error {errors.worst:.0e}"
        if known.default in faults:
            return replace(choice, note=f"WRONG: {faults[known.default]}", failed=True)

        chosen = fastest({v: s for v, s in seconds.items() if v not in faults}, known.default)
        if chosen != known.default and (route := self.wrong_route({**self.settings, name: chosen})):
            faults[chosen], chosen = route, known.default
        self.settings[name] = chosen
        gain = max(np.divide(seconds[known.default], seconds[chosen]))
        note = "; ".join(f"{value} is wrong ({fault})" for value, fault in faults.items())
        return replace(choice, chosen=chosen, best_gain=float(gain), note=note, seconds=seconds)


def tune(*, verbose: bool = True) -> ResultTable[TunedSetting]:
    """Find the best settings of the CUDA kernels for the first visible GPU, and keep them.

    A setting leaves its default only for a value that is faster and as accurate. Tensor cores are
    such a setting. The result goes to the user's cache folder, and holds for this model of GPU and
    this build, in this process and in later ones. ``info()["cuda_tuned"]`` says if it is in use.

    Parameters
    ----------
    verbose : bool, default=True
        Print each setting when it is settled.

    Returns
    -------
    table
        Has ``rows``, ``to_json()`` and ``ok``. If it is not ok, nothing was saved.

    Raises
    ------
    RuntimeError
        There is no GPU, or the kernels are wrong at their defaults.
    """
    frameworks.require_gpu("tuning")
    # An unwritable folder should not cost a whole run.
    tuning.file_of().parent.mkdir(parents=True, exist_ok=True)
    with Worker(timeout=120) as worker:
        tuner = _Tuner(worker, frameworks.first_on_gpu(worker))
        columns = {"Setting": max(map(len, tuner.known)), "Default": 9, "Chosen": 9}
        report = ResultTable[TunedSetting](
            machine(), columns | {"Best gain": 0, "Note": 0}, verbose
        )
        for crossover in crossovers(tuning.gpu().processors):
            report.add(tuner.settle(crossover))
    report.say(f"\nSaved in {tuning.save(tuner.settings)}" if report else "\nNothing was saved.")
    return report
