"""Each rate as a weighted sum of terms ½ logdet(I + αZₜᵀZₜ), and a request to evaluate one.

These mirror `Family`, `Source` and `Rates` in csrc/common/problem.h. The bindings read the fields
of a request by name.
"""

from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple

from ctrlfast._arrays.base import A, Shape

PRECISIONS = ("auto", "float32", "float64")
BACKENDS = ("auto", "native", "reference")


class Family(NamedTuple):
    """Terms of one kind. One of nₜ rows has α = alpha_scale·d/(nₜε²), and the weight

    constant + per_source·nₜ/(rows of its source) + per_pair·nₜ/(rows of its class in both sources).
    """

    constant: float = 0.0
    per_source: float = 0.0
    per_pair: float = 0.0
    alpha_scale: float = 1.0

    def weight(self, size: Any, source: Any, pair: Any) -> Any:
        """The weight of a term of `size` rows. Neither divisor may be 0."""
        return self.constant + self.per_source * size / source + self.per_pair * size / pair


ABSENT = Family(alpha_scale=0.0)


class Terms(NamedTuple):
    """The families of a rate, in the order that their values are returned."""

    pooled1: Family = ABSENT  # one term: all rows of Z1
    pooled2: Family = ABSENT
    within1: Family = ABSENT  # a term per class: its rows of Z1
    within2: Family = ABSENT
    joint: Family = ABSENT  # a term per class: its rows of Z1 and Z2

    def size(self, n_classes: int) -> int:
        """How many terms there are."""
        present = [family.alpha_scale != 0 for family in self]
        return sum(present[:2]) + sum(present[2:]) * n_classes

    def times(self, factor: float) -> "Terms":
        """These terms with every weight multiplied by `factor`."""
        if factor == 1:
            return self
        return Terms(*[Family(factor * a, factor * b, factor * c, d) for a, b, c, d in self])


# For each field of `Terms`: whether it has a term per class, and which sources give the rows.
KINDS = (False, (0,)), (False, (1,)), (True, (0,)), (True, (1,)), (True, (0, 1))

# A request with no terms has matrices for its rows. It stands for `rate_from_moment` or, if its
# eps_sq is None, for `logdet`.
MATRICES = Terms()
CODING_RATE = Terms(pooled1=Family(1.0))
CLASS_RATES = Terms(within1=Family(1.0))
RATE_REDUCTION = Terms(pooled1=Family(1.0), within1=Family(per_source=-1.0))
RATE_DISTANCE = Terms(
    within1=Family(per_pair=-1.0), within2=Family(per_pair=-1.0), joint=Family(1.0)
)


def closed_loop(first: float, second: float, distance: float) -> Terms:
    """first·ΔR(Z) + second·ΔR(Ẑ) + distance·Σⱼ distance(Zⱼ, Ẑⱼ)."""
    return Terms(
        pooled1=Family(first),
        pooled2=Family(second),
        within1=Family(per_source=-first, per_pair=-distance),
        within2=Family(per_source=-second, per_pair=-distance),
        joint=Family(distance),
    )


CTRL_OBJECTIVE = closed_loop(1.0, 1.0, 1.0)


class Wanted(NamedTuple):
    """Which outputs to compute, beside the total."""

    values: bool = False
    gradient1: bool = False
    gradient2: bool = False
    gradient_membership: bool = False


TOTAL_ALONE = Wanted()


# The fields of a request that may hold arrays. The differentiable ones are in the order of their
# gradients.
ROWS = ("rows1", "rows2")
DIFFERENTIABLE = (*ROWS, "membership")
# These hold one integer or boolean for each row, and broadcast over the batch.
BY_ROW = ("labels1", "labels2", "mask1", "mask2")
DIRECTIONS = ("direction1", "direction2")
ARRAYS = (*DIFFERENTIABLE, *BY_ROW, "term_weights", "eps_sq")


class Source(NamedTuple):
    """One input's rows, and how they fall into classes. The arrays are as in `Request`."""

    rows: Any
    labels: Any = None
    membership: Any = None
    mask: Any = None
    normalize: bool = False


class Request(NamedTuple, Generic[A]):
    """One call: first the user's arguments, which `checks.check` then makes as typed here."""

    terms: Terms
    rows1: A  # (..., n₁, d)
    rows2: A | None = None  # (..., n₂, d), in the dtype of rows1
    labels1: A | None = None  # (n₁,), or broadcasting to (..., n₁)
    labels2: A | None = None
    membership: A | None = None  # (..., n₁, k)
    n_classes: Any = 1  # k: an int, or a symbol while code is traced. None has it counted.
    eps_sq: Any = 1.0  # a float, or an array of one number
    precision: str = "auto"
    backend: str = "auto"
    normalize: bool = False
    mask1: A | None = None  # (n₁,), or broadcasting to (..., n₁): bool, int32 or int64
    mask2: A | None = None
    term_weights: A | None = None  # (..., terms), float64, C order: multiplies the weights
    # Each is shaped like its rows. With either, the request is for the derivatives of the values
    # and the gradients along them, and its result has no total. It may not have a membership.
    direction1: A | None = None
    direction2: A | None = None

    def sources(self) -> list[Source]:
        first = Source(self.rows1, self.labels1, self.membership, self.mask1, self.normalize)
        second = Source(self.rows2, self.labels2, None, self.mask2, self.normalize)
        return [first] if self.rows2 is None else [first, second]

    def arrays(self) -> dict[str, Any]:
        """The fields that hold arrays, by name."""
        names = ARRAYS[:-1] if type(self.eps_sq) is float else ARRAYS
        return {name: x for name in names + DIRECTIONS if (x := getattr(self, name)) is not None}

    def changed(self, names: Iterable[str], change: Callable[[Any], Any]) -> "Request":
        """This request with `change` applied to each of these fields that is not None."""
        fields = {name: x for name in names if (x := getattr(self, name)) is not None}
        return self._replace(**{name: change(x) for name, x in fields.items()})

    def has_direction(self) -> bool:
        return self.direction1 is not None or self.direction2 is not None

    def has_mask(self) -> bool:
        return self.mask1 is not None or self.mask2 is not None

    def result_shapes(self, wanted: Wanted) -> list[Shape | None]:
        """The shape of each field of the `Result`, or None for one that is left out."""
        batch = tuple(self.rows1.shape[:-2])
        inputs = zip((self.rows1, self.rows2, self.membership), wanted[1:], strict=True)
        return [
            None if self.has_direction() else batch,
            (*batch, self.terms.size(self.n_classes)) if wanted.values else None,
            *(x.shape if keep and x is not None else None for x, keep in inputs),
        ]


class Result(NamedTuple, Generic[A]):
    """Outputs in the result type. The gradients are those of `total`."""

    total: A  # (...): the weighted sum
    values: A | None = None  # (..., terms): each term, unweighted
    gradient1: A | None = None
    gradient2: A | None = None
    gradient_membership: A | None = None
