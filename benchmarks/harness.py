"""Times contestants side by side: each in its own process, taking turns."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

THREADS = int(os.environ.get("BENCHMARK_THREADS", 2))
_SETTLE = 0.1  # seconds for the last contestant's idle threads to stop spinning
_function = None


def _set_up(make, arguments):
    global _function
    _function = None
    _function = make(*arguments)
    return _function()


def _median_seconds(duration):
    times, stop = [], time.perf_counter() + duration
    while len(times) < 3 or time.perf_counter() < stop:
        start = time.perf_counter()
        _function()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


class Contest:
    def __init__(self, rounds=9, duration=0.3):
        self.rounds, self.duration, self._processes = rounds, duration, {}

    def run(self, contestants, *arguments):
        """Each contestant is `make(*arguments)`, giving the function to time.

        Returns each one's median seconds, and what its function returned.
        """
        spawn = multiprocessing.get_context("spawn")
        for name in contestants.keys() - self._processes.keys():
            self._processes[name] = ProcessPoolExecutor(1, spawn)
        answers = {
            name: self._processes[name].submit(_set_up, make, arguments).result()
            for name, make in contestants.items()
        }
        times = {name: [] for name in contestants}
        for _ in range(self.rounds):
            for name in contestants:
                time.sleep(_SETTLE)
                times[name].append(
                    self._processes[name].submit(_median_seconds, self.duration).result()
                )
        return {name: statistics.median(each) for name, each in times.items()}, answers


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def head(*cells):
    row(*cells)
    row(*["---"] * len(cells))
