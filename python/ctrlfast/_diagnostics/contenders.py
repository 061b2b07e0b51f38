"""Each implementation of a case as a call on one library's arrays, and a race between them."""

import functools
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ctrlfast._arrays import Array
from ctrlfast._diagnostics import cases, timing
from ctrlfast._diagnostics.cases import Case, Errors, Problem
from ctrlfast._diagnostics.frameworks import Framework, framework
from ctrlfast._diagnostics.isolation import Unavailable, describe
from ctrlfast._diagnostics.reports import error_cell, microseconds
from ctrlfast._rates import native
from ctrlfast._util.memory import check_memory

# A method this much slower than the best in the trial is out of the race.
_OUT_OF_THE_RACE = 1.4
# A baseline may win by a method that is less accurate than ctrlfast, up to this error.
_USABLE = 0.1
# A call of so many seconds on a CPU needs no warm-up and few repeats.
_SLOW = 0.5


class Contender(NamedTuple):
    call: Callable[[], Sequence[Array]]  # what is timed
    method: str = ""
    shuffled: bool = False  # whether its rows are in the problem's second order
    capturable: bool = False
    steps: int = 1  # of the decoder, in a call
    checked_call: Callable[[], Sequence[Array]] | None = None  # if that is not `call`

    def errors(self, problem: Problem, library: Framework, outputs: Sequence[Array]) -> Errors:
        return problem.errors([library.get(x) for x in outputs], self.shuffled)


def ours(problem: Problem, library: Framework, backend: str = "native") -> Contender:
    case = problem.case
    if case.kind == "decoder":
        take = problem.phase(native.decoder_phase, library.put)
        steps = 1000 if case.d <= 40 else 200  # the paper's phases
        return Contender(
            lambda: [take(steps)],
            capturable=True,
            steps=steps,
            checked_call=lambda: [take(cases.CHECKED_STEPS)],
        )
    # The baselines get sorted classes, and ctrlfast shuffled ones.
    Z, y, shuffled = problem.rows, problem.labels, bool(case.sizes)
    if shuffled:
        Z, y = Z.take(problem.shuffle, 1), y[problem.shuffle]
    rate = library.compile(functools.partial(problem.rate, backend=backend))
    call = functools.partial(rate, library.put(Z), library.put(y) if shuffled else None)
    return Contender(call, shuffled=shuffled, capturable=backend == "native")


def _tuned_decoder(problem: Problem, library: Framework, method: str) -> Contender:
    from ctrlfast._diagnostics import torch_baselines

    Z, F, G = (library.put(x.copy()) for x in (problem.rows[0], *problem.players))
    options = {"eps_sq": problem.case.eps_sq, "rate": cases.DECODER_RATE}
    k = len(problem.case.sizes)
    step = torch_baselines.tuned_decoder_step(Z, k, F, G, method=method, **options)

    def take(steps: int) -> list[Array]:
        for _ in range(steps):
            step()
        return [G]

    # Twenty steps to a graph keep the launch and the cold cache a small part, as in a phase.
    return Contender(
        functools.partial(take, 20),
        method,
        capturable=method in torch_baselines.CAPTURABLE,
        steps=20,
        checked_call=functools.partial(take, cases.CHECKED_STEPS),
    )


def _in_pytorch(problem: Problem, library: Framework, name: str) -> Iterator[Contender]:
    from ctrlfast._diagnostics import torch_baselines as baselines

    sizes, eps_sq = problem.case.sizes, problem.case.eps_sq
    if problem.case.kind == "decoder":
        yield from (_tuned_decoder(problem, library, method) for method in baselines.METHODS)
        return
    Z, y = library.put(problem.rows), library.put(problem.labels)
    if name == "tuned":
        for method in baselines.METHODS:
            run = (
                baselines.tuned_reduction(Z, sizes, eps_sq, method)
                if sizes
                else baselines.tuned_rate(Z, eps_sq, method)
            )
            capturable = method in baselines.CAPTURABLE
            yield Contender(functools.partial(run, Z), method, capturable=capturable)
        return
    loss = functools.partial(baselines.usual_reduction, y=y, n_classes=len(sizes), eps_sq=eps_sq)
    if name == "mcr2":
        from mcr2.primitives.coding_rate import DeltaR

        one_hot = library.xp.nn.functional.one_hot(y).to(Z.dtype)
        # That package squares its eps.
        loss = functools.partial(DeltaR, y_onehot=one_hot, eps=eps_sq**0.5)
    if sizes and len(Z) == 1:
        # One matrix is passed as a matrix, as in the papers.
        yield Contender(lambda: [x[None] for x in baselines.with_autograd(loss, Z[0])])
    else:
        yield Contender(functools.partial(baselines.with_autograd, loss, Z))


def _in_jax(problem: Problem, library: Framework, name: str) -> Iterator[Contender]:
    from ctrlfast._diagnostics import jax_baselines as baselines

    Z, sizes, eps_sq = library.put(problem.rows), problem.case.sizes, problem.case.eps_sq
    for method in baselines.METHODS if name == "tuned" else [""]:
        run = functools.partial(baselines.tuned, method=method) if method else baselines.usual
        compiled = library.compile(functools.partial(run, sizes=sizes, eps_sq=eps_sq))
        yield Contender(functools.partial(compiled, Z), method)


