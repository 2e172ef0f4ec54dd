"""A plain answer to "how good is this run?"."""

from collections.abc import Iterator
from dataclasses import dataclass

from ffnflow.artifacts.segmentations import describe_filters
from ffnflow.report.results import RunResult
from ffnflow.tasks.task import F1, RUN_LENGTH, VOI

_CLEAR_MARGIN = 0.1  # of the headline score over its baseline
_CLEAR_VOI_SHARE = 0.5  # of the baseline's VOI
_TREND_SHARE = 0.02  # a loss that changes by less is flat


@dataclass(frozen=True)
class Verdict:
    grade: str  # good, weak, bad or unknown
    headline: str
    details: list[str]


def judge(run: RunResult) -> Verdict:
    role = run.main_role
    untrained = [f"This is the model of {run.training.run.init_from}, with no further training."]
    details = [_effort(run), *_trend(run)] if run.training.steps else untrained
    if not role:
        advice = "Add a volume with `role: validation` to learn how good the model is."
        return Verdict("unknown", "Not scored", [advice, *details])
    scores, counts, headline = run.scores(role), run.roles[role]["counts"], run.headline
    if run.segments and not counts["segments"]:
        advice = "Lower `segmentation.move_threshold` or `min_segment_size`, or train for longer."
        causes = [describe_filters(counts), advice] if "seeds" in counts else ["All is excluded."]
        return Verdict("bad", "The segmentation is empty", [*causes, *details])
    score, baseline = scores[headline.key], scores.get(headline.baseline or "", 0)
    figures, *others = _figures(run, role)
    details = [*others, *details]
    gain, clear = score - baseline, _CLEAR_MARGIN
    if headline == VOI:  # lower is better, and the baseline is very poor
        gain, clear = -gain, _CLEAR_VOI_SHARE * baseline
    if gain > 1e-9:
        grade, how = ("good", "Clearly") if gain >= clear else ("weak", "Barely")
        return Verdict(grade, f"{how} better than the trivial baseline", [figures, *details])
    if not run.training.steps:
        return Verdict("bad", "No better than the trivial baseline", [figures, *details])
    advice = (
        "It finds the objects, but is not yet sure of them. Train for more steps."
        if headline == F1 and scores["f1_at_half"] > baseline
        else "Train for more steps. If the loss does not fall, check that the labels fit the image."
    )
    title = "No better than the trivial baseline: undertrained"
    return Verdict("bad", title, [figures, advice, *details])


def _figures(run: RunResult, role: str) -> Iterator[str]:
    result = run.roles[role]
    if VOI.key in result["scores"]:
        yield _segment_figures(run, role)
    if RUN_LENGTH.key in result["scores"]:
        yield _skeleton_figures(run, role)
    if run.task.patch_score.key in result["scores"]:
        yield run.task.describe_patches(role, result)
    if "seeds" in result["counts"]:
        yield describe_filters(result["counts"])


def _segment_figures(run: RunResult, role: str) -> str:
    scores = run.scores(role)
    threshold = f", at the threshold {scores['threshold']:g}" if "threshold" in scores else ""
    alone = " Each section is scored alone, so these do not compare with a 3-D run's."
    return (
        f"On {role}, VOI is {scores['voi']:.2f} bits: {scores['voi_split']:.2f} of splits and "
        f"{scores['voi_merge']:.2f} of merges. One segment for all would score "
        f"{scores['baseline_voi']:.2f}, and 0 is perfect. The adapted Rand error is "
        f"{scores['adapted_rand_error']:.2f}, with {scores['coverage']:.0%} of voxels "
        f"segmented{threshold}.{alone if scores['sections_alone'] else ''}"
    )


def _skeleton_figures(run: RunResult, role: str) -> str:
    scores = run.scores(role)
    return (
        f"On {role}, the expected run length is {scores['run_length_nm']:,.0f} nm, "
        f"{scores['normalised_run_length']:.0%} of a perfect segmentation's. "
        f"{scores['edge_accuracy']:.0%} of the skeletons' edges are correct, and "
        f"{scores['merging_segments']:,} segments merge skeletons."
    )


def _effort(run: RunResult) -> str:
    training = run.training
    early = ", and stopped early" if training.steps < training.run.steps else ""
    return (
        f"It saw {training.fovs:,} fields of view in {training.steps:,} steps, for "
        f"{training.labelled_voxels:,} labelled voxels{early}. "
        f"The model is that of step {run.step:,}."
    )


def _trend(run: RunResult) -> list[str]:
    span = len(run.curve) // 4 or len(run.curve) // 2
    if not span:
        return ["The run is too short to show a trend."]
    before, last = (run.curve.loss[:-span][-span:].mean(), run.curve.loss[-span:].mean())
    if abs(last - before) <= _TREND_SHARE * abs(before):
        return [f"The training loss has levelled off at {last:.3f}."]
    direction = "still falling" if last < before else "rising"
    return [f"At the end the training loss was {direction}, from {before:.3f} to {last:.3f}."]
