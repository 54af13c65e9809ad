"""Short vectors for compiled loops, which LLVM maps onto the SIMD instructions of any processor.

Left to itself it unrolls a loop over a block of 32 values, and then keeps it scalar.
Operators work lane by lane. A number beside a vector is converted to the vector's type.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic
from numba.extending import models, overload, register_model


def intrinsic(typing: Callable[..., Any]) -> Callable[..., Any]:
    """`typing` takes the arguments' types, and returns a signature and what generates the code, or None."""
    made: Callable[..., Any] = _intrinsic(prefer_literal=True)(typing)
    return made


class Lanes(types.Type):
    def __init__(self, element: Any, count: int) -> None:
        self.element, self.count = element, count
        super().__init__(f"Lanes({element}, {count})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        vector = ir.VectorType(manager.lookup(kind.element).get_value_type(), kind.count)
        super().__init__(manager, kind, vector)  # type: ignore[no-untyped-call]


def _address(context: Any, builder: Any, signature: Any, arguments: Any, lanes: Lanes) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    place = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(array.data, [place]), context.get_value_type(lanes).as_pointer())


def _spread(context: Any, builder: Any, value: Any, kind: Any, lanes: Lanes) -> Any:
    if isinstance(kind, Lanes):
        return value
    empty = ir.Constant(context.get_value_type(lanes), None)
    first = builder.insert_element(empty, context.cast(builder, value, kind, lanes.element), ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(ir.IntType(32), lanes.count), None))


@intrinsic
def load(_: Any, array: Any, place: Any, count: Any) -> Any:
    """`count` values from a flat position on. No bounds are checked."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    lanes = Lanes(array.dtype, count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, lanes), align=1)

    return lanes(array, place, count), generate


@intrinsic
def store(_: Any, array: Any, place: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments, lanes), align=1)

    return (types.void(array, place, lanes), generate) if lanes.element == array.dtype else None


@intrinsic
def filled(_: Any, value: Any, count: Any) -> Any:
    if not isinstance(count, types.IntegerLiteral):
        return None
    lanes = Lanes(types.unliteral(value), count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _spread(context, builder, arguments[0], value, lanes)

    return lanes(value, count), generate


@intrinsic
def convert(_: Any, lanes: Any, scalar: Any) -> Any:
    """To a wider type, or from integers to floats. True becomes 1."""
    source, target = lanes.element, Lanes(scalar.dtype, lanes.count)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_signed = getattr(source, "signed", False)
        if isinstance(source, types.Float):
            change = builder.fpext
        elif isinstance(target.element, types.Float):
            change = builder.sitofp if is_signed else builder.uitofp
        else:
            change = builder.sext if is_signed else builder.zext
        return change(arguments[0], context.get_value_type(target))

    return target(lanes, scalar), generate


@intrinsic
def viewed(_: Any, lanes: Any, scalar: Any) -> Any:
    """The same bits as another type of the same width."""
    target = Lanes(scalar.dtype, lanes.count)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return target(lanes, scalar), generate


@intrinsic
def looked_up(_: Any, table: Any, places: Any) -> Any:
    """LLVM makes one byte shuffle of this, for a table of sixteen bytes."""
    target = Lanes(table.element, places.count)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        found = ir.Constant(context.get_value_type(target), None)
        for lane in map(ir.IntType(32), range(places.count)):
            value = builder.extract_element(arguments[0], builder.extract_element(arguments[1], lane))
            found = builder.insert_element(found, value, lane)
        return found

    return target(table, places), generate


@intrinsic
def multiply_add(_: Any, first: Any, second: Any, addend: Any) -> Any:
    """In one step, with one rounding, where the processor has such a step."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, name = arguments[0].type, f"llvm.fmuladd.v{first.count}f{first.element.bitwidth}"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector, [vector] * 3), name), arguments
        )

    return first(first, second, addend), generate


_Step = Callable[[Any, Any, Any, Any], Any]
"""From a builder, the lanes' type and two vectors to a third."""


def _arithmetic(floats: str, signed: str, unsigned: str = "") -> _Step:
    def step(builder: Any, element: Any, left: Any, right: Any) -> Any:
        whole = signed if getattr(element, "signed", False) else unsigned or signed
        return getattr(builder, floats if isinstance(element, types.Float) else whole)(left, right)

    return step


def _comparison(sign: str) -> _Step:
    def step(builder: Any, element: Any, left: Any, right: Any) -> Any:
        if isinstance(element, types.Float):
            return (builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered)(sign, left, right)
        return (builder.icmp_signed if element.signed else builder.icmp_unsigned)(sign, left, right)

    return step


def _choice(sign: str) -> _Step:
    """Where either is NaN, the second is chosen."""
    return lambda builder, element, left, right: builder.select(
        _comparison(sign)(builder, element, left, right), left, right
    )


def _define(function: Any, step: _Step, compares: bool = False) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        lanes = left if isinstance(left, Lanes) else right

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            both = (_spread(context, builder, *each, lanes) for each in zip(arguments, signature.args, strict=True))
            return step(builder, lanes.element, *both)

        return (Lanes(types.boolean, lanes.count) if compares else lanes)(left, right), generate

    options: Any = {"forceinline": True, "_nrt": False}

    @overload(function, strict=False, jit_options=options)
    def on_lanes(left: Any, right: Any) -> Any:
        vectors = {each for each in (left, right) if isinstance(each, Lanes)}
        return (lambda left, right: apply(left, right)) if len(vectors) == 1 else None


def _folding(step: _Step) -> Any:
    """Halves against halves, so that a sum is added in the same order on any processor."""

    @intrinsic
    def fold(_: Any, lanes: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vector, count = arguments[0], lanes.count
            while count := count // 2:
                halves = (
                    ir.Constant(ir.VectorType(ir.IntType(32), count), [*range(at, at + count)]) for at in (0, count)
                )
                vector = step(
                    builder, lanes.element, *(builder.shuffle_vector(vector, vector, half) for half in halves)
                )
            return builder.extract_element(vector, ir.IntType(32)(0))

        return lanes.element(lanes), generate

    return fold


total, largest, smallest = map(_folding, (_arithmetic("fadd", "add"), _choice(">"), _choice("<")))

_define(operator.add, _arithmetic("fadd", "add"))
_define(operator.sub, _arithmetic("fsub", "sub"))
_define(operator.mul, _arithmetic("fmul", "mul"))
_define(operator.and_, _arithmetic("", "and_"))
_define(operator.or_, _arithmetic("", "or_"))
_define(operator.lshift, _arithmetic("", "shl"))
_define(operator.rshift, _arithmetic("", "ashr", "lshr"))
_define(operator.gt, _comparison(">"), compares=True)
_define(operator.eq, _comparison("=="), compares=True)
_define(operator.ne, _comparison("!="), compares=True)
_define(max, _choice(">"))
_define(min, _choice("<"))
