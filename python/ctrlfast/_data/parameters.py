"""An estimator's parameters, each declared once with its type, its default and its allowed values.

    @parameters.declared
    class Model(BaseEstimator):
        epochs: int | str = parameters.integer("auto")

As scikit-learn requires, the constructor only stores the values. `fit` calls `check`. A default of
None or "auto" is always allowed. Plain functions call the checks below directly.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, dataclass_transform

import numpy as np

T = TypeVar("T")


@dataclass_transform(eq_default=False)
def declared(estimator: type[T]) -> type[T]:
    """Write the constructor of a class from its annotations, as `dataclass` does.

    The estimator does not become a dataclass itself, since Dask would then hash and copy it by its
    parameters alone, and lose what was fitted. The defaults stay on the class, where they serve the
    pickles of releases that lacked a parameter.
    """
    cls: Any = estimator
    own = {name: vars(cls)[name] for name in cls.__annotations__ if name != "_"}
    bases = (getattr(cls, "_parameters", object),)
    twin = type(cls.__name__, bases, own | {"__annotations__": cls.__annotations__})
    cls._parameters = dataclasses.dataclass(twin)
    cls.__init__ = cls._parameters.__init__
    for field in dataclasses.fields(cls._parameters):
        setattr(cls, field.name, field.default)
    return cls


def check(estimator: Any) -> None:
    """Raise ValueError for the first parameter whose value is not allowed."""
    for field in dataclasses.fields(estimator._parameters):
        if "check" in field.metadata:
            field.metadata["check"](field.name, getattr(estimator, field.name))


def integer(default: Any, minimum: int = 1, *, also: tuple = ()) -> Any:
    """An integer of at least `minimum`, or one of the values in `also`."""
    return _field(default, partial(check_integer, minimum=minimum, also=_special(default, also)))


def positive(default: Any, *, zero: bool = False) -> Any:
    """A finite number above 0, or with `zero` also 0."""
    return _field(default, partial(check_positive, zero=zero, also=_special(default, ())))


def choice(*choices: str) -> Any:
    """One of some names. The first is the default."""
    return _field(choices[0], partial(check_choice, choices=choices))


def flag(default: bool | str) -> Any:
    """True or False."""

    def check(name: str, value: Any) -> None:
        if not isinstance(value, bool | np.bool_):
            _check(name, value, False, "True or False", _special(default, ()))

    return _field(default, check)


def optional(kind: Any, wanted: str) -> Any:
    """None, which is the default, or an instance of `kind`. `wanted` says that in words."""

    def check(name: str, value: Any) -> None:
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name} must be {wanted} or None, not {value!r}")

    return _field(None, check)


def _special(default: Any, also: tuple) -> tuple:
    return (default, *also) if isinstance(default, str | None) else also


def _field(default: Any, check: Callable[[str, Any], None]) -> Any:
    return dataclasses.field(default=default, metadata={"check": check})


def check_integer(name: str, value: Any, minimum: int = 1, *, also: tuple = ()) -> None:
    """Require an integer of at least `minimum`, or one of the special values in `also`."""
    valid = isinstance(value, numbers.Integral) and int(value) >= minimum
    _check(name, value, valid, f"an integer of at least {minimum}", also)


def check_positive(name: str, value: Any, *, zero: bool = False, also: tuple = ()) -> None:
    """Require a finite positive number, 0 if `zero`, or one of the special values in `also`."""
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    valid = 0 < number < math.inf or (zero and number == 0)
    _check(name, value, valid, f"a finite number {'>=' if zero else '>'} 0", also)


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    _check(name, value, isinstance(value, str) and value in choices, repr(choices[0]), choices[1:])


def _check(name: str, value: Any, valid: bool, wanted: str, also: tuple) -> None:
    """Refuse a value that is neither `valid` nor among `also`. True and False are no numbers."""
    if isinstance(value, bool) or not (valid or (isinstance(value, str | None) and value in also)):
        raise ValueError(f"{name} must be {' or '.join([wanted, *map(repr, also)])}, not {value!r}")


def make_generator(random_state: Any) -> np.random.Generator:
    """A generator from None, a seed, a `Generator`, or scikit-learn's usual `RandomState`."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    return np.random.default_rng(random_state)
