"""Each rate as a weighted sum of terms ½ logdet(I + αZₜᵀZₜ), and a request to evaluate one.

These mirror `Family` and `Rates` in csrc/common/problem.h.
"""

from typing import NamedTuple

from ctrlfast._arrays import Array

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


CODING_RATE = Terms(pooled1=Family(1.0))
CLASS_RATES = Terms(within1=Family(1.0))
RATE_REDUCTION = Terms(pooled1=Family(1.0), within1=Family(per_source=-1.0))
RATE_DISTANCE = Terms(
    within1=Family(per_pair=-1.0), within2=Family(per_pair=-1.0), joint=Family(1.0)
)
CTRL_OBJECTIVE = Terms(
    pooled1=Family(1.0),
    pooled2=Family(1.0),
    within1=Family(per_source=-1.0, per_pair=-1.0),
    within2=Family(per_source=-1.0, per_pair=-1.0),
    joint=Family(1.0),
)


class Request(NamedTuple):
    """Checked inputs. Labels broadcast over the batch; the other arrays have its full shape."""

    terms: Terms
    rows1: Array
    rows2: Array | None
    labels1: Array | None
    labels2: Array | None
    membership: Array | None
    n_classes: int
    eps_sq: Array | float
    precision: str
    backend: str
    term_weights: Array | None = None  # (..., terms), float64, C order: multiplies the weights


class Wanted(NamedTuple):
    """Which outputs to compute, beside the total."""

    values: bool = False
    gradient1: bool = False
    gradient2: bool = False
    gradient_membership: bool = False


class Result(NamedTuple):
    """Outputs in the result type. The gradients are those of `total`."""

    total: Array  # (...): the weighted sum
    values: Array | None  # (..., terms): each term, unweighted
    gradient1: Array | None
    gradient2: Array | None
    gradient_membership: Array | None
