"""Running the operations of a recording: one by one, or on a GPU as CUDA graphs."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree

from kzoo.core.backend.interface import Function, Tensor
from kzoo.core.backend.torch_tracing.recording import Effect, Operation, Recording, make_list

_MAX_FOLDED_BYTES = 2**20


class _Instruction(NamedTuple):
    function: Function
    get_inputs: Function
    output: int
    freed_slots: list[int]
    effect: Effect


class Program:
    """The operations of `recording` that compute the slots `outputs`, without the constant ones.

    Args:
        effects: The effects for which an operation is retained even if no output depends on it.
    """

    def __init__(self, recording: Recording, outputs: Sequence[int], effects: Effect) -> None:
        self.outputs, self._capture_slots = outputs, list(recording.captures)
        operations = _remove_unused(recording.operations, outputs, effects)
        operations, constants = _fold_constants(recording, operations, outputs)
        last_uses = {
            slot: index
            for index, operation in enumerate(operations)
            for slot in (operation.output, *operation.inputs)
        } | dict.fromkeys(outputs, -1)
        self._initial_slots: list[Any] = [None] * recording.slot_count
        for slot in constants.keys() & last_uses.keys():
            self._initial_slots[slot] = constants[slot]
        self.instructions = []
        for index, (function, inputs, output, effect) in enumerate(operations):
            temporaries = (slot for slot in {output, *inputs} if slot not in constants)
            freed_slots = [slot for slot in temporaries if last_uses[slot] == index]
            getter = _make_getter(inputs)
            self.instructions.append(_Instruction(function, getter, output, freed_slots, effect))

    def fill_slots(self, arguments: Sequence[Any], captures: Iterable[Tensor]) -> list[Any]:
        """Returns the value of every slot before the first operation."""
        slots = self._initial_slots.copy()
        slots[: len(arguments)] = arguments
        for slot, tensor in zip(self._capture_slots, captures, strict=True):
            slots[slot] = tensor
        return slots

    def run(self, arguments: Sequence[Any], captures: Iterable[Tensor]) -> list[Any]:
        slots = self.fill_slots(arguments, captures)
        _execute(self.instructions, slots)
        return [slots[slot] for slot in self.outputs]


class CudaGraphProgram:
    """Runs `program` as CUDA graphs, one for each stretch between operations that read on the host.

    The first `run` captures the graphs, so every call must pass the same `captures`.

    Args:
        memory_pool: The graphs' memory, which programs that never run at once can share.
    """

    def __init__(self, program: Program, memory_pool: Any) -> None:
        self._program, self._memory_pool = program, memory_pool
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._launchers: list[Function] = []

    def run(self, arguments: Sequence[Any], captures: Iterable[Tensor]) -> list[Any]:
        if not self._launchers:
            self._capture(arguments, captures)
        else:
            copy_tensors(self._inputs, arguments)
            for launch in self._launchers:
                launch()
        return clone_tensors(self._outputs)

    def _capture(self, arguments: Sequence[Any], captures: Iterable[Tensor]) -> None:
        program, self._inputs = self._program, clone_tensors(arguments)
        slots = program.fill_slots(self._inputs, captures)
        groups = itertools.groupby(program.instructions, lambda x: Effect.HOST_READ in x.effect)
        for reads_on_host, instructions in groups:
            if reads_on_host:
                self._launchers += [_run_with_fixed_buffers(x, slots) for x in instructions]
                continue
            graph = torch.cuda.CUDAGraph()
            # Loader threads may call CUDA during the capture.
            with torch.cuda.graph(graph, self._memory_pool, capture_error_mode="thread_local"):
                _execute(instructions, slots)
            graph.replay()
            self._launchers.append(graph.replay)
        self._outputs = [slots[slot] for slot in program.outputs]


def _run_with_fixed_buffers(instruction: _Instruction, slots: list[Any]) -> Function:
    """Runs `instruction`, and returns a function that repeats it on the same memory."""
    inputs = instruction.get_inputs(slots)
    result = _pytree.tree_map_only(torch.Tensor, torch.clone, instruction.function(*inputs))
    slots[instruction.output], buffers = result, _pytree.tree_leaves(result)
    return lambda: copy_tensors(buffers, _pytree.tree_leaves(instruction.function(*inputs)))


def _execute(instructions: Iterable[_Instruction], slots: list[Any]) -> None:
    # Autograd is bypassed. Its mode is on because oneDNN's RNN otherwise omits its workspace.
    with (
        torch.enable_grad(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C.DisableTorchFunction(),
    ):
        for function, get_inputs, output, freed_slots, _ in instructions:
            slots[output] = function(*get_inputs(slots))
            for slot in freed_slots:
                slots[slot] = None


def _remove_unused(
    operations: list[Operation], outputs: Sequence[int], effects: Effect
) -> list[Operation]:
    used_slots, retained = set(outputs), []
    for operation in reversed(operations):
        if operation.output in used_slots or operation.effect & effects:
            used_slots.update(operation.inputs)
            retained.append(operation)
    return retained[::-1]


def _fold_constants(
    recording: Recording, operations: list[Operation], outputs: Sequence[int]
) -> tuple[list[Operation], dict[int, Any]]:
    """Evaluates the operations on constants. Returns the other operations and all constants."""
    constants, storages, remaining = dict(recording.constants), recording.storages, []
    # The caller may modify an output, so it must be a new tensor each time.
    mutable = recording.written | {storages[slot][0] for slot in outputs if slot in storages}

    def is_foldable(operation: Operation) -> bool:
        if operation.effect or not all(slot in constants for slot in operation.inputs):
            return False
        if operation.output not in storages:
            return operation.function is make_list
        storage, byte_count = storages[operation.output]
        has_tensor_input = any(isinstance(constants[i], torch.Tensor) for i in operation.inputs)
        return storage not in mutable and (has_tensor_input or byte_count <= _MAX_FOLDED_BYTES)

    for operation in operations:
        if is_foldable(operation):
            constants[operation.output] = operation.function(*map(constants.get, operation.inputs))
        else:
            remaining.append(operation)
    return remaining, constants


def _make_getter(slots: tuple[int, ...]) -> Function:
    """Returns a function from the list of all values to the sequence of those in `slots`."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def clone_tensors(values: Iterable[Any]) -> list[Any]:
    return [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in values]


def copy_tensors(targets: Iterable[Any], values: Iterable[Any]) -> None:
    for target, value in zip(targets, values, strict=True):
        if isinstance(target, torch.Tensor):
            target.detach().copy_(value)
