"""Times contestants side by side: each in its own process, taking turns.

BENCHMARK_THREADS sets everyone's threads. BENCHMARK_QUICK=1 only shows that a script works: its
figures mean nothing.
"""

import gc
import itertools
import multiprocessing
import os
import statistics
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor

THREADS = int(os.environ.get("BENCHMARK_THREADS", 2))
QUICK = os.environ.get("BENCHMARK_QUICK") == "1"
_SETTLE = 0.1  # seconds for the last contestant's idle threads to stop spinning
_function = None

# A benchmark has nothing to report to anyone.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", NNCF_CI="1")
sys.modules["openvino_telemetry"] = None


def new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _median_seconds(function, duration):
    """With no duration, the time of one call, which suits a long job."""
    if duration is None:
        return timeit.timeit(function, "gc.enable()", number=1, globals={"gc": gc})
    times, stop = [], time.perf_counter() + duration
    while len(times) < 3 or time.perf_counter() < stop:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def fastest(make, *choices):
    """The quickest function that `make` gives, with one setting from each of the choices."""
    settings = list(itertools.product(*choices))
    if len(settings) > 1:
        settings.sort(key=lambda setting: _median_seconds(make(*setting), 0.02))
    return make(*settings[0])


def _set_up(make, arguments):
    global _function
    _function = None
    _function = make(*arguments)
    return _function()


def _take_turn(duration):
    return _median_seconds(_function, duration)


class Contest:
    def __init__(self, rounds=9, duration=0.3):
        self.rounds, self.duration = (1, 0) if QUICK else (rounds, duration)
        self._processes = {}

    def run(self, contestants, *arguments, optional=()):
        """Each contestant is `make(*arguments)`, giving the function to time.

        Returns each one's median seconds, and what its function returned. An optional contestant
        that fails to start is left out of both.
        """
        answers = {}
        for name, make in contestants.items():
            if name not in self._processes:
                self._processes[name] = new_process()
            try:
                answers[name] = self._processes[name].submit(_set_up, make, arguments).result()
            except Exception as error:
                if name not in optional:
                    raise
                print(f"{name} is left out: {error!r:.200}", file=sys.stderr)
                self._processes.pop(name).shutdown()  # it may have crashed
        times = {name: [] for name in answers}
        for _ in range(self.rounds):
            for name in answers:
                time.sleep(_SETTLE)
                times[name].append(self._processes[name].submit(_take_turn, self.duration).result())
        return {name: statistics.median(each) for name, each in times.items()}, answers


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def head(*cells):
    row(*cells)
    row(*["---"] * len(cells))
