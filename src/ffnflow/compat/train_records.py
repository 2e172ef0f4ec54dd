"""lc.txt, eval.txt and the timing log, in the original tools' forms."""

import re
from pathlib import Path

import tensorflow as tf

from ffnflow.compat.train_flags import TrainFlags
from ffnflow.metrics.counts import Counts
from ffnflow.training.hooks.base import View
from ffnflow.training.hooks.table import TableHook
from ffnflow.training.hooks.timing import step_seconds


def ratios(counts: Counts, epsilon: float) -> tuple[float, float, float]:
    """Precision, recall and accuracy, with the constant that the original adds below the line."""
    tp, fp, fn, tn = counts["tp"], counts["fp"], counts["fn"], counts["tn"]
    precision, recall = tp / (tp + fp + epsilon), tp / (tp + fn + epsilon)
    return precision, recall, (tp + tn) / (tp + fp + fn + tn + epsilon)


def _append(path: Path, line: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(line, file=file)


class LearningCurve(TableHook):
    name = "lc"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "lc.txt", every_steps=100)
        self.at_end = False

    def __call__(self, view: View) -> None:
        precision, recall, accuracy = ratios(view.counts, 1e-4)
        line = f"step_{view.step}_precision_{precision}_recall_{recall}_accuracy_{accuracy}"
        _append(self.path, line)

    def _step_of(self, line: str) -> int:
        match = re.match(r"step_(\d+)_", line)
        return int(match[1]) if match else 0


def append_evaluation(folder: Path, step: int, counts: Counts) -> None:
    precision, recall, accuracy = ratios(counts, 1e-6)
    scores = f"prec: {precision}, recll: {recall}, acc: {accuracy}"  # the original's spelling
    _append(folder / "eval.txt", f"Step: {step}, {scores}, #patches: {counts['patches']}")


def append_timing(flags: TrainFlags, ranks: int, totals: Counts) -> None:
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    row = flags.max_steps, flags.batch_size, ranks, threads, *step_seconds(totals)
    _append(flags.timelog, ",".join(map(str, row)))
