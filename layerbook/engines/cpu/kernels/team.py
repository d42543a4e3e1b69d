"""Threads that walk a plan together, claiming pieces of each step, with no Python between steps.

The caller starts at once and helpers join as they wake. One that is late, or missing after a
fork, holds nobody up: the others take its share.
"""

from typing import Any

from llvmlite import ir

from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import WORD
from layerbook.engines.cpu.kernels.bridge import (
    Held,
    Kernel,
    address_of,
    answer_of,
    builtin,
    inline,
    invoke,
    kernel,
    reader,
    resolved,
    traced,
)
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import Vector, builder, call

_SPINS_PER_YIELD = 256  # a few microseconds; then a thread that shares this core gets a turn
_SPINS_AWAKE = 64 * _SPINS_PER_YIELD  # under a millisecond, which spans the gap between calls

_words = traced(lambda address: Pointer.at(address, WORD))

# NumPy's ABI puts the address of an array's data straight after the object's header.
_data = traced(lambda array: Pointer.at(array + object.__basicsize__, WORD)[0])


def _atomic(operation: str) -> Any:
    def apply(word: Pointer, number: Vector) -> Vector:
        return number.holding(
            builder.get().atomic_rmw(operation, word.value, number.value, "seq_cst")
        )

    return traced(apply)


_fetch_add, _exchange = _atomic("add"), _atomic("xchg")


@traced
def _read(word: Pointer) -> Vector:
    return Vector(builder.get().load_atomic(word.value, "seq_cst", 8), WORD)


@traced
def _pause() -> None:
    if target.X86:
        call("llvm.x86.sse2.pause", ir.VoidType())
    else:
        call("llvm.aarch64.hint", ir.VoidType(), ir.IntType(32)(1))


@traced
def _ticks() -> Vector:
    if target.X86:
        return Vector(call("llvm.readcyclecounter", ir.IntType(64)), WORD)
    signature = ir.FunctionType(ir.IntType(64), [])  # Arm's cycle counter is privileged
    return Vector(builder.get().asm(signature, "mrs $0, cntvct_el0", "=r", [], True), WORD)


@inline
def _wait(team: Held, spins: int) -> int:
    _pause()
    if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
        invoke(team[at.YIELD], team, 0, 0)
    return spins + 1


@inline
def _do(step: Held, bases: Held, piece: int) -> None:
    for i in range(1, at.STEP_WORDS, 3):
        for part in range(piece * step[i + 2], (piece + 1) * step[i + 2]):
            invoke(step[i], _words(step[i + 1]), address_of(bases), part)


