"""The thread pool's machine code: threads run a plan's steps, with no Python between them.

The calling thread starts at once, and workers join as they wake. A worker that is late, or missing
after a fork, delays nothing: the others steal its work items.
"""

from typing import Any

from llvmlite import ir

from layerbook.engines.cpu import arguments as at
from layerbook.engines.cpu import target
from layerbook.engines.cpu.arguments import WORD
from layerbook.engines.cpu.kernels.bridge import (
    Kernel,
    address_of,
    builtin,
    call_c,
    inline,
    invoke,
    kernel,
    reader,
    resolved,
    traced,
)
from layerbook.engines.cpu.kernels.pointers import Pointer
from layerbook.engines.cpu.kernels.vectors import Vector, builder, call

# A yield gives a busy neighbour the core for milliseconds. So the first comes only after a wait
# that is longer than most work items, which suggests that the awaited thread is not running.
# Yielding far sooner loses a third beside busy processes, and far later a tenth beside our own.
_SPINS_BEFORE_YIELD, _SPINS_PER_YIELD = 4096, 256
_SPINS_AWAKE = 16384  # under a millisecond, which spans the gap between calls
_PATIENCE = 64  # spins before a thread of a team does the work that another has not begun

_words = traced(lambda address: Pointer.at(address, WORD))

# NumPy's ABI puts the address of an array's data straight after the object's header.
_data = traced(lambda array: Pointer.at(array + object.__basicsize__, WORD)[0])


def _atomic(operation: str) -> Any:
    def apply(word: Pointer, number: Vector) -> Vector:
        return number.with_value(
            builder.get().atomic_rmw(operation, word.value, number.value, "seq_cst")
        )

    return traced(apply)


_fetch_add, _fetch_max, _exchange = _atomic("add"), _atomic("max"), _atomic("xchg")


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
def _yields(spins: int) -> bool:
    return spins >= _SPINS_BEFORE_YIELD and spins % _SPINS_PER_YIELD == 0


@inline
def _wait(pool: Any, spins: int) -> int:
    _pause()
    if _yields(spins):
        invoke(address_of(pool + at.YIELD), pool, 0, 0)
    return spins + 1


@inline
def _do(step: Any, bases: Any, work_item: int) -> None:
    for i in range(1, at.STEP_WORDS, 3):
        for part in range(work_item * step[i + 2], (work_item + 1) * step[i + 2]):
            invoke(step[i], _words(step[i + 1]), address_of(bases), part)


