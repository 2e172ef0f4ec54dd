"""The jobs that apply a run's model to volumes: predicting masks, and segmenting in blocks."""

from collections.abc import Iterator, Mapping

from ffnflow import layout
from ffnflow.planning import memory
from ffnflow.planning.planned import PlannedJob
from ffnflow.settings import jobs
from ffnflow.settings.affinity import AffinityRun
from ffnflow.settings.config import Config
from ffnflow.settings.dense import CustomDenseNetwork
from ffnflow.settings.ffn import FfnRun
from ffnflow.settings.mask import MaskRun
from ffnflow.settings.networks import CustomNetwork
from ffnflow.settings.runs import Run
from ffnflow.settings.segmentation import BlockSettings, PredictionSettings
from ffnflow.volumes.headers import Header

_OF_TRUTH = ("labels", "offset", "ignore_ids", "weights", "foreground")


def _code(run: Run) -> str | None:
    return run.model.network if isinstance(run.model, CustomNetwork | CustomDenseNetwork) else None


def predictions(
    name: str, run: MaskRun, config: Config, headers: Mapping[str, Header]
) -> Iterator[PlannedJob]:
    model = layout.RunFiles(name).model
    assert run.segmentation, "resolve_run() gives it one"
    given = run.segmentation.model_dump()
    ranks = given.pop("ranks")
    for row in config.applied_to(name):
        settings, header = PredictionSettings.model_validate(given), headers[row.name]
        if config.links(row).get("membrane", [None])[0] == name:
            settings = settings.model_copy(update={"probabilities": True})
        unused = [*_OF_TRUTH, "exclude", "membrane"]
        if row.role != "predict":  # its scale is meant for the runs that learn from it
            unused += ["mean", "stddev"]
        job = jobs.PredictJob(
            label=f"{name}/{row.name}",
            model=model,
            network=_code(run),
            volume=header.row.source(*unused),
            settings=settings,
        )
        data_bytes = memory.for_prediction(
            run.model, run.model.window(settings.tile, settings.context)
        )
        yield PlannedJob(job, [model, *header.files("image")], ranks=ranks, data_bytes=data_bytes)


def segmentation(
    name: str, run: FfnRun | AffinityRun, config: Config, header: Header
) -> Iterator[PlannedJob]:
    """The number of jobs is the config's, however many blocks there are."""
    shared, model = config.segmentation, layout.RunFiles(name).model
    label = f"{name}/{header.row.name}"
    settings = BlockSettings(**shared.model_dump(include=set(BlockSettings.model_fields)))
    source = header.row.source(*_OF_TRUTH, *["membrane"] * (not run.model.membrane))
    fields = {
        "segmentation": label,
        "model": model,
        "network": _code(run),
        "volume": source,
        "settings": settings,
    }
    needs, inputs = memory.for_blocks(run, settings, header), header.files(*source.references)
    steps: list[type[jobs.BlockJob]] = [jobs.NetworkBlockJob]
    steps += [jobs.FragmentBlockJob] * (run.task == "affinity")
    for step in steps:
        shares = [
            step.model_validate(fields | {"label": f"{label}/{k}", "share": (k, shared.jobs)})
            for k in range(shared.jobs)
        ]
        for job in shares:
            yield PlannedJob(job, [model, *inputs], ranks=shared.ranks, data_bytes=needs[job.rule])
        inputs = [job.marker for job in shares]
    stitch = jobs.StitchJob.model_validate(fields | {"label": label})
    yield PlannedJob(
        stitch,
        [model, *inputs],
        ranks=shared.ranks,
        data_bytes=needs[stitch.rule],
        chief_bytes=memory.for_graph(run, header),
    )
