"""A fused op is a schema and one JAX function. Its shapes, gradient and mutating forms are derived from them.

The function names the parameters that it implements, as the schema does (`x` may stand for `self`). Any other
parameter must keep its default, or the call raises `NotImplementedError`. Arguments arrive as they do in any
lowering. More can be asked for: `dtypes`, the tensors' dtypes before widening, their `formats`, on which no
shape may depend, and `rng`, a random key.

It returns the op's new tensors, then a new value for each `Tensor(a!)` parameter. An fp32 result is rounded
to the dtype of the first floating tensor if that is half, unless it is `wide` or `Typed`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from npujax.lowering import checks
from npujax.precision import Precision, is_float, is_half

F = TypeVar("F", bound=Callable[..., Any])

Dtypes = Mapping[str, np.dtype]
"""By parameter name, for each tensor that was given. A list has the dtype of its first tensor."""


@dataclass(frozen=True)
class Typed:
    """A result with the dtype that it is to be rounded to."""

    array: Array
    dtype: DTypeLike


class _Illegal(Exception):
    pass


def expect(condition: object, message: str) -> None:
    """Refuse arguments that are illegal on Ascend, with a `RuntimeError` that names the op."""
    if not condition:
        raise _Illegal(message)


def expect_one_of(name: str, value: Any, allowed: Collection[Any]) -> None:
    expect(value in allowed, f"{name} must be one of {', '.join(map(str, allowed))}, but got {value}")


def unsupported(option: str) -> NoReturn:
    """Refuse an option that Ascend has and npujax lacks."""
    raise NotImplementedError(f"npujax does not implement {option}")


@dataclass(frozen=True)
class Fused:
    schema: str
    """In the `npu` namespace, unless it names another. Ops in `npujax::` are private."""
    fn: Callable[..., Any]
    precision: Precision = Precision.WIDEN
    """EXACT, WIDEN, MATMUL or CONV."""
    grad: bool | tuple[int, ...] = False
    """Whether the op is differentiable, or which of its results are."""
    wide: tuple[int, ...] = ()
    """The results that stay in fp32."""
    keep: tuple[str, ...] = ()
    """Tensors that the precision policy leaves alone."""
    runtime: tuple[str, ...] = ()
    """What arrives as an array, so that new values compile nothing: numbers, lists of them, CPU tensors."""
    static: tuple[str, ...] = ()
    """Tensors whose values decide a shape. They are read, and arrive as Python numbers in tuples."""
    ignores: tuple[str, ...] = ()
    """Parameters that only tune Ascend's kernel."""
    forms: tuple[str, ...] = ()
    """Schemas of in-place and `out=` forms. The tensors that they write receive the results, in order."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """The function's names for the schema's, where one function serves several schemas."""
    forwards: Callable[..., Any] | None = None
    """A function whose parameters this one takes too, as `**arguments`."""

    @functools.cached_property
    def parameters(self) -> frozenset[str]:
        signatures = [inspect.signature(fn) for fn in (self.fn, self.forwards) if fn is not None]
        return frozenset(
            p.name for s in signatures for p in s.parameters.values() if p.kind is not p.VAR_KEYWORD
        )

    def parameter_for(self, name: str) -> str | None:
        """What the function calls a parameter of the schema, if it implements it."""
        name = "x" if name == "self" and name not in self.parameters else self.renames.get(name, name)
        return name if name in self.parameters else None

    @property
    def name(self) -> str:
        return self.schema.partition("(")[0].rpartition("::")[2]

    def results(self, arguments: Mapping[str, Any], dtypes: Dtypes) -> list[Typed | None]:
        """Call the function. Lists among its results are flattened."""
        offered = {self.parameter_for(name): x for name, x in {**arguments, "dtypes": dtypes}.items()}
        try:
            returned = self.fn(**{name: x for name, x in offered.items() if name})
        except (_Illegal, TypeError, ValueError) as error:  # The last two are JAX's, for shapes that clash.
            raise RuntimeError(f"{self.name}: {error}") from (None if type(error) is _Illegal else error)
        except NotImplementedError as error:
            raise NotImplementedError(f"{self.name}: {error}") from None
        first = next((dtype for dtype in dtypes.values() if is_float(dtype)), np.dtype(np.float32))
        narrows = is_half(first) and self.precision is not Precision.EXACT

        def typed(index: int, result: Any) -> Typed | None:
            if result is None or isinstance(result, Typed):
                return result
            array = jnp.asarray(result)
            narrow = narrows and array.dtype == np.float32 and index not in self.wide
            return Typed(array, first if narrow else array.dtype)

        return [typed(*pair) for pair in enumerate(jax.tree.leaves(returned, is_leaf=lambda x: x is None))]

    def gradients(
        self,
        arguments: Mapping[str, Any],
        dtypes: Dtypes,
        cotangents: Mapping[int, Array],
        wanted: Sequence[tuple[str, int | None]],
    ) -> list[Typed]:
        """Pull the cotangents of some results back to some tensors, each a name and its place in a list."""

        def forward(*primals: Array) -> list[Array]:
            given = dict(arguments)
            for (name, at), primal in zip(wanted, primals):
                given[name] = primal if at is None else (*given[name][:at], primal, *given[name][at + 1 :])
            results: list[Any] = self.results(given, dtypes)
            return [results[index].array for index in cotangents]

        with checks.collecting():  # The forward op has made them.
            primals = [arguments[name] if at is None else arguments[name][at] for name, at in wanted]
            outputs, pull_back = jax.vjp(forward, *primals)
        pulled = pull_back([ct.astype(y.dtype) for ct, y in zip(cotangents.values(), outputs)])
        return [Typed(gradient, dtypes[name]) for gradient, (name, _) in zip(pulled, wanted)]


FUSED: list[Fused] = []


def fused(schema: str, **options: Any) -> Callable[[F], F]:
    """Make an op of the function, which is returned as it is. The options are the fields of `Fused`."""

    def decorate(fn: F) -> F:
        FUSED.append(Fused(" ".join(schema.split()), fn, **options))
        return fn

    return decorate
