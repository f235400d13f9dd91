"""A small language for SIMD kernels, which llvmlite compiles in memory for this processor.

A kernel is a Python function that is run once, to emit instructions. Python's own loops and
conditions are thereby unrolled, and `Kernel.loop` and `Kernel.when` are the ones that remain.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from llvmlite import binding, ir
from torch import Tensor

FLOAT, BYTE, _INDEX = ir.FloatType(), ir.IntType(8), ir.IntType(64)
CACHE_LINE = 16
"""In floats."""
_compiling = threading.Lock()
_local = threading.local()


@dataclass(frozen=True)
class Target:
    """An instruction set: LLVM's name for a processor, and its vector registers."""

    processor: str
    features: str
    lanes: int
    registers: int
    has_vnni: bool = False


@functools.cache
def host() -> Target:
    """Return the instruction set of this processor, which must have AVX2 at least."""
    binding.initialize_native_target()
    features = binding.get_host_cpu_features()
    lanes, registers = (16, 32) if features["avx512bw"] else (8, 16)
    has_vnni = lanes == 16 and features["avx512vnni"]
    return Target(binding.get_host_cpu_name(), features.flatten(), lanes, registers, has_vnni)


class Value:
    """An integer, a vector of floats or a condition. Python's numbers mix with it."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def like(self, other: Operand) -> Any:
        """Return `other` as an LLVM value of this type."""
        return other.value if isinstance(other, Value) else _constant(self.value.type, other)

    def _emit(self, name: str, other: Operand) -> Value:
        if not isinstance(self.value.type, ir.VectorType):
            return Value(self.builder, getattr(self.builder, name)(self.value, self.like(other)))
        emit = getattr(self.builder, f"f{name}")  # `contract` allows fused multiply-adds.
        return Value(self.builder, emit(self.value, self.like(other), flags=["contract"]))

    def compare(self, operator: str, other: Operand) -> Value:
        is_float = getattr(self.value.type, "element", None) == FLOAT
        emit = self.builder.fcmp_ordered if is_float else self.builder.icmp_signed
        return Value(self.builder, emit(operator, self.value, self.like(other)))

    def where(self, condition: Value, other: Operand) -> Value:
        """Return this where `condition` holds, and `other` elsewhere."""
        chosen = self.builder.select(condition.value, self.value, self.like(other))
        return Value(self.builder, chosen)

    def at_most(self, other: Operand) -> Value:
        return self.where(self < other, other)

    def relu(self) -> Value:
        zero = Value(self.builder, self.like(0))
        return zero.where(self < 0, self)

    def plus_dot_of_bytes(self, unsigned: Value, signed: Value) -> Value:
        """Return VNNI's sum, reading each lane as an integer and the others' as four bytes."""
        operands = [self.value, unsigned.value, signed.value]
        kind = ir.FunctionType(self.value.type, [self.value.type] * 3)
        total = self.builder.asm(kind, "vpdpbusd $3, $2, $0", "=v,0,v,v", operands, False)
        return Value(self.builder, total)

    def from_integers(self) -> Value:
        """Return the sums of `plus_dot_of_bytes` as floats."""
        integers = ir.VectorType(ir.IntType(32), self.value.type.count)
        bits = self.builder.bitcast(self.value, integers)
        return Value(self.builder, self.builder.sitofp(bits, self.value.type))

    def __add__(self, other: Operand) -> Value:
        return self if other == 0 else self._emit("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self if other == 0 else self._emit("sub", other)

    def __rsub__(self, other: float) -> Value:
        return Value(self.builder, self.like(other)) - self

    def __mul__(self, other: Operand) -> Value:
        return self._emit("mul", other)

    def __divmod__(self, other: int) -> tuple[Value, Value]:
        return self._emit("udiv", other), self._emit("urem", other)

    def __lt__(self, other: Operand) -> Value:
        return self.compare("<", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare(">", other)

    def __and__(self, other: Value | bool) -> Value | bool:
        return self._emit("and_", other) if isinstance(other, Value) else other and self

    __radd__, __rmul__, __rand__ = __add__, __mul__, __and__


Operand: TypeAlias = Value | float
Index: TypeAlias = Value | int
Condition: TypeAlias = Value | bool


def inside(step: Value, steps: int, stride: int, offset: int, size: int) -> Condition:
    """Return whether `step * stride + offset` is in `range(size)`, for a step below `steps`.

    The answer is a `bool`, which costs nothing at run time, if it is the same for every step.
    """
    cases = {0 <= each * stride + offset < size for each in range(steps)}
    if len(cases) == 1:
        return cases.pop()
    position = step * stride + offset
    return (position > -1) & (position < size)


def _constant(kind: Any, number: float) -> Any:
    if isinstance(kind, ir.VectorType):
        return ir.Constant(kind, [_constant(kind.element, number)] * kind.count)
    return ir.Constant(kind, float(number) if kind == FLOAT else int(number))


@dataclass(frozen=True)
class Pointer:
    """An address in an array of floats or bytes. Either is read as a vector of floats."""

    kernel: Kernel
    address: Any
    element: Any = FLOAT

    def __add__(self, offset: Index) -> Pointer:
        steps = [self.kernel.index(offset).value]
        moved = self.kernel.builder.gep(self.address, steps, source_etype=self.element)
        return Pointer(self.kernel, moved, self.element)

    def in_register(self) -> Pointer:
        """Return this address as a base that LLVM cannot see through.

        It would otherwise address each access by base and index, which costs a second micro-op.
        """
        kind = ir.FunctionType(ir.PointerType(), [ir.PointerType()])
        hidden = self.kernel.builder.asm(kind, "", "=r,0", [self.address], side_effect=False)
        return Pointer(self.kernel, hidden, self.element)

    def as_bytes(self) -> Pointer:
        return Pointer(self.kernel, self.address, BYTE)

    def is_given(self) -> Value:
        """Return whether the caller passed a tensor, and not None."""
        builder = self.kernel.builder
        return Value(builder, builder.ptrtoint(self.address, _INDEX)).compare("!=", 0)

    def load(self, condition: Condition = True, otherwise: float = 0) -> Value:
        """Return the vector here if `condition` holds. If not, this address is not read."""
        kernel, builder, address = self.kernel, self.kernel.builder, self.address
        kind = ir.VectorType(self.element, kernel.lanes)
        if condition is False:
            return kernel.vector(otherwise)
        if condition is not True:
            address = builder.select(
                condition.value, address, kernel.stored(_constant(kind, otherwise))
            )
        loaded = builder.load(address, typ=kind, align=1)
        return Value(
            builder, builder.uitofp(loaded, kernel.floats) if self.element == BYTE else loaded
        )

    def broadcast(self) -> Value:
        """Return the four bytes here in every lane."""
        builder, floats = self.kernel.builder, self.kernel.floats
        empty, lanes = (
            ir.Constant(floats, ir.Undefined),
            ir.VectorType(ir.IntType(32), floats.count),
        )
        one = builder.insert_element(
            empty, builder.load(self.address, typ=FLOAT, align=1), _INDEX(0)
        )
        return Value(builder, builder.shuffle_vector(one, empty, ir.Constant(lanes, None)))

    def store(self, vector: Value) -> None:
        builder, value = self.kernel.builder, vector.value
        if self.element == BYTE:
            value = builder.fptoui(value, ir.VectorType(BYTE, self.kernel.lanes))
        builder.store(value, self.address, align=1)

    def prefetch(self) -> None:
        """Start to bring this address, which need not be valid, into the L2 cache."""
        kind = ir.FunctionType(ir.VoidType(), [ir.PointerType()])
        self.kernel.builder.asm(kind, "prefetcht1 ($0)", "r", [self.address], side_effect=True)

    def copy(self, source: Pointer, size: int) -> None:
        """Copy so many bytes from `source` to here."""
        builder, kind = self.kernel.builder, ir.VectorType(BYTE, size)
        builder.store(builder.load(source.address, typ=kind, align=1), self.address, align=1)

    def add(self, vector: Value) -> None:
        self.store(self.load() + vector)


class Kernel:
    """The function that is being emitted."""

    def __init__(self, target: Target, function: Any) -> None:
        self.lanes, self.registers = target.lanes, target.registers
        self.floats = ir.VectorType(FLOAT, target.lanes)
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.scratch_size = 0
        self._function = function
        self._constants: dict[str, Any] = {}

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else Value(self.builder, _INDEX(number))

    def vector(self, number: Operand) -> Value:
        if isinstance(number, Value):
            return number
        return Value(self.builder, _constant(self.floats, number))

    def stored(self, constant: Any) -> Any:
        """Return the address of a constant."""
        if (text := str(constant)) not in self._constants:
            name = f"constant{len(self._constants)}"
            variable = ir.GlobalVariable(self._function.module, constant.type, name)
            variable.initializer, variable.linkage = constant, "private"
            variable.global_constant, variable.type = True, ir.PointerType()
            self._constants[text] = variable
        return self._constants[text]

    def scratch(self, size: int) -> Pointer:
        """Reserve floats in the calling thread's scratch memory, which starts with any values."""
        start = Pointer(self, self._function.args[0]) + self.scratch_size
        self.scratch_size += -(-size // CACHE_LINE) * CACHE_LINE
        return start

    def accumulator(self, initial: Value) -> Pointer:
        """Return a vector variable, which the compiler keeps in a register."""
        block = self.builder.block
        self.builder.position_at_start(self._function.entry_basic_block)
        address = self.builder.alloca(self.floats)
        address.type = ir.PointerType()
        self.builder.position_at_end(block)
        variable = Pointer(self, address)
        variable.store(initial)
        return variable

    @contextlib.contextmanager
    def loop(self, stop: Index, step: int = 1) -> Iterator[Value]:
        """Repeat the block for each of `range(0, stop, step)`, which must not be empty."""
        if isinstance(stop, int) and stop <= step:
            yield self.index(0)
            return
        builder = self.builder
        before, body = builder.block, builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        counter = Value(builder, builder.phi(_INDEX))
        counter.value.add_incoming(_INDEX(0), before)
        yield counter
        following, after = counter + step, builder.append_basic_block()
        counter.value.add_incoming(following.value, builder.block)
        builder.cbranch((following < stop).value, body, after)
        builder.position_at_end(after)

    def vectors(self, floats: Index) -> contextlib.AbstractContextManager[Value]:
        """Repeat the block at the start of each vector in so many floats."""
        return self.loop(floats, self.lanes)

    def when(self, condition: Condition) -> Any:
        """Run the block only if `condition` holds."""
        if condition is True:
            return contextlib.nullcontext()
        return self.builder.if_then(condition.value if condition else ir.IntType(1)(0))


class Compiled:
    """Machine code for `emit(kernel, count, *pointers)`. A call releases Python's lock."""

    def __init__(self, emit: Callable[..., None], target: Target) -> None:
        pointers = len(inspect.signature(emit).parameters) - 2
        kinds = [ir.PointerType(), _INDEX, *[ir.PointerType()] * pointers]
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), kinds), "kernel")
        kernel, (_, count, *addresses) = Kernel(target, function), function.args
        emit(kernel, Value(kernel.builder, count), *(Pointer(kernel, each) for each in addresses))
        kernel.builder.ret_void()
        self._scratch_size = kernel.scratch_size
        with _compiling:
            self._engine = _machine_code(str(function.module), target)
            address = self._engine.get_function_address("kernel")
        self._call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(kinds))(address)

    def __call__(self, count: int, *tensors: Tensor | None) -> None:
        """Run it on `count` samples. Nothing checks the tensors' sizes, types or layouts."""
        if getattr(_local, "size", -1) < self._scratch_size:
            _local.scratch = torch.zeros(self._scratch_size, dtype=torch.float32, device="cpu")
            _local.size = self._scratch_size  # Last, since the allocation may be interrupted.
        addresses = [None if each is None else each.data_ptr() for each in tensors]
        self._call(_local.scratch.data_ptr(), count, *addresses)


def _machine_code(source: str, target: Target) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    machine = binding.Target.from_default_triple().create_target_machine(
        target.processor, target.features, opt=2, jit=True
    )
    module = binding.parse_assembly(source)
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine
