"""A request as the flat arguments that registered operators and `autograd.Function` need."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ctrlfast._rates import checks
from ctrlfast._rates.terms import BY_ROW, Family, Request, Terms, Wanted

Tensors = Sequence[Tensor | None]

# Programs saved by `torch.export` hold calls in this form, so it may only gain arguments that have
# defaults, at its end. An operator's own arguments go where the braces are.
SCHEMA = (
    "Tensor rows1, Tensor? rows2, Tensor? membership, Tensor? labels1, Tensor? labels2, "
    "Tensor? term_weights, Tensor? eps_tensor, float? eps_number, float[] terms, "
    "SymInt n_classes, str precision, str backend, int[] wanted, {}"
    "Tensor? mask1=None, Tensor? mask2=None, bool normalize=False, "
    "Tensor? direction1=None, Tensor? direction2=None"
)
# Most arguments are the fields of a request, by the same names.
NAMES = tuple(word.split()[1].partition("=")[0] for word in SCHEMA.format("").split(", "))
REQUIRED = NAMES.index("wanted") + 1

FUNCTIONS: dict[str, type[torch.autograd.Function]] = {}


def flatten(request: Request[Tensor], wanted: Wanted) -> tuple[Any, ...]:
    """A call in the order of `SCHEMA`. Defaults are left out: each costs torch.func time."""
    fields: dict[str, Any] = dict(zip(Request._fields, request, strict=True))
    fields["eps_tensor"] = fields["eps_number"] = None
    fields["eps_tensor" if isinstance(request.eps_sq, Tensor) else "eps_number"] = request.eps_sq
    fields["terms"] = [number for family in request.terms for number in family]
    fields["wanted"] = [int(keep) for keep in wanted]
    has_all = request.has_mask() or request.normalize or request.has_direction()
    return tuple([fields[name] for name in (NAMES if has_all else NAMES[:REQUIRED])])


def unflatten(arguments: Sequence[Any]) -> tuple[Request[Tensor], Wanted]:
    """The call that `arguments` start with. The last may be left out."""
    fields = dict(zip(NAMES, arguments, strict=False))
    tensor, number, wanted = map(fields.pop, ("eps_tensor", "eps_number", "wanted"))
    numbers, width = fields.pop("terms"), len(Family._fields)
    terms = Terms(*(Family(*numbers[at : at + width]) for at in range(0, len(numbers), width)))
    request = Request(terms, **fields, eps_sq=tensor if number is None else number)
    return request, Wanted(*map(bool, wanted))


def each(request: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A named tuple with each of its tensors changed."""
    return type(request)(*[change(x) if isinstance(x, Tensor) else x for x in request])


class FlatFunction(torch.autograd.Function):
    """A Function that takes a flat call. `passes.apply` finds each by its name."""

    def __init_subclass__(cls) -> None:
        FUNCTIONS[cls.__name__] = cls

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[Any], *flat: Any) -> tuple[Tensors, Any]:
        """The mapped axis leads the batch where it can. Otherwise each entry gets a call."""
        eps_sq = NAMES.index("eps_tensor")
        mapped, size = list(flat), info.batch_size
        places = [i for i, x in enumerate(flat) if isinstance(x, Tensor)]
        for i in places:
            x = flat[i]
            mapped[i] = x.expand(size, *x.shape) if axes[i] is None else x.movedim(axes[i], 0)
        if axes[eps_sq] is not None or mapped[0].ndim > checks.MAX_BATCH_AXES + 2:
            columns = [x if i in places else [x] * size for i, x in enumerate(mapped)]
            results = zip(*map(cls.apply, *columns), strict=True)
            outputs = tuple(None if x[0] is None else torch.stack(x) for x in results)
        else:
            mapped[eps_sq] = flat[eps_sq]
            for i in map(NAMES.index, BY_ROW):
                while i in places and mapped[i].ndim < mapped[0].ndim - 1:
                    mapped[i] = mapped[i][:, None]
            outputs = cls.apply(*mapped)
        return outputs, tuple(None if x is None else 0 for x in outputs)
