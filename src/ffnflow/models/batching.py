"""Gathers the calls of several threads into batches."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

import numpy as np

_PATIENCE = 0.002  # seconds; a thread that is busy with other work must not hold up the rest


class Batched:
    """Calls `function` on batches, each filled up to `size` so that no caller affects another."""

    def __init__(self, function: Callable[..., np.ndarray], size: int) -> None:
        self._function, self._size = function, size
        self._calls: queue.SimpleQueue[tuple[Future, tuple[np.ndarray, ...]]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        result: Future[np.ndarray] = Future()
        self._calls.put((result, arrays))
        return result.result()

    def _serve(self) -> None:
        while True:
            calls = [self._calls.get()]
            with suppress(queue.Empty):
                while len(calls) < self._size:
                    calls.append(self._calls.get(timeout=_PATIENCE))
            results, inputs = zip(*calls, strict=True)
            filled = zip(*inputs, *inputs[:1] * (self._size - len(calls)), strict=True)
            try:
                outputs = self._function(*map(np.stack, filled))
            except Exception as error:
                for result in results:
                    result.set_exception(error)
            else:
                for result, output in zip(results, outputs, strict=False):
                    result.set_result(output)