def contenders(problem: Problem, library: Framework, name: str) -> list[Contender]:
    """The ways to run one implementation: "ctrlfast", "reference", "tuned", "usual" or "mcr2"."""
    case = problem.case
    if name == "ctrlfast":
        return [ours(problem, library)]
    # All but tuned go through every row for each class.
    k, most = len(case.sizes), 1e9 if library.device == "cpu" else 1e12
    if name != "tuned" and case.batch * k * case.n * case.d > most:
        raise Unavailable("it would take too long")
    if name == "reference":
        return [ours(problem, library, name)]
    if name != "tuned":
        # These factor d×d for every class.
        cells = case.batch * (k + 3) * case.d**2 + (name == "mcr2") * case.n * k * case.d
        try:
            # Three such arrays, in at most half of the memory.
            check_memory(6 * cells * np.dtype(case.dtype).itemsize, "it", "left out")
        except ValueError as error:
            raise Unavailable(str(error)) from None
    return list((_in_jax if library.module == "jax" else _in_pytorch)(problem, library, name))


def heats(case: Case, library: str) -> list[tuple[str, ...]]:
    """The implementations for this library's arrays, in groups that take turns. Ours is first."""
    in_framework = library in ("PyTorch", "JAX")
    close = ("ctrlfast", "tuned") if in_framework else ("ctrlfast",)
    if case.kind == "decoder":
        return [close] if case.runs_in(library) else []
    found: list[tuple[str, ...]] = [close, ("usual",) if in_framework else ("reference",)]
    suits_mcr2 = library == "PyTorch" and case.sizes and (case.batch, case.dtype) == (1, "float32")
    if suits_mcr2 and importlib.util.find_spec("mcr2"):
        found.append(("mcr2",))
    return found


@dataclass(frozen=True)
class Timing:
    case: str
    input: str  # whose arrays go in and come out
    implementation: str
    seconds: float | None = None  # of a call or a decoder step; of a replay, where there is a graph
    eager_seconds: float | None = None  # where there is a graph
    over_ctrlfast: float | None = None  # this time over ctrlfast's on the same input
    error: float | None = None  # against the float64 reference: the larger for value and gradient
    method: str = ""
    status: str = "ok"  # or "wrong", "failed" or "skipped"
    note: str = ""
    on_gpu: bool = field(default=False, repr=False)

    @property
    def failed(self) -> bool:
        """Only ctrlfast's own faults fail a run."""
        ours = self.implementation in ("ctrlfast", "reference")
        return ours and self.status in ("wrong", "failed")

    def cells(self) -> list[str]:
        ratio = "" if self.over_ctrlfast is None else f"{self.over_ctrlfast:,.1f}×"
        times = [self.seconds, *[self.eager_seconds] * self.on_gpu]
        status = "" if self.status == "ok" else self.status
        remark = ": ".join(filter(None, [status, self.note or self.method]))
        names = [self.case, self.input, self.implementation]
        return [*names, *map(microseconds, times), ratio, error_cell(self.error), remark]


@dataclass
class _Runner:
    """A contender that has been checked and has had a trial."""

    name: str
    contender: Contender
    errors: Errors
    lap: timing.Lap
    seconds: float
    eager_seconds: float | None


def _trial(
    problem: Problem, library: Framework, name: str, one: Contender, budget: float
) -> _Runner:
    outputs: list[Array] = []
    first = timing.on_the_clock(lambda: outputs.extend((one.checked_call or one.call)()))()
    errors = one.errors(problem, library, outputs)
    outputs.clear()
    lap, eager = library.eager_lap(one.call), None
    nothing_to_warm = library.device == "cpu" and library.module != "jax" and not one.checked_call
    seconds = first if nothing_to_warm and first > 2 * _SLOW else timing.median(lap, budget)
    if library.has_graphs:
        eager = seconds
        if one.capturable:
            lap = library.replay_lap(library.capture(one.call)[0])
            seconds = timing.median(lap, budget, at_least=3)
    return _Runner(name, one, errors, lap, seconds, eager)


def race(
    case: Case, library_name: str, device: str, names: Sequence[str], budget: float, turns: int
) -> list[Timing]:
    """Check these implementations, then time them in turns of `budget` seconds.

    One with several methods is given the time of the fastest that is usable.
    """
    library, problem = framework(library_name, device, case.dtype), cases.problem_of(case)
    limits, faults = cases.LIMITS[case.dtype], {}
    runners: list[_Runner] = []
    eager = {}
    for name in names:
        tried = []
        for contender in contenders(problem, library, name):
            try:
                tried.append(_trial(problem, library, name, contender, budget))
            except Exception as error:
                faults[name] = describe(error)
        tried = [runner for runner in tried if runner.errors.worst < _USABLE] or tried
        best = min((runner.seconds for runner in tried), default=math.inf)
        runners += [runner for runner in tried if runner.seconds <= _OUT_OF_THE_RACE * best]
        eager[name] = min((r.eager_seconds for r in tried if r.eager_seconds), default=None)

    if any(runner.seconds > _SLOW for runner in runners):
        turns = -(-turns // 4) if "ctrlfast" in names else 0
    if turns:
        times = timing.best_turns([runner.lap for runner in runners], budget, turns)
        for runner, seconds in zip(runners, times, strict=True):
            runner.seconds = min(runner.seconds, seconds)

    results = []
    for name in names:
        row = Timing(case.name, library_name, name, status="failed", note=faults.get(name, ""))
        if own := [runner for runner in runners if runner.name == name]:
            winner, eager_seconds = min(own, key=lambda runner: runner.seconds), eager[name]
            row = replace(
                row,
                seconds=winner.seconds / winner.contender.steps,
                eager_seconds=eager_seconds and eager_seconds / winner.contender.steps,
                error=winner.errors.worst,
                method=winner.contender.method,
                status="ok" if winner.errors.within(limits) else "wrong",
                note=row.note and f"one method failed: {row.note}",
            )
        results.append(row)
    return results