@inline
def _walk(team: Held, job: Held, seat: int) -> None:
    plan = _words(job[at.PLAN])
    threads, arrays = plan[at.THREADS], plan[at.ARRAYS]
    bases = _words(job[at.THREAD_MEMORY] + seat * plan[at.THREAD_BYTES])
    bases[at.ABSOLUTE], bases[at.ARENA] = 0, address_of(job) + plan[at.ARENA_START]
    bases[at.SCRATCH] = address_of(bases) + plan[at.SCRATCH_START]
    for i in range(arrays):
        bases[at.FIRST_ARRAY + i] = _data(_words(job[at.OBJECTS])[i])

    for number in range(plan[at.STEPS]):
        step = plan + (at.PLAN_HEAD + number * at.STEP_WORDS)
        counters = _words(job[at.COUNTERS]) + number * (threads + 1) * at.LINE
        pieces, finished, done = step[0], counters + threads * at.LINE, 0
        # Each thread starts on its own share, which the step before left in its cache.
        for turn in range(threads):
            owner = (seat + turn) % threads
            start, stop = -(-pieces * owner // threads), -(-pieces * (owner + 1) // threads)
            claimed = counters + owner * at.LINE
            while start + _read(claimed) < stop:
                piece = start + _fetch_add(claimed, 1)
                if piece < stop:
                    _do(step, bases, piece)
                    done += 1
        if done and _fetch_add(finished, done) + done == pieces:
            finished[at.ENDED] = _ticks()  # not left to the leader, which may be off its core
        spins = 0
        while _read(finished) < pieces:
            spins = _wait(team, spins)


def repeat() -> Kernel:
    read, resolve = reader(at.Repeat), traced(resolved)

    @kernel
    def run(words: Held, outer: int, piece: int) -> None:
        r = read(words, outer)
        plan, bases = r.plan, r.memory
        bases[at.ABSOLUTE] = 0
        bases[at.SCRATCH] = address_of(bases) + plan[at.SCRATCH_START]
        bases[at.ARENA] = address_of(bases) + plan[at.THREAD_BYTES]
        for i in range(plan[at.ARRAYS]):
            bases[at.FIRST_ARRAY + i] = (
                resolve(r.arrays[2 * i], outer) + piece * r.arrays[2 * i + 1]
            )
        for number in range(plan[at.STEPS]):
            if piece == 0:
                r.ticks[number] = _ticks()
            step = plan + (at.PLAN_HEAD + number * at.STEP_WORDS)
            for part in range(step[0]):
                _do(step, bases, part)
        if piece == 0:
            r.ticks[plan[at.STEPS]] = _ticks()

    return run


def lead() -> Kernel:
    """Run a plan, with the helpers unless another caller has them. Gives the same bits anyway.

    Its `self` and its arguments are all arrays: the team; the call's memory, the plan, the inputs
    and the results. It returns 0, because a builtin must return an object.
    """

    @builtin
    def run(self: Held, arguments: int, _: int) -> int:
        arrays, team = _words(arguments), _words(_data(address_of(self)))
        job, plan = _words(_data(arrays[0])), _words(_data(arrays[1]))
        interpreter = answer_of(team[at.LEAVE_PYTHON], 0)
        job[at.PLAN], job[at.OBJECTS] = address_of(plan), address_of(arrays + 2)
        job[at.COUNTERS] = address_of(job) + plan[at.COUNTERS_START]
        job[at.THREAD_MEMORY] = address_of(job) + plan[at.THREADS_START]
        for i in range(plan[at.STEPS] * (plan[at.THREADS] + 1)):
            _words(job[at.COUNTERS])[i * at.LINE] = 0
        job[at.STARTED] = _ticks()
        together = plan[at.THREADS] > 1 and _exchange(team + at.BUSY, 1) == 0
        if together:
            _exchange(team + at.JOB, address_of(job))
            _fetch_add(team + at.GENERATION, 1)
            for seat in range(1, plan[at.THREADS]):
                helper = team + (at.SEATS + seat * at.LINE)
                if _read(helper + at.ASLEEP) and _exchange(helper + at.ASLEEP, 0):
                    invoke(team[at.UNLOCK], _words(helper[at.BED]), 0, 0)
        _walk(team, job, 0)
        if together:
            _exchange(team + at.JOB, 0)
            spins = 0
            while _read(team + at.INSIDE):  # the job's memory is about to be used again
                spins = _wait(team, spins)
            _exchange(team + at.BUSY, 0)
        invoke(team[at.RESUME_PYTHON], _words(interpreter), 0, 0)
        return answer_of(team[at.MAKE_INTEGER], 0)  # type: ignore[no-any-return]

    return run


def follow() -> Kernel:
    """A helper's whole life: join each job, spin for a moment, then sleep until it is woken."""

    @kernel
    def run(team: Held, seat: int, _: int) -> None:
        me, seen, spins = team + (at.SEATS + seat * at.LINE), 0, 0
        while True:
            generation = _read(team + at.GENERATION)
            if generation != seen:
                seen = generation
                _fetch_add(team + at.INSIDE, 1)
                job = _read(team + at.JOB)
                if job and seat < _words(_words(job)[at.PLAN])[at.THREADS]:
                    _walk(team, _words(job), seat)
                    spins = 0
                _fetch_add(team + at.INSIDE, -1)
            elif spins < _SPINS_AWAKE:
                spins = _wait(team, spins)
            else:
                _exchange(me + at.ASLEEP, 1)
                # Whoever clears that flag decides: if the leader did, it is unlocking the bed.
                if _read(team + at.GENERATION) == seen or not _exchange(me + at.ASLEEP, 0):
                    invoke(team[at.LOCK], _words(me[at.BED]), 1, 0)
                spins = 0

    return run
