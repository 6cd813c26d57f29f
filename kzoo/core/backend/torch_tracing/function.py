"""Deciding when to record a function and when to replay it."""

import contextlib
import contextvars
import dataclasses
import functools
import logging
import math
import os
from collections.abc import Hashable, Sequence
from typing import Any

import keras
import torch
from torch.utils import _pytree

from kzoo.core.backend.interface import Function, Tensor
from kzoo.core.backend.torch_tracing.program import (
    CudaGraphProgram,
    Program,
    clone_tensors,
    copy_tensors,
)
from kzoo.core.backend.torch_tracing.recording import (
    Effect,
    Recording,
    active_recorder,
    record_call,
)

logger = logging.getLogger(__name__)

_MAX_SIGNATURES = 64
_MAX_CANDIDATES = 32
_RECORDING_BUDGET = 64.0  # enough to record 32 branches twice
_BUDGET_PER_CALL = 0.01
_MISMATCH_COST = 12
_MIN_TRACED_ITERATIONS = 8

_is_in_traced_function = contextvars.ContextVar("is_in_traced_function", default=False)


class _Trace:
    """A recording that can be replayed on the arguments for which its guards have equal values."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.effects = recording, recording.effects
        if Effect.RANDOM not in self.effects:
            self.effects &= ~Effect.RANDOM_STATE
        self.captures = list(recording.captures.values())
        self.written = [x for slot, x in recording.captures.items() if recording.is_written(slot)]
        self.early_guards = list(recording.early_guards.values())
        self._early_program = Program(recording, list(recording.early_guards), Effect.NONE)
        self.program: Program | CudaGraphProgram = Program(
            recording, [*recording.outputs, *recording.late_guards], self.effects
        )

    def compute_early_guards(self, arguments: Sequence[Any]) -> list[Any]:
        """Returns the values of the early guards for `arguments`, without any effect."""
        with contextlib.suppress(IndexError, RuntimeError):  # invalid in another branch
            return [x.item() for x in self._early_program.run(arguments, self.captures)]
        return []

    def replay(self, arguments: Sequence[Any]) -> list[Any] | None:
        """Returns the outputs or, if a late guard differs, undoes the replay and returns None."""
        if not (guards := list(self.recording.late_guards.values())):
            return self.program.run(arguments, self.captures)
        snapshot = clone_tensors(self.written)
        with contextlib.suppress(IndexError, RuntimeError):
            outputs = self.program.run(arguments, self.captures)
            if [x.item() for x in outputs[-len(guards) :]] == guards:
                return outputs[: -len(guards)]
        copy_tensors(self.written, snapshot)
        return None


@dataclasses.dataclass
class _Specialization:
    """The traces for one signature of the arguments: one for each branch.

    Attributes:
        candidates: The recordings that await a second, equal one, by the values of early guards.
        budget: The number of recordings that may still be made.
    """

    call_count: int = 0
    traces: list[_Trace] = dataclasses.field(default_factory=list)
    candidates: dict[Hashable, Recording] = dataclasses.field(default_factory=dict)
    budget: float = _RECORDING_BUDGET

    def find_trace(self, arguments: Sequence[Any]) -> _Trace | None:
        known: list[Any] = []  # the guards' values, up to the first that differed from a trace's
        for trace in self.traces:
            if not trace.early_guards:
                return trace
            if trace.early_guards[: len(known)] != known:
                continue
            values = trace.compute_early_guards(arguments)
            if values == trace.early_guards:
                return trace
            equal = [a == b for a, b in zip(values, trace.early_guards, strict=False)]
            known = values[: equal.index(False) + 1] if values else known
        return None


class TracedFunction:
    """Calls `function(*args)`, and replays it once two recorded calls have been equal.

    Equal recordings show that `function` has no Python state that changes, such as a counter. A
    value that it reads on the host becomes a guard, so each branch has its own trace. A call that
    cannot be replayed runs eagerly.

    Args:
        warmup_calls: The number of first calls of each signature that are not recorded.
        is_step: Whether to log why a recording failed, and to use CUDA graphs if they are enabled.
    """

    def __init__(self, function: Function, warmup_calls: int = 1, is_step: bool = False) -> None:
        self._function, self._warmup_calls, self._is_step = function, warmup_calls, is_step
        self.specializations: dict[Hashable, _Specialization] = {}

    @torch.no_grad()
    def __call__(self, *args: Any) -> Any:
        if active_recorder.get() is not None:
            return self._function(*args)
        arguments, structure = _pytree.tree_flatten(args)
        with _is_in_traced_function.set(True):
            specialization = self._get_specialization(arguments, structure)
            if specialization is None or specialization.call_count <= self._warmup_calls:
                return self._function(*args)
            if trace := specialization.find_trace(arguments):
                if (outputs := trace.replay(arguments)) is not None:
                    return _pytree.tree_unflatten(outputs, trace.recording.output_structure)
                specialization.traces.remove(trace)
                specialization.budget -= _MISMATCH_COST
            if specialization.budget + specialization.call_count * _BUDGET_PER_CALL < 1:
                return self._function(*args)
            result, recording = record_call(
                lambda *leaves: self._function(*_pytree.tree_unflatten(leaves, structure)),
                arguments,
            )
        self._add_recording(specialization, recording)
        return result

    def _get_specialization(self, arguments: list[Any], structure: Any) -> _Specialization | None:
        """Counts a call, and returns the state for its signature, or None if it is unsupported."""
        signature = [structure]
        for x in arguments:
            if isinstance(x, torch.Tensor) and x.layout == torch.strided:
                signature.append((x.shape, x.stride(), x.dtype, x.device, x.requires_grad))
            elif x is None or isinstance(x, int | float | str):
                signature.append((type(x), x))
            else:
                return None
        if (specialization := self.specializations.get(tuple(signature))) is None:
            if len(self.specializations) == _MAX_SIGNATURES:
                return None
            specialization = self.specializations[tuple(signature)] = _Specialization()
        specialization.call_count += 1
        return specialization

    def _add_recording(self, specialization: _Specialization, recording: Recording) -> None:
        if recording.failure:
            is_first = all(x.budget > -math.inf for x in self.specializations.values())
            level = logging.INFO if self._is_step and is_first else logging.DEBUG
            logger.log(level, "The step runs eagerly on torch, since %s.", recording.failure)
            specialization.budget = -math.inf
            return
        branch, candidates = tuple(recording.early_guards.values()), specialization.candidates
        candidate = candidates.pop(branch, None)
        specialization.budget -= 1
        if candidate is None or not recording.matches(candidate):
            specialization.budget -= _MISMATCH_COST if candidate else 0
            if len(candidates) < _MAX_CANDIDATES:
                candidates[branch] = recording
            return
        trace = _Trace(recording)
        specialization.traces.append(trace)
        is_capturable = not trace.effects & (Effect.RANDOM_STATE | Effect.COLLECTIVE)
        is_on_gpu = all(tensor.is_cuda for tensor in trace.captures)
        is_enabled = self._is_step and os.environ.get("KZOO_CUDA_GRAPHS") == "1"
        if is_enabled and is_capturable and is_on_gpu and isinstance(trace.program, Program):
            trace.program = CudaGraphProgram(trace.program, self._memory_pool)

    @functools.cached_property
    def _memory_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()


def fori_loop(lower: int, upper: int | Tensor, body: Function, carry: Any) -> Any:
    """Implements `Computation.fori_loop`. In a traced function, a long loop replays its body."""
    indices = keras.ops.arange(lower, max(lower, int(upper)), dtype="int32")
    may_replay = _is_in_traced_function.get() and not torch.is_grad_enabled()
    if not may_replay or len(indices) < _MIN_TRACED_ITERATIONS:
        return functools.reduce(lambda value, index: body(index, value), indices.unbind(), carry)
    # The first iteration is a warm-up, after which the strides of `carry` no longer change.
    result = carry = body(indices[0], carry)
    indices, traced_body = indices[1:], TracedFunction(body, warmup_calls=0)
    recorder = active_recorder.get()
    with recorder.pause() if recorder else contextlib.nullcontext():
        for index in indices:
            result = traced_body(index, result)
        if recorder is None:
            return result
        specialization, *others = traced_body.specializations.values()
        trace = next(iter(specialization.traces), None)
        if others or trace is None or trace.early_guards or trace.recording.late_guards:
            recorder.fail("the body of one of its loops differs between iterations")
            return result
        recorder.mark_written(trace.written)
        args = _LoopBody(trace), indices, _pytree.tree_leaves(carry), trace.captures
        recorder.add_operation(_LoopBody.run, args, _pytree.tree_leaves(result), trace.effects)
    return result


class _LoopBody:
    """A loop's trace as a constant of the enclosing recording, which supplies its captures."""

    def __init__(self, trace: _Trace) -> None:
        self._program, captures = trace.program, dict.fromkeys(trace.recording.captures)
        self._recording = dataclasses.replace(trace.recording, captures=captures)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _LoopBody) and self._recording.matches(other._recording)

    def run(self, indices: Tensor, carry: list[Any], captures: list[Tensor]) -> list[Any]:
        for index in indices:
            carry = self._program.run([index, *carry], captures)
        return carry
