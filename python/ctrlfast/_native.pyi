"""Types of the extension. Each job returns its workspace in bytes: see csrc/common/problem.h."""

from collections.abc import Callable
from typing import TypeAlias

from ctrlfast._arrays.base import A, Library
from ctrlfast._rates.terms import Request, Result

# The arrays' library, for the gate in csrc/bindings_gate.h. None is for NumPy.
_Gate: TypeAlias = Library[A] | None
# None for the CPU. Otherwise the device, the stream, and a function that gives a workspace of so
# many bytes. If that gives None, the job does not run.
_Launch: TypeAlias = tuple[int, int, Callable[[int], A | None]] | None

def rates(gate: _Gate[A], launch: _Launch[A], request: Request[A], result: Result[A]) -> int: ...
def hessian_products(
    gate: _Gate[A], launch: _Launch[A], request: Request[A], result: Result[A]
) -> int: ...
def grams(
    gate: _Gate[A],
    launch: _Launch[A],
    rows: A,
    labels: A | None,
    membership: A | None,
    mask: A | None,
    normalize: bool,
    n_classes: int,
    grams: A,
    masses: A,
) -> int: ...
def factors(
    gate: _Gate[A],
    launch: _Launch[A],
    matrices: A,
    eps_sq: A | float | None,
    precision: str,
    values: A,
    gradient: A | None,
) -> int: ...
def products(
    gate: _Gate[A],
    launch: _Launch[A],
    rows: A,
    labels: A | None,
    membership: A | None,
    mask: A | None,
    normalize: bool,
    operators: A,
    gradient: A,
    gradient_membership: A | None,
) -> int: ...
def decoder_phase(
    gate: _Gate[A],
    launch: _Launch[A],
    codes: A,
    labels: A,
    n_classes: int,
    largest_class: int,
    encoder: A,
    decoder: A,
    first_moment: A,
    second_moment: A,
    eps_sq: float,
    rate: float,
    steps_taken: int,
    steps: int,
    stiefel: bool,
) -> int: ...
def count_classes(gate: _Gate[A], labels: A, /) -> int: ...
def set_thread_hook(hook: Callable[[], None], /) -> None: ...
def cuda_built() -> bool: ...
def cuda_device_count() -> int: ...
def cuda_build() -> str: ...
def cuda_device(device: int, /) -> tuple[str, int, int, int, int]: ...
def cuda_settings(device: int, /) -> dict[str, tuple[int, int, int, int]]: ...
def cuda_set_setting(device: int, name: str, value: int, /) -> None: ...
def cpu_isa() -> str: ...
def cpu_isas() -> list[str]: ...
def set_cpu_isa(name: str, /) -> None: ...
def threads() -> int: ...
def set_threads(count: int, /) -> None: ...
