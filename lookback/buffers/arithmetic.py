"""The operators with which a buffer computes as the array of its items does."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from lookback.items import dtypes
from lookback.items.values import Array, as_numbers

Operator = Callable[[Any, Any], Any]


def is_array(value: Any) -> bool:
    """Whether a value is a buffer, an array of any library, or a column of pandas. A dict of arrays is not."""
    return hasattr(value, "__array__") and hasattr(type(value), "shape")


def _is_operand(value: Any) -> bool:
    return is_array(value) or isinstance(value, (numbers.Number, str, bytes, list, tuple, range, dict))


def _forward(function: Operator) -> Operator:
    def method(self: Elementwise, other: Any) -> Any:
        return function(self._operand(), _as_operand(other)) if _is_operand(other) else NotImplemented

    return method


def _reflected(function: Operator) -> Operator:
    return _forward(lambda own, other: function(other, own))


def _in_place(function: Operator) -> Operator:
    def method(self: Elementwise, other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        self._set_all(function(self._operand(), _as_operand(other)))
        return self

    return method


def _all_three(function: Operator) -> tuple[Operator, Operator, Operator]:
    return _forward(function), _reflected(function), _in_place(function)


def _unary(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda self: function(self._operand())


def _as_operand(value: Any) -> Any:
    """Another buffer or a tensor as NumPy's array, which NumPy's operators take on either side."""
    if isinstance(value, Elementwise):
        return value._operand()
    array = as_numbers(value) if is_array(value) and not isinstance(value, (np.ndarray, np.generic)) else None
    return value if array is None else array


class Elementwise:
    """A buffer's operators, on its items after the lookback. Each gives a new array; one such as `*=` sets items."""

    __slots__ = ()

    def _operand(self) -> Array:
        """The items as one array."""
        raise NotImplementedError

    def _set_all(self, items: Any) -> None:
        raise NotImplementedError

    _equals, _differs = _forward(operator.eq), _forward(operator.ne)  # A buffer's own `==` and `+` turn to these.
    _plus, _plus_reflected, _plus_in_place = _all_three(operator.add)

    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)
    __sub__, __rsub__, __isub__ = _all_three(operator.sub)
    __mul__, __rmul__, __imul__ = _all_three(operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _all_three(operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _all_three(operator.floordiv)
    __mod__, __rmod__, __imod__ = _all_three(operator.mod)
    __pow__, __rpow__, __ipow__ = _all_three(operator.pow)
    __and__, __rand__, __iand__ = _all_three(operator.and_)
    __or__, __ror__, __ior__ = _all_three(operator.or_)
    __xor__, __rxor__, __ixor__ = _all_three(operator.xor)
    __lshift__, __rlshift__, __ilshift__ = _all_three(operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _all_three(operator.rshift)
    __matmul__, __rmatmul__ = _forward(operator.matmul), _reflected(operator.matmul)
    __divmod__, __rdivmod__ = _forward(divmod), _reflected(divmod)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)


def shifted(leaf: Array, number: Any) -> Array:
    """A leaf with a number added to every entry. It widens where NumPy would wrap around or overflow."""
    if leaf.dtype.kind in "biu" and isinstance(number, numbers.Integral):
        exact = as_numbers((leaf.astype(object) + int(number)).tolist())
        return leaf if exact is None else exact
    sums = np.asarray(leaf.astype(np.promote_types(leaf.dtype, np.float64)) + number)
    dtype = np.promote_types(leaf.dtype, number.dtype) if isinstance(number, np.floating) else leaf.dtype
    return sums.astype(dtype) if dtype.kind in "fc" and dtypes.holds(dtype, sums) else sums
