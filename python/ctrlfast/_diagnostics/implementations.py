"""Each implementation of a case, ours or a baseline, as a call on one library's arrays."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ctrlfast._arrays import Array
from ctrlfast._diagnostics import cases
from ctrlfast._diagnostics.cases import Case, Errors, Workload
from ctrlfast._diagnostics.frameworks import Framework
from ctrlfast._rates import native
from ctrlfast._util.memory import check_memory


class Implementation(NamedTuple):
    call: Callable[[], Sequence[Array]]  # what is timed
    method: str = ""
    shuffled: bool = False  # whether its rows are in the workload's second order
    capturable: bool = False
    steps: int = 1  # of the decoder, in a call
    checked_call: Callable[[], Sequence[Array]] | None = None  # if that is not `call`

    def errors(self, workload: Workload) -> Errors:
        """Run it once, and compare its results with the exact ones."""
        return workload.errors((self.checked_call or self.call)(), self.shuffled)


def ours(workload: Workload, library: Framework, backend: str = "native") -> Implementation:
    case = workload.case
    if case.kind == "decoder":
        take = workload.phase(native.decoder_phase, library.put)
        steps = 1000 if case.d <= 40 else 200  # the paper's phases
        return Implementation(
            lambda: [take(steps)],
            capturable=True,
            steps=steps,
            checked_call=lambda: [take(cases.CHECKED_STEPS)],
        )
    (Z, y, mask), shuffled = workload.inputs(np.asarray), bool(case.sizes) and not case.masked
    if shuffled:
        # The baselines get sorted classes, and ctrlfast shuffled ones.
        Z, y = Z.take(workload.shuffle, 1), y[workload.shuffle]
    rate = library.compile(partial(workload.rate, backend=backend))
    call = partial(rate, *cases.each(library.put, (Z, y, mask)))
    return Implementation(call, shuffled=shuffled, capturable=backend == "native")


def _tuned_in_pytorch(workload: Workload, library: Framework) -> Iterator[Implementation]:
    from ctrlfast._diagnostics import torch_baselines as baselines

    case, Z = workload.case, library.put(workload.rows)
    for method in baselines.METHODS:
        capturable = method in baselines.CAPTURABLE
        if case.kind != "decoder":
            run = baselines.tuned(Z, case, method)
            yield Implementation(partial(run, Z), method, capturable=capturable)
            continue
        F, G = (library.put(x.copy()) for x in workload.players)
        take = baselines.tuned_decoder_step(Z[0], F, G, case, method)
        # Twenty steps to a graph keep the launch and the cold cache a small part, as in a phase.
        timed, checked = (partial(take, steps) for steps in (20, cases.CHECKED_STEPS))
        yield Implementation(timed, method, capturable=capturable, steps=20, checked_call=checked)


def _by_autograd(workload: Workload, library: Framework, name: str) -> Implementation:
    from ctrlfast._diagnostics.torch_baselines import usual_reduction

    case, torch = workload.case, library.xp
    Z, y = library.put(workload.rows), library.put(workload.labels)
    loss = partial(usual_reduction, y=y, n_classes=len(case.sizes), eps_sq=case.eps_sq)
    if name == "mcr2":
        from mcr2.primitives.coding_rate import DeltaR

        # That package squares its eps.
        one_hot = torch.nn.functional.one_hot(y).to(Z.dtype)
        loss = partial(DeltaR, y_onehot=one_hot, eps=case.eps_sq**0.5)
    # One matrix with classes is passed as a matrix, as in the papers.
    given = Z[0] if case.sizes and len(Z) == 1 else Z

    def step() -> list[Array]:
        rows = given.detach().requires_grad_()
        value = loss(torch.nn.functional.normalize(rows, dim=-1) if case.normalize else rows)
        return [value.detach().view(-1), torch.autograd.grad(value.sum(), rows)[0].reshape(Z.shape)]

    return Implementation(step)


def _in_jax(workload: Workload, library: Framework, name: str) -> Iterator[Implementation]:
    from ctrlfast._diagnostics import jax_baselines as baselines

    Z = library.put(workload.rows)
    for method in baselines.METHODS if name == "tuned" else [""]:
        run = partial(baselines.tuned, method=method) if method else baselines.usual
        yield Implementation(partial(library.compile(partial(run, case=workload.case)), Z), method)


def variants(workload: Workload, library: Framework, name: str) -> list[Implementation]:
    """The ways to run one implementation: "ctrlfast", "reference", "tuned", "usual" or "mcr2"."""
    if name in ("ctrlfast", "reference"):
        return [ours(workload, library, "native" if name == "ctrlfast" else name)]
    if library.module == "jax":
        return list(_in_jax(workload, library, name))
    if name == "tuned":
        return list(_tuned_in_pytorch(workload, library))
    return [_by_autograd(workload, library, name)]


def check_size(case: Case, device: str, name: str) -> None:
    """Raise ValueError if this implementation would need too much time or memory."""
    case.check_memory()
    # The slow ones go through every row for each class.
    k, most = len(case.sizes), 1e9 if device == "cpu" else 1e12
    if name != "ctrlfast" and case.batch * k * case.n * case.d > most:
        raise ValueError("it would take too long")
    if name in ("usual", "mcr2"):
        # These factor d×d for every class. Three such arrays may take half of the memory.
        cells = case.batch * (k + 3) * case.d**2 + (name == "mcr2") * case.n * k * case.d
        check_memory(6 * cells * np.dtype(case.dtype).itemsize, "it", "left out")


def groups(case: Case, library: str) -> list[tuple[str, ...]]:
    """The implementations for this library's arrays, in groups that are timed together."""
    in_framework = library in ("PyTorch", "JAX")
    close = ("ctrlfast", "tuned") if in_framework else ("ctrlfast",)
    if case.kind == "decoder":
        return [close] if case.runs_in(library) else []
    found: list[tuple[str, ...]] = [close, ("usual",) if in_framework else ("reference",)]
    suits_mcr2 = library == "PyTorch" and case.sizes and (case.batch, case.dtype) == (1, "float32")
    if suits_mcr2 and importlib.util.find_spec("mcr2"):
        found.append(("mcr2",))
    return found
