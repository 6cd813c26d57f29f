"""Recording the ATen operations of one eager call."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _python_dispatch, _pytree
from torch.utils.weak import WeakIdKeyDictionary

from kzoo.core.backend.interface import Function, Tensor

aten = torch.ops.aten
_MAX_EARLY_SIZE = 2**12  # the elements of a result that may be computed before the replay
_HOST_READS = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "__repr__", "__format__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}

active_recorder = contextvars.ContextVar["Recorder | None"]("active_recorder", default=None)


class Effect(enum.Flag):
    """What an operation does in addition to returning its result."""

    NONE = 0
    WRITE = enum.auto()
    RANDOM = enum.auto()
    RANDOM_STATE = enum.auto()
    """Saves or restores the global generators."""
    COLLECTIVE = enum.auto()
    HOST_READ = enum.auto()


class Operation(NamedTuple):
    """A call of `function` on the values in the slots `inputs`, whose result goes to `output`."""

    function: Function
    inputs: tuple[int, ...]
    output: int
    effect: Effect


@dataclasses.dataclass
class Recording:
    """A call's operations, in which each value has a numbered slot. Arguments come first.

    Attributes:
        constants: The Python values, and the tensors made from host data, by slot.
        captures: The tensors that existed before the call, such as variables, by slot.
        early_guards: The values that the call read on the host, by slot, and that can be computed
            from its arguments and captures before any other operation.
        late_guards: The other values that it read on the host.
        storages: The ID of each tensor's storage and its size in bytes, by slot.
        written: The IDs of the storages that are modified in place.
        failure: The reason why the call cannot be replayed, or None.
    """

    operations: list[Operation] = dataclasses.field(default_factory=list)
    constants: dict[int, Any] = dataclasses.field(default_factory=dict)
    captures: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    early_guards: dict[int, Any] = dataclasses.field(default_factory=dict)
    late_guards: dict[int, Any] = dataclasses.field(default_factory=dict)
    storages: dict[int, tuple[int, int]] = dataclasses.field(default_factory=dict)
    written: set[int] = dataclasses.field(default_factory=set)
    outputs: list[int] = dataclasses.field(default_factory=list)
    output_structure: Any = None
    slot_count: int = 0
    effects: Effect = Effect.NONE
    failure: str | None = None

    def is_written(self, slot: int) -> bool:
        return slot in self.storages and self.storages[slot][0] in self.written

    def matches(self, other: "Recording") -> bool:
        """Returns whether both calls ran the same operations on the same captures and constants."""
        return (
            (self.operations, self.outputs) == (other.operations, other.outputs)
            and self.late_guards == other.late_guards
            and list(map(id, self.captures.values())) == list(map(id, other.captures.values()))
            and self.constants.keys() == other.constants.keys()
            and all(
                map(
                    _is_same_constant,
                    self.constants.values(),
                    other.constants.values(),
                    strict=True,
                )
            )
        )


def _is_same_constant(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        has_same_type = (a.shape, a.dtype) == (b.shape, b.dtype)
        return has_same_type and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)
    return type(a) is type(b) and (a == b or repr(a) == repr(b) == "nan")


def record_call(function: Function, arguments: list[Any]) -> tuple[Any, Recording]:
    """Returns the result of `function(*arguments)`, and the recording of that call."""
    # New tensor objects keep an argument distinct from a capture of the same tensor. They keep
    # `requires_grad`, by which `matmul` selects its kernel.
    arguments = _pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), arguments
    )
    recorder = Recorder(arguments)
    with active_recorder.set(recorder), _HostReadDetector(recorder), recorder:
        result = function(*arguments)
    outputs, recorder.recording.output_structure = _pytree.tree_flatten(result)
    recorder.recording.outputs = list(map(recorder.get_slot, outputs))
    if any(map(recorder.recording.is_written, range(len(arguments)))):
        recorder.fail("it modifies an argument in place")
    is_reversible = not recorder.recording.effects & (Effect.RANDOM | Effect.COLLECTIVE)
    if recorder.recording.late_guards and not is_reversible:
        recorder.fail("it branches on a computed value, and has effects that cannot be undone")
    return result, recorder.recording


def record_as_one_operation(effect: Effect) -> Callable[[Function], Function]:
    """Makes a replay call the decorated function itself, which must read only its arguments."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any) -> Any:
            if (recorder := active_recorder.get()) is None:
                return function(*args)
            with recorder.pause():
                result = function(*args)
                recorder.add_operation(function, args, result, effect)
            return result

        return call

    return decorate


