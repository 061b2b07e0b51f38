"""Each implementation of a case, ours or a baseline, as a call on one library's arrays."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ctrlfast._arrays import Array
from ctrlfast._diagnostics import cases
from ctrlfast._diagnostics.cases import Case, Errors, Workload
from ctrlfast._diagnostics.frameworks import Framework
from ctrlfast._diagnostics.isolation import Unavailable
from ctrlfast._rates import native
from ctrlfast._util.memory import check_memory


class Implementation(NamedTuple):
    call: Callable[[], Sequence[Array]]  # what is timed
    method: str = ""
    shuffled: bool = False  # whether its rows are in the workload's second order
    capturable: bool = False
    steps: int = 1  # of the decoder, in a call
    checked_call: Callable[[], Sequence[Array]] | None = None  # if that is not `call`

    def errors(self, workload: Workload, library: Framework) -> Errors:
        """Run it once, and compare its results with the exact ones."""
        outputs = (self.checked_call or self.call)()
        return workload.errors([library.get(x) for x in outputs], self.shuffled)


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
    rate = library.compile(functools.partial(workload.rate, backend=backend))
    call = functools.partial(rate, *cases.each(library.put, (Z, y, mask)))
    return Implementation(call, shuffled=shuffled, capturable=backend == "native")


def _tuned_decoder(workload: Workload, library: Framework, method: str) -> Implementation:
    from ctrlfast._diagnostics import torch_baselines

    Z, F, G = (library.put(x.copy()) for x in (workload.rows[0], *workload.players))
    options = {"eps_sq": workload.case.eps_sq, "rate": cases.DECODER_RATE}
    k = len(workload.case.sizes)
    step = torch_baselines.tuned_decoder_step(Z, k, F, G, method=method, **options)

    def take(steps: int) -> list[Array]:
        for _ in range(steps):
            step()
        return [G]

    # Twenty steps to a graph keep the launch and the cold cache a small part, as in a phase.
    return Implementation(
        functools.partial(take, 20),
        method,
        capturable=method in torch_baselines.CAPTURABLE,
        steps=20,
        checked_call=functools.partial(take, cases.CHECKED_STEPS),
    )


def _in_pytorch(workload: Workload, library: Framework, name: str) -> Iterator[Implementation]:
    from ctrlfast._diagnostics import torch_baselines as baselines

    sizes, eps_sq, normalize = workload.case.sizes, workload.case.eps_sq, workload.case.normalize
    if workload.case.kind == "decoder":
        yield from (_tuned_decoder(workload, library, method) for method in baselines.METHODS)
        return
    Z, y = library.put(workload.rows), library.put(workload.labels)
    if name == "tuned":
        for method in baselines.METHODS:
            run = baselines.tuned(Z, sizes, eps_sq, method, normalize)
            capturable = method in baselines.CAPTURABLE
            yield Implementation(functools.partial(run, Z), method, capturable=capturable)
        return
    loss = functools.partial(baselines.usual_reduction, y=y, n_classes=len(sizes), eps_sq=eps_sq)
    if name == "mcr2":
        from mcr2.primitives.coding_rate import DeltaR

        one_hot = library.xp.nn.functional.one_hot(y).to(Z.dtype)
        # That package squares its eps.
        loss = functools.partial(DeltaR, y_onehot=one_hot, eps=eps_sq**0.5)
    step = functools.partial(baselines.with_autograd, loss, normalize=normalize)
    if sizes and len(Z) == 1:
        # One matrix is passed as a matrix, as in the papers.
        yield Implementation(lambda: [x[None] for x in step(Z[0])])
    else:
        yield Implementation(functools.partial(step, Z))


def _in_jax(workload: Workload, library: Framework, name: str) -> Iterator[Implementation]:
    from ctrlfast._diagnostics import jax_baselines as baselines

    Z, case = library.put(workload.rows), workload.case
    options: dict[str, Any] = {
        "sizes": case.sizes,
        "eps_sq": case.eps_sq,
        "normalize": case.normalize,
    }
    for method in baselines.METHODS if name == "tuned" else [""]:
        run = functools.partial(baselines.tuned, method=method) if method else baselines.usual
        compiled = library.compile(functools.partial(run, **options))
        yield Implementation(functools.partial(compiled, Z), method)


def variants(workload: Workload, library: Framework, name: str) -> list[Implementation]:
    """The ways to run one implementation: "ctrlfast", "reference", "tuned", "usual" or "mcr2"."""
    case = workload.case
    if name == "ctrlfast":
        return [ours(workload, library)]
    # All but tuned go through every row for each class.
    k, most = len(case.sizes), 1e9 if library.device == "cpu" else 1e12
    if name != "tuned" and case.batch * k * case.n * case.d > most:
        raise Unavailable("it would take too long")
    if name == "reference":
        return [ours(workload, library, name)]
    if name != "tuned":
        # These factor d×d for every class.
        cells = case.batch * (k + 3) * case.d**2 + (name == "mcr2") * case.n * k * case.d
        try:
            # Three such arrays, in at most half of the memory.
            check_memory(6 * cells * np.dtype(case.dtype).itemsize, "it", "left out")
        except ValueError as error:
            raise Unavailable(str(error)) from None
    return list((_in_jax if library.module == "jax" else _in_pytorch)(workload, library, name))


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