@inline
def _walk(pool: Any, job: Any, worker: int, jobs_done: int) -> None:
    plan = _words(job[at.PLAN])
    threads, arrays = plan[at.THREADS], plan[at.ARRAYS]
    bases = _words(job[at.THREAD_MEMORY] + worker * plan[at.THREAD_BYTES])
    bases[at.ABSOLUTE], bases[at.ARENA] = 0, address_of(job) + plan[at.ARENA_START]
    bases[at.SCRATCH] = address_of(bases) + plan[at.SCRATCH_START]
    for i in range(arrays):
        bases[at.FIRST_ARRAY + i] = _data(_words(job[at.OBJECTS])[i])

    for number in range(plan[at.STEPS]):
        step = plan + (at.PLAN_HEAD + number * at.STEP_WORDS)
        counters = _words(job[at.COUNTERS]) + number * (threads + 1) * at.LINE
        work_items, finished, done = step[0], counters + threads * at.LINE, 0
        # Each thread starts on its own range, whose data the previous step left in its cache, and
        # then steals from the others.
        for turn in range(threads):
            owner = (worker + turn) % threads
            start, stop = -(-work_items * owner // threads), -(-work_items * (owner + 1) // threads)
            claimed = counters + owner * at.LINE
            while start + _read(claimed) < stop:
                work_item = start + _fetch_add(claimed, 1)
                if work_item < stop:
                    _do(step, bases, work_item)
                    done += 1
        if done and _fetch_add(finished, done) + done == work_items:
            finished[at.ENDED] = _ticks()  # by whoever finishes: the caller may be descheduled
        spins = 0
        while _read(finished) < work_items:
            # A busy process may keep the core for milliseconds. So a worker leaves the job while it
            # yields, and the caller can finish and return without it.
            away = worker > 0 and _yields(spins)
            if away:
                _fetch_add(pool + at.ACTIVE_WORKERS, -1)
            spins = _wait(pool, spins)
            if away:
                _fetch_add(pool + at.ACTIVE_WORKERS, 1)
                if _read(pool + at.JOBS_DONE) != jobs_done:  # the job's memory may be gone
                    return


def repeat() -> Kernel:
    read, resolve = reader(at.Repeat), traced(resolved)

    @kernel
    def run(words: Any, outer: int, work_item: int) -> None:
        r = read(words, outer)
        plan, bases = r.plan, r.memory
        bases[at.ABSOLUTE] = 0
        bases[at.SCRATCH] = address_of(bases) + plan[at.SCRATCH_START]
        bases[at.ARENA] = address_of(bases) + plan[at.THREAD_BYTES]
        for i in range(plan[at.ARRAYS]):
            array, rest = r.arrays + (at.SLICED_AXES + 1) * i, work_item
            address = resolve(array[0], outer)
            for axis in range(at.SLICED_AXES - 1, -1, -1):
                address += rest % r.counts[axis] * array[1 + axis]
                rest //= r.counts[axis]
            bases[at.FIRST_ARRAY + i] = address
        for number in range(plan[at.STEPS]):
            if work_item == 0:
                r.ticks[number] = _ticks()
            step = plan + (at.PLAN_HEAD + number * at.STEP_WORDS)
            for part in range(step[0]):
                _do(step, bases, part)
        if work_item == 0:
            r.ticks[plan[at.STEPS]] = _ticks()

    return run


@inline
def _claim(step: Any, bases: Any, counters: Any, turn: int, start: int, stop: int) -> int:
    """Do those of these work items that nobody has claimed in this turn, and say how many."""
    done = 0
    for work_item in range(start, stop):
        claims = counters + (work_item + 1) * at.LINE
        if _read(claims) < turn and _fetch_max(claims, turn) < turn:
            _do(step, bases, work_item)
            done += 1
    if done:
        _fetch_add(counters, done)
    return done


def scan() -> Kernel:
    """Run one loop of a Scan, alone or in a team. Any one of a team can do all of the work."""
    read, resolve = reader(at.Scan), traced(resolved)

    @kernel
    def run(words: Any, outer: int, work_item: int) -> None:
        s = read(words, outer)
        plan, team, patience = s.plan, s.plan[at.THREADS], _PATIENCE
        loop, member = work_item // team, work_item % team
        memory = address_of(s.memory) + loop * s.memory_bytes
        bases = _words(memory + plan[at.THREADS_START] + member * plan[at.THREAD_BYTES])
        bases[at.ABSOLUTE], bases[at.ARENA] = 0, memory + plan[at.ARENA_START]
        bases[at.SCRATCH] = address_of(bases) + plan[at.SCRATCH_START]
        for i in range(plan[at.ARRAYS]):
            array = s.arrays + 4 * i
            offset = loop // s.parts * array[1] + loop % s.parts * array[2]
            bases[at.FIRST_ARRAY + i] = resolve(array[0], outer) + offset
        for turn in range(1, s.steps + 1):
            counters = s.counters + loop * s.counter_words
            for number in range(plan[at.STEPS]):
                step = plan + (at.PLAN_HEAD + number * at.STEP_WORDS)
                count, spins = step[0], 0
                if team == 1:
                    for part in range(count):
                        _do(step, bases, part)
                    continue
                # Keeping to its own share leaves a thread's part of the weights in its cache.
                start, stop = -(-count * member // team), -(-count * (member + 1) // team)
                _claim(step, bases, counters, turn, start, stop)
                while _read(counters) < turn * count:
                    if spins == patience:
                        patience = 0 if _claim(step, bases, counters, turn, 0, count) else _PATIENCE
                    spins = _wait(s.pool, spins)
                counters = counters + (count + 1) * at.LINE
            for i in range(plan[at.ARRAYS]):
                bases[at.FIRST_ARRAY + i] += s.arrays[4 * i + 3]

    return run


def run_plan() -> Kernel:
    """Run a plan, alone if another caller has the workers. The results are bit-identical.

    Its `self` is the pool's state. Its arguments are arrays: the call's memory, the plan table, the
    inputs and the results. It returns 0, because a builtin must return an object.
    """

    @builtin
    def run(self: Any, arguments: int, _: int) -> int:
        arrays, pool = _words(arguments), _words(_data(address_of(self)))
        job, plan = _words(_data(arrays[0])), _words(_data(arrays[1]))
        interpreter = call_c(pool[at.RELEASE_GIL], 0)
        job[at.PLAN], job[at.OBJECTS] = address_of(plan), address_of(arrays + 2)
        job[at.COUNTERS] = address_of(job) + plan[at.COUNTERS_START]
        job[at.THREAD_MEMORY] = address_of(job) + plan[at.THREADS_START]
        for i in range(plan[at.STEPS] * (plan[at.THREADS] + 1)):
            _words(job[at.COUNTERS])[i * at.LINE] = 0
        job[at.STARTED] = _ticks()
        together = plan[at.THREADS] > 1 and _exchange(pool + at.BUSY, 1) == 0
        if together:
            _exchange(pool + at.JOB, address_of(job))
            _fetch_add(pool + at.GENERATION, 1)
            for worker in range(1, plan[at.THREADS]):
                state = pool + (at.WORKERS + worker * at.LINE)
                if _read(state + at.ASLEEP) and _exchange(state + at.ASLEEP, 0):
                    invoke(address_of(pool + at.UNLOCK), _words(state[at.SLEEP_LOCK]), 0, 0)
        _walk(pool, job, 0, 0)
        if together:
            _exchange(pool + at.JOB, 0)
            _fetch_add(pool + at.JOBS_DONE, 1)
            spins = 0
            while _read(pool + at.ACTIVE_WORKERS):  # wait for workers before the memory is reused
                spins = _wait(pool, spins)
            _exchange(pool + at.BUSY, 0)
        invoke(address_of(pool + at.ACQUIRE_GIL), _words(interpreter), 0, 0)
        return call_c(pool[at.MAKE_INTEGER], 0)  # type: ignore[no-any-return]

    return run


def worker_loop() -> Kernel:
    """A worker's main loop: join each job, spin briefly for the next, then sleep until woken."""

    @kernel
    def run(pool: Any, worker: int, _: int) -> None:
        state, seen, spins = pool + (at.WORKERS + worker * at.LINE), 0, 0
        while True:
            generation = _read(pool + at.GENERATION)
            if generation != seen:
                seen = generation
                _fetch_add(pool + at.ACTIVE_WORKERS, 1)
                jobs_done = _read(pool + at.JOBS_DONE)  # first, since it changes after JOB is 0
                job = _read(pool + at.JOB)
                if job and worker < _words(_words(job)[at.PLAN])[at.THREADS]:
                    _walk(pool, _words(job), worker, jobs_done)
                    spins = 0
                _fetch_add(pool + at.ACTIVE_WORKERS, -1)
            elif spins < _SPINS_AWAKE:
                spins = _wait(pool, spins)
            else:
                _exchange(state + at.ASLEEP, 1)
                # A job may arrive just now. If the caller cleared the flag first, it will release
                # the lock, so this thread must take it.
                if _read(pool + at.GENERATION) == seen or not _exchange(state + at.ASLEEP, 0):
                    invoke(address_of(pool + at.LOCK), _words(state[at.SLEEP_LOCK]), 1, 0)
                spins = 0

    return run