class Recorder(_python_dispatch.TorchDispatchMode):
    """Appends each operation that reaches torch's dispatcher to `recording`."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.recording = Recording()
        self.is_paused = False
        self._slots = WeakIdKeyDictionary()
        # torch's `StorageWeakRef` pins a small block beside each buffer, which fragments the heap.
        self._storage_ids = weakref.WeakKeyDictionary[Any, int]()
        self._new_ids = itertools.count()
        self._early_slots = {self._add_slot(argument) for argument in arguments}
        self._detached_slots: set[int] = set()

    def fail(self, reason: str) -> None:
        """Marks the call as not replayable. The call itself continues."""
        self.recording.failure = self.recording.failure or reason

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Hides the operations inside the context from the recording."""
        self.is_paused = True
        try:
            with active_recorder.set(None), _python_dispatch._disable_current_modes():
                yield
        finally:
            self.is_paused = False

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if self.recording.failure:
            return result
        if reason := _find_unsupported_use(function, types, args, kwargs):
            self.fail(reason)
        elif function is aten.detach.default:
            self._slots[result] = self.get_slot(args[0])
            self._detached_slots.add(self._slots[result])
        elif function is aten.lift_fresh.default:
            self.add_operation(torch.clone, [_Constant(result.clone())], result)
        elif function is aten._local_scalar_dense.default:
            self._add_guard(args[0], result)
        else:
            self._add_aten_operation(function, args, kwargs, result)
        return result

    def get_slot(self, value: Any) -> int:
        """Returns the slot of `value`, adding it as a constant or a capture if it is new."""
        if isinstance(value, torch.Tensor | np.ndarray) and value in self._slots:
            return self._slots[value]
        if isinstance(value, list) and any(isinstance(x, torch.Tensor | np.ndarray) for x in value):
            return self.add_operation(make_list, value, None)
        slot = self._add_slot(value)
        self._early_slots.add(slot)
        if isinstance(value, torch.Tensor):
            self.recording.captures[slot] = value
        elif isinstance(value, np.ndarray):
            self.fail("it returns or uses a NumPy array that a replay would not update")
        else:
            self.recording.constants[slot] = value.value if isinstance(value, _Constant) else value
        return slot

    def add_operation(
        self, function: Function, args: Sequence[Any], result: Any, effect: Effect = Effect.NONE
    ) -> int:
        """Records that `function(*args)` returned `result`, and returns the result's slot."""
        inputs = tuple(map(self.get_slot, args))
        # An in-place operation returns its argument, which keeps its slot.
        is_argument = Effect.WRITE in effect and any(result is x for x in args)
        return self._append(function, inputs, None if is_argument else result, effect)

    def mark_written(self, tensors: Any) -> None:
        for tensor in _pytree.tree_leaves(tensors):
            if isinstance(tensor, torch.Tensor):
                self.recording.written.add(self._get_storage_id(tensor))

    def _append(
        self, function: Function, inputs: tuple[int, ...], result: Any, effect: Effect
    ) -> int:
        recording, output = self.recording, self._add_slot(result)
        recording.operations.append(Operation(function, inputs, output, effect))
        recording.effects |= effect
        is_small = not isinstance(result, torch.Tensor) or result.numel() <= _MAX_EARLY_SIZE
        is_early = not effect and is_small and self._early_slots.issuperset(inputs)
        if is_early and not any(map(recording.is_written, inputs)):
            self._early_slots.add(output)
        if isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if item is not None:
                    self._append(
                        operator.getitem, (output, self.get_slot(index)), item, Effect.NONE
                    )
        return output

    def _add_slot(self, value: Any) -> int:
        slot = self.recording.slot_count
        self.recording.slot_count += 1
        if isinstance(value, torch.Tensor | np.ndarray):
            self._slots[value] = slot
        if isinstance(value, torch.Tensor) and value.layout != torch.strided:
            self.fail("it uses a sparse tensor")
        elif isinstance(value, torch.Tensor):
            byte_count = value.untyped_storage().nbytes()
            self.recording.storages[slot] = self._get_storage_id(value), byte_count
        return slot

    def _get_storage_id(self, tensor: Tensor) -> int:
        return self._storage_ids.setdefault(tensor.untyped_storage(), next(self._new_ids))

    def _add_guard(self, tensor: Tensor, value: Any) -> None:
        slot = self.add_operation(torch.clone, [tensor], None)  # `tensor` may be overwritten later
        is_early = slot in self._early_slots
        (self.recording.early_guards if is_early else self.recording.late_guards)[slot] = value

    def _add_aten_operation(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        effect, written_names = _get_effect(function)
        if effect or written_names:
            names = [argument.name for argument in function._schema.arguments]
            named = dict(zip(names, args, strict=False)) | kwargs
            if "dropout_p" in names and not named.get("dropout_p"):  # attention without dropout
                effect = Effect.NONE
            written = [named[name] for name in written_names if named.get(name) is not None]
            self.mark_written(written)
            effect |= Effect.WRITE if written else Effect.NONE
        if (
            torch.Tag.inplace_view in function.tags
            and self.get_slot(args[0]) in self._detached_slots
        ):
            self.fail(f"{function} changes the shape of a detached tensor")
        self.add_operation(
            _bind_keywords(function, tuple(kwargs)), [*args, *kwargs.values()], result, effect
        )


_one_hot = record_as_one_operation(Effect.NONE)(torch.nn.functional.one_hot)


class _Constant(NamedTuple):
    value: Tensor


class _HostReadDetector(torch.overrides.TorchFunctionMode):
    """Fails a recording in which a tensor's values reach Python without passing the dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if function is torch.nn.functional.one_hot and len(args) == 2 and args[1] > 0:
            return _one_hot(*args)  # its range check would make the extreme indices guards
        is_host_read = name in _HOST_READS
        if name in _CONSTRUCTORS:
            items = _pytree.tree_leaves([x for x in args if isinstance(x, list | tuple)])
            is_host_read = any(isinstance(item, torch.Tensor) for item in items)
        if is_host_read and not self._recorder.is_paused:
            self._recorder.fail(f"it reads a tensor on the host with `{name}`")
        return function(*args, **(kwargs or {}))


def _find_unsupported_use(function: Any, types: Any, args: Any, kwargs: Any) -> str | None:
    """Returns the reason why this call of the ATen `function` cannot be replayed, or None."""
    if function.namespace != "aten" or not {torch.Tensor, torch.nn.Parameter}.issuperset(types):
        return f"{function} is not an ATen operation on plain tensors"
    if kwargs.get("generator") is not None:
        return "it samples from a seeded generator"
    if function is aten.index.Tensor:
        depends_on_values = any(x is not None and x.dtype == torch.bool for x in args[1])
    else:
        depends_on_values = _depends_on_values(function)
    return f"the shape or result of {function} is read on the host" if depends_on_values else None


@functools.cache
def _depends_on_values(function: Any) -> bool:
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return function is not aten._local_scalar_dense.default and not tags.isdisjoint(function.tags)


@functools.cache
def _get_effect(function: Any) -> tuple[Effect, list[str]]:
    """Returns whether `function` is random, and the names of the arguments that it may modify."""
    written_names = [
        argument.name
        for argument in function._schema.arguments
        # The schemas of batch normalization omit that it updates the running statistics.
        if argument.is_write or argument.name.startswith("running_")
    ]
    is_random = torch.Tag.nondeterministic_seeded in function.tags
    return Effect.RANDOM if is_random else Effect.NONE, written_names


@functools.cache  # recordings are compared by the identity of their functions
def _bind_keywords(function: Any, names: tuple[str, ...]) -> Function:
    """Returns `function` with its keyword arguments `names` as its last positional arguments."""
    call, count = function.op, len(names)
    if not names:
        return call
    return lambda *args: call(*args[:-count], **dict(zip(names, args[-count:], strict=True)))


def make_list(*items: Any) -> list[Any]:
    return list(items)
