"""What the rest of ffnflow knows of masks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ffnflow.geometry import Blocks, Vec3, Window, label_of, show
from ffnflow.metrics.classes import CLASS_SCORES, confusion_matrix
from ffnflow.settings import jobs
from ffnflow.settings.cards import MaskCard
from ffnflow.settings.config import Config
from ffnflow.settings.mask import MaskRun, SparseDraw
from ffnflow.settings.mask_networks import UNet
from ffnflow.settings.segmentation import ClassSettings, PredictionSettings
from ffnflow.tasks.task import Headline, Result, Task, VoxelSizes
from ffnflow.volumes.headers import Header

if TYPE_CHECKING:
    from ffnflow.tasks.mask.method import MaskMethod
    from ffnflow.training.trainable import Trainable

_FAIR_DICE = 0.8


class MaskTask(Task[MaskRun]):
    applying_jobs = (jobs.PredictJob,)
    curves = {"loss": "Loss", "mean_dice": "Mean Dice", "accuracy": "Accuracy"}
    patch_score = Headline("Mean Dice", "mean_dice", "baseline_dice")
    patch_columns = {
        "mean_dice": "Mean Dice",
        "baseline_dice": "Baseline Dice",
        "mean_precision": "Mean precision",
        "mean_recall": "Mean recall",
        "accuracy": "Accuracy",
        "patches": "Tiles",
    }
    patch_note = (
        "Masks are scored on tiles of the held-out volumes, with counts pooled. The means leave "
        "out class 0 and classes that are not in the truth. The baseline finds each class "
        "everywhere."
    )
    how_to_apply = "add your volume with `role: predict`."

    @staticmethod
    def inherited(
        given: dict[str, Any], source: MaskRun | MaskCard, config: Config
    ) -> dict[str, Any]:
        if isinstance(source, MaskCard):
            name, loss = source.loss, source.training_loss
        else:
            name, loss = source.loss_name, source.loss
        return {"loss": loss.model_dump() | {"name": name} | given.get("loss", {})}

    @classmethod
    def resolve(cls, name: str, config: Config, run: MaskRun, voxel_sizes: VoxelSizes) -> Self:
        settings = config.segmentation.overridden_by(run.segmentation, PredictionSettings)
        return cls(run.resolved().model_copy(update={"segmentation": settings}))

    def problems(self) -> Iterator[str]:
        run = self.run
        yield from run.model.problems()
        weights, classes = run.loss.class_weights, run.model.classes
        if weights is not None and len(weights) != classes:
            yield f"loss.class_weights: found {list(weights)}; give {classes}, one a class."
        if run.loss_name == "softmax" and run.model.num_classes == 1:
            yield "loss.name: softmax needs several outputs. Use bce, or model.num_classes: 2."

    def partition_job(self, header: Header, config: Config) -> jobs.PartitionJob:
        """A held-out volume has one too, because making the partitions checks its classes."""
        classes, radius = self.run.model.classes, self.run.sampling.radius
        label = f"{header.row.name}_classes-{classes}"
        job = jobs.PartitionJob(label=label, volume=header.truth(), classes=classes)
        if self.sparse_draw and header.row.role == "train":
            near = {"label": f"{label}_near-{label_of(radius)}", "radius": radius, "sparse": True}
            return job.model_copy(update=near)
        return job

    @property
    def sparse_draw(self) -> SparseDraw | None:
        sampling = self.run.sampling
        draw = SparseDraw(samples=sampling.samples, true_ratio=sampling.true_ratio)
        return draw if sampling.policy == "sparse" else None

    @property
    def held_out_tile(self) -> Vec3:
        return self._scoring_window.output

    def card(self, **of_training: Any) -> MaskCard:
        of_training["training_loss"] = self.run.loss
        flips = self.run.segmentation.flips if self.run.segmentation else 1
        of_training["segmentation"] = ClassSettings(flips=flips)
        return MaskCard(task="mask", model=self.run.model, loss=self.run.loss_name, **of_training)

    @property
    def weight_count(self) -> int:
        return self.run.model.weight_count

    def bytes_to_train(self) -> tuple[int, int]:
        return self.run.model.bytes_to_train(self.run, self._scoring_window), 0

    @staticmethod
    def bytes_to_apply(card: MaskCard, blocks: Blocks, batch_size: int | None = None) -> list[int]:
        window = card.model.window(card.segmentation.tile, card.segmentation.context)
        return [card.model.bytes_to_predict(window)]

    def bytes_stored(self, job: jobs.ApplyJob) -> float:
        has_probabilities = job.tiles and job.tiles.probabilities
        return 0.05 + (3.5 * self.run.model.classes if has_probabilities else 0)

    def _trainable(self, seed: int, to_score: bool) -> "Trainable":
        from ffnflow.tasks.mask.trainable import MaskTrainable

        return MaskTrainable(self.run, to_score)

    @staticmethod
    def method() -> type["MaskMethod"]:
        from ffnflow.tasks.mask.method import MaskMethod

        return MaskMethod

    @property
    def loss_name(self) -> str:
        return self.run.loss_name

    def describe_network(self) -> str:
        model = self.run.model
        network = "A U-Net (Ronneberger et al. 2015)" if isinstance(model, UNet) else "A network"
        return (
            f"{network} assigned each voxel to one of {model.classes} classes, from windows of "
            f"{show(model.training_window.input)} voxels in training."
        )

    def describe_applying(self, card: MaskCard) -> str:
        return "Volumes were predicted in tiles, and each voxel took its most probable class."

    def ways_to_improve(self, result: Result) -> Iterator[str]:
        voxels = self._confusion(result).sum(axis=1)
        dice = {c: result["scores"][f"dice_{c}"] for c in range(1, len(voxels)) if voxels[c]}
        if dice and min(dice.values()) < _FAIR_DICE:
            weakest = min(dice, key=lambda c: dice[c])
            yield f"Label more of class {weakest}, which has the lowest Dice: {dice[weakest]:.2f}."

    def describe_patches(self, role: str, result: Result) -> str:
        scores, voxels = result["scores"], self._confusion(result).sum(axis=1)
        each = [
            f"{scores[f'dice_{c}']:.2f} for class {c}"
            if voxels[c]
            else f"unknown for absent class {c}"
            for c in range(1, len(voxels))
        ]
        return (
            f"On {role}, Dice is {', '.join(each)}. The mean is {scores['mean_dice']:.2f}, and "
            f"finding each class everywhere would score {scores['baseline_dice']:.2f}."
        )

    @property
    def meaning_of_classes(self) -> str:
        return "far from the mask (0) and near it (1)" if self.sparse_draw else "class"

    def summary(self, result: Result) -> dict[str, Any]:
        """Scores by class are None where a class is neither in the truth nor predicted."""
        scores, matrix = result["scores"], self._confusion(result)
        seen = matrix.sum(axis=0) + matrix.sum(axis=1)
        by_class = {
            name: [scores[f"{name}_{c}"] if seen[c] else None for c in range(len(matrix))]
            for name in CLASS_SCORES
        }
        overall = {key: value for key, value in scores.items() if not key[-1].isdigit()}
        return {**by_class, **overall, "confusion": matrix.tolist()}

    def tables(self, result: Result) -> dict[str, list[dict[str, Any]]]:
        summary, matrix = self.summary(result), self._confusion(result)
        return {
            "class_scores": [
                {"class": c, "voxels": voxels} | {name: summary[name][c] for name in CLASS_SCORES}
                for c, voxels in enumerate(matrix.sum(axis=1).tolist())
            ],
            "confusion": [
                {"truth": truth, "predicted": predicted, "voxels": voxels}
                for (truth, predicted), voxels in np.ndenumerate(matrix)
            ],
        }

    @property
    def _scoring_window(self) -> Window:
        return self.run.model.scoring_window(self.run.segmentation)

    def _confusion(self, result: Result) -> np.ndarray:
        return confusion_matrix(result["counts"], self.run.model.classes)
