"""The language that kernels are written in: values, loops and pointers that emit LLVM IR as Python runs through them.

A Python int or float may stand wherever a value may, so one source serves static and dynamic sizes. Integers are 64
bits wide, and `//` and `%` take them to be positive. Float arithmetic is IEEE's, and only `fma` fuses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir

from frostfold.runtime.engine.native.machine import Machine

FLOAT, DOUBLE, HALF = ir.FloatType(), ir.DoubleType(), ir.HalfType()
INT, INT32, INT16, INT8, BIT = (ir.IntType(bits) for bits in (64, 32, 16, 8, 1))
_POINTER, _VOID = ir.PointerType(), ir.VoidType()
#: How the elements of each dtype lie in memory.
ELEMENTS = {
    torch.float32: FLOAT,
    torch.float64: DOUBLE,
    torch.float16: HALF,
    torch.bfloat16: INT16,
    torch.int64: INT,
    torch.int32: INT32,
    torch.int16: INT16,
    torch.int8: INT8,
    torch.uint8: INT8,
    torch.bool: INT8,
}

#: A `Value`, or a Python number that is known while the code is emitted.
Operand = Any

_current: ContextVar[tuple[Any, Machine]] = ContextVar("the function that is being emitted")


def _builder() -> Any:
    return _current.get()[0]


def machine() -> Machine:
    return _current.get()[1]


def define(name: str, parameters: int, body: Callable[..., None], target: Machine) -> str:
    """The IR of a function that takes integers and returns nothing."""
    module = ir.Module()
    module.triple = target.triple
    function = ir.Function(module, ir.FunctionType(_VOID, [INT] * parameters), name)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    token = _current.set((builder, target))
    try:
        body(*map(Value, function.args))
        builder.ret_void()
    finally:
        _current.reset(token)
    if "windows" in target.triple:  # LLVM probes the stack there anyway, and would take "inline-asm" for a symbol
        return str(module)
    # A large frame must run into the guard page of a small stack, not jump over it. llvmlite cannot set this itself.
    return str(module).replace("nounwind", 'nounwind "probe-stack"="inline-asm"')


# Values


def _element(kind: Any) -> Any:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _is_float(kind: Any) -> bool:
    return not isinstance(_element(kind), ir.IntType)


def _shaped(element: Any, lanes: int | None) -> Any:
    return element if lanes is None else ir.VectorType(element, lanes)


def _raw(operand: Operand, kind: Any = INT) -> Any:
    """The operand in IR, with a number or a scalar spread over the lanes of `kind`."""
    lanes = getattr(kind, "count", None)
    if isinstance(operand, Value):
        return operand.ir if lanes is None or operand.lanes else splat(operand, lanes).ir
    number = float(operand) if _is_float(kind) else int(operand)
    return ir.Constant(kind, number if lanes is None else [number] * lanes)


def _common(*operands: Operand) -> list[Any]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    if not values:
        return [_raw(operand, FLOAT if isinstance(operand, float) else INT) for operand in operands]
    widest = max(values, key=lambda value: value.lanes or 0)
    return [_raw(operand, widest.ir.type) for operand in operands]


def _arithmetic(on_floats: str, on_integers: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(own: Value, other: Operand) -> Value:
        left, right = _common(other, own) if reflected else _common(own, other)
        return Value(getattr(_builder(), on_floats if _is_float(left.type) else on_integers)(left, right))

    return apply


def _comparison(relation: str) -> Callable[[Value, Operand], Value]:
    def apply(own: Value, other: Operand) -> Value:
        left, right = _common(own, other)
        compare = _builder().fcmp_ordered if _is_float(left.type) else _builder().icmp_signed
        return Value(compare(relation, left, right))

    return apply


class Value:
    """A scalar or a vector that the generated code computes. A comparison with a NaN is false."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        self.lanes: int | None = getattr(value.type, "count", None)

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", reflected=True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("", "udiv"), _arithmetic("", "udiv", reflected=True)
    __mod__, __rmod__ = _arithmetic("", "urem"), _arithmetic("", "urem", reflected=True)
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __neg__(self) -> Value:
        return Value(_builder().fneg(self.ir)) if _is_float(self.ir.type) else 0 - self

    def __invert__(self) -> Value:
        return Value(_builder().xor(self.ir, _raw(1, self.ir.type)))

    def __abs__(self) -> Value:
        return math_function("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("This value is not known until the code runs. Use `when` or `select`.")

    def cast(self, instruction: str, element: Any) -> Value:
        return Value(getattr(_builder(), instruction)(self.ir, _shaped(element, self.lanes)))

    def reinterpret(self, element: Any) -> Value:
        """The same bits, as a vector of wider or narrower integers."""
        return Value(
            _builder().bitcast(self.ir, _shaped(element, self.lanes * self.ir.type.element.width // element.width))
        )

    def is_nan(self) -> Value:
        return ~self.equals(self)


def constant(number: float, lanes: int | None = None, element: Any = FLOAT) -> Value:
    return Value(_raw(number, _shaped(element, lanes)))


def splat(scalar: Value, lanes: int) -> Value:
    blank = ir.Constant(ir.VectorType(scalar.ir.type, lanes), ir.Undefined)
    return shuffle(Value(_builder().insert_element(blank, scalar.ir, INT32(0))), None, [0] * lanes)


def shuffle(first: Value, second: Value | None, order: Sequence[int]) -> Value:
    positions = ir.Constant(ir.VectorType(INT32, len(order)), list(order))
    return Value(_builder().shuffle_vector(first.ir, (first if second is None else second).ir, positions))


def lane_numbers(lanes: int) -> Value:
    return Value(ir.Constant(ir.VectorType(INT32, lanes), list(range(lanes))))


def across_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combines all lanes into a scalar, in halves."""
    while (half := (vector.lanes or 0) // 2) > 0:
        vector = combine(shuffle(vector, None, range(half)), shuffle(vector, None, range(half, 2 * half)))
    return Value(_builder().extract_element(vector.ir, INT32(0)))


def select(condition: Value | bool, if_true: Operand, if_false: Operand) -> Operand:
    if not isinstance(condition, Value):
        return if_true if condition else if_false
    options = [Value(option) for option in _common(if_true, if_false)]
    kind = _shaped(_element(options[0].ir.type), options[0].lanes or condition.lanes)
    return Value(_builder().select(condition.ir, *(_raw(option, kind) for option in options)))


def smaller(one: Operand, other: Operand) -> Operand:
    """`one`, unless `other` is below it. So a NaN in `one` stays, and one in `other` is passed over."""
    return select(other < one, other, one)


def larger(one: Operand, other: Operand) -> Operand:
    return select(other > one, other, one)


def _suffix(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_suffix(kind.element)}"
    return {HALF: "f16", _POINTER: "p0"}.get(kind) or kind.intrinsic_name


def _intrinsic(name: str, result: Any, *arguments: Any) -> Value:
    module, signature = _builder().module, ir.FunctionType(result, [argument.type for argument in arguments])
    return Value(_builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments))


def math_function(name: str, *operands: Operand) -> Value:
    """One of LLVM's elementwise float functions that need no library: `sqrt`, `floor`, `copysign` and the like."""
    arguments = _common(*operands)
    return _intrinsic(f"llvm.{name}.{_suffix(arguments[0].type)}", arguments[0].type, *arguments)


def fma(left: Operand, right: Operand, addend: Operand) -> Value:
    return math_function("fmuladd", left, right, addend)


def add_dot_products(total: Value, left: Value, right: Value, dtype: torch.dtype) -> Value:
    """Each 32-bit lane of `left` holds several numbers of `dtype`, and each of `right` as many signed ones.

    This is assembly, since LLVM would reorder sums of integers until they no longer fit the registers.
    """
    kind, operands = total.ir.type, [total.ir, left.ir, right.ir]
    signature = ir.FunctionType(kind, [operand.type for operand in operands])
    if dtype == torch.int16 and not machine().has_int8_products:
        pair = ir.FunctionType(kind, [left.ir.type, right.ir.type])
        products = _builder().asm(pair, "vpmaddwd $2, $1, $0", "=v,v,v", operands[1:], side_effect=False)
        return Value(_builder().asm(pair, "vpaddd $2, $0, $0", "=v,0,v", [total.ir, products], side_effect=False))
    name = {torch.uint8: "vpdpbusd", torch.int16: "vpdpwssd", torch.bfloat16: "vdpbf16ps"}[dtype]
    text = f"{'' if total.lanes == 16 else '{vex} '}{name} $3, $2, $0"
    return Value(_builder().asm(signature, text, "=v,0,v,v", operands, side_effect=False))


def call(address: Value, *arguments: Operand, result: Any = _VOID) -> Value:
    """Calls a function that takes integers."""
    signature = ir.FunctionType(result, [INT] * len(arguments))
    given = (argument.address() if isinstance(argument, Pointer) else argument for argument in arguments)
    return Value(_builder().call(_builder().inttoptr(address.ir, signature.as_pointer()), list(map(_raw, given))))


def pause() -> None:
    """Tells the processor that this is a spin loop."""
    if machine().is_x86:
        _intrinsic("llvm.x86.sse2.pause", _VOID)


def clock() -> Value:
    return _intrinsic("llvm.readcyclecounter", INT)


# Memory


@dataclass(frozen=True)
class Lanes:
    """The width of a vector and, at a ragged edge, which of its lanes exist. The others never touch memory."""

    count: int
    mask: Value | None = None

    @classmethod
    def first(cls, present: Operand, count: int) -> Lanes:
        if isinstance(present, Value):
            present = smaller(present, count).cast("trunc", INT32)
        return cls(count, lane_numbers(count) < present)


@dataclass(frozen=True)
class Pointer:
    """Points at elements of one type. Offsets and strides count elements."""

    ir: Any
    element: Any

    @classmethod
    def at(cls, address: Value, element: Any = FLOAT) -> Pointer:
        return cls(_builder().inttoptr(address.ir, _POINTER), element)

    def address(self) -> Value:
        return Value(_builder().ptrtoint(self.ir, INT))

    def to(self, element: Any) -> Pointer:
        return Pointer(self.ir, element)

    def __add__(self, offset: Operand) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        return Pointer(_builder().gep(self.ir, [_raw(offset)], source_etype=self.element), self.element)

    def __getitem__(self, offset: Operand) -> Value:
        return Value(_builder().load((self + offset).ir, typ=self.element, align=1))

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        _builder().store(_raw(value, self.element), (self + offset).ir, align=1)

    def load(self, lanes: Lanes, stride: Operand = 1) -> Value:
        """Lanes that do not exist are zero."""
        kind = ir.VectorType(self.element, lanes.count)
        if isinstance(stride, int) and stride == 0:
            return splat(self[0], lanes.count)
        if not (isinstance(stride, int) and stride == 1):
            return self._masked("gather", kind, self._each(lanes, stride), lanes)
        if lanes.mask is None:
            return Value(_builder().load(self.ir, typ=kind, align=1))
        return self._masked("load", kind, self.ir, lanes)

    def store(self, vector: Value, lanes: Lanes, stride: Operand = 1) -> None:
        if not (isinstance(stride, int) and stride == 1):
            self._masked("scatter", vector.ir.type, self._each(lanes, stride), lanes, vector)
        elif lanes.mask is None:
            _builder().store(vector.ir, self.ir, align=1)
        else:
            self._masked("store", vector.ir.type, self.ir, lanes, vector)

    def _each(self, lanes: Lanes, stride: Operand) -> Any:
        offsets = lane_numbers(lanes.count).cast("zext", INT) * stride
        pointers = _builder().gep(self.ir, [offsets.ir], source_etype=self.element)
        pointers.type = ir.VectorType(_POINTER, lanes.count)  # llvmlite does not infer this
        return pointers

    @staticmethod
    def _masked(access: str, kind: Any, where: Any, lanes: Lanes, stored: Value | None = None) -> Value:
        name = f"llvm.masked.{access}.{_suffix(kind)}.{_suffix(where.type)}"
        mask = _raw(1 if lanes.mask is None else lanes.mask, ir.VectorType(BIT, lanes.count))
        if stored is None:
            return _intrinsic(name, kind, where, INT32(1), mask, _raw(0, kind))
        return _intrinsic(name, _VOID, stored.ir, where, INT32(1), mask)

    def prefetch(self, *, is_read_once: bool = False) -> None:
        """Into the second-level cache, or so that it pushes nothing out of that. Any address is allowed."""
        _intrinsic("llvm.prefetch.p0", _VOID, self.ir, INT32(0), INT32(0 if is_read_once else 2), INT32(1))

    def increment_atomically(self) -> Value:
        """Returns the old value."""
        return Value(_builder().atomic_rmw("add", self.ir, INT(1), "acq_rel"))

    def load_atomically(self) -> Value:
        return Value(_builder().load_atomic(self.ir, "acquire", 8, typ=INT))


def _allocate(kind: Any) -> Any:
    builder = _builder()
    here = builder.block
    builder.position_at_start(builder.function.entry_basic_block)
    slot = builder.alloca(kind)
    builder.position_at_end(here)
    return slot


def on_stack(count: int, element: Any = FLOAT) -> Pointer:
    """Scratch memory of the thread's own."""
    slot = _allocate(ir.ArrayType(element, count))
    slot.align, slot.type = 64, _POINTER
    return Pointer(slot, element)


class Variable:
    """A value that loops and branches can change. It ends up in a register."""

    def __init__(self, initial: Operand) -> None:
        (first,) = _common(initial)
        self._kind, self._slot = first.type, _allocate(first.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(_builder().load(self._slot, typ=self._kind))

    @value.setter
    def value(self, new: Operand) -> None:
        _builder().store(_raw(new, self._kind), self._slot)


# Control flow. A loop is a generator that yields once, while its body is emitted.


def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    builder = _builder()
    head, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    builder.cbranch(condition().ir, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(head)
    builder.position_at_end(end)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Operand]:
    """Like `range`. A loop that is known to run at most once emits no loop."""
    if all(isinstance(bound, int) for bound in (start, stop, step)) and stop - start <= step:
        yield from range(start, stop, step)
        return
    index = Variable(start)
    for _ in repeat_while(lambda: index.value < stop):
        yield index.value
        index.value += step


def blocks(size: Operand, width: int) -> Iterator[tuple[Operand, int]]:
    """Covers `size` with blocks of `width`, then with single elements. Yields the start and the length."""
    whole = size - size % width
    yield from ((start, width) for start in loop(0, whole, width))
    yield from ((start, 1) for start in loop(whole, size))


def runs(size: int, most: int) -> Iterator[tuple[Operand, int]]:
    """Covers `size` with runs of `most`, then with a shorter one. Yields the start and the length."""
    whole = size - size % most
    yield from ((start, most) for start in loop(0, whole, most))
    if whole < size:
        yield whole, size - whole


def vectors(size: Operand, width: int) -> Iterator[tuple[Operand, Lanes]]:
    """Covers `size` with whole vectors, then with a masked one."""
    whole = size - size % width
    yield from ((start, Lanes(width)) for start in loop(0, whole, width))
    if isinstance(size, Value):
        with when(whole < size):
            yield whole, Lanes.first(size - whole, width)
    elif whole < size:
        yield whole, Lanes.first(size - whole, width)


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    with _builder().if_then(_raw(condition, BIT)):
        yield


def cases(value: Value, options: Sequence[int]) -> Iterator[int]:
    """A switch: yields each option while the code for it is emitted."""
    builder = _builder()
    end = builder.append_basic_block()
    switch = builder.switch(value.ir, end)
    for option in options:
        switch.add_case(INT(option), block := builder.append_basic_block())
        builder.position_at_end(block)
        yield option
        builder.branch(end)
    builder.position_at_end(end)


def ceil_div(size: Operand, step: Operand) -> Operand:
    return (size + step - 1) // step


def unravel(flat: Operand, sizes: Sequence[Operand]) -> list[Operand]:
    """The index in each dimension, outermost first."""
    index = []
    for size in reversed(sizes[1:]):
        index.append(flat % size)
        flat = flat // size
    return [flat, *reversed(index)] if sizes else []
