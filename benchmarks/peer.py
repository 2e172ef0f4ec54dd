"""torch-em's 3-D U-Net with waterz, for accuracy.py. It runs in an environment without ffnflow.

It reads train.h5, validation.h5 and any test.h5, and segments the last two into FOLDER, at the
threshold that is best on validation. It has one thread, which gets the most out of a CPU minute.
"""

import argparse
import time
from pathlib import Path

import h5py
import numpy as np
import torch
import torch_em
import waterz
from elf.segmentation.watershed import distance_transform_watershed, stacked_watershed
from torch_em.loss import ApplyAndRemoveMask, DiceLoss, LossWrapper
from torch_em.model import AnisotropicUNet
from torch_em.transform.label import AffinityTransform
from torch_em.transform.raw import standardize
from torch_em.util.prediction import predict_with_halo

THRESHOLDS = np.linspace(0.05, 0.95, 19).tolist()


def network(is_thick):
    pools = [[1, 2, 2], [1, 2, 2], [2, 2, 2]] if is_thick else [[2, 2, 2]] * 3
    return AnisotropicUNet(1, 9, pools, initial_features=16, final_activation="Sigmoid")


def train(model, folder, is_thick, rate, minutes):
    steps = zip((1, 2, 3) if is_thick else (1, 3, 9), (1, 3, 9), strict=True)
    offsets = [one for z, n in steps for one in ([-z, 0, 0], [0, -n, 0], [0, 0, -n])]

    def loader(role, samples):
        path, shape = f"{role}.h5", (8, 96, 96) if is_thick else (40, 40, 40)
        targets = AffinityTransform(
            offsets, ignore_label=0, add_mask=True, include_ignore_transitions=True
        )
        return torch_em.default_segmentation_loader(
            path, "raw", path, "labels", 1, shape, label_transform2=targets, n_samples=samples
        )

    loss = LossWrapper(DiceLoss(), ApplyAndRemoveMask("multiply"))
    trainer = torch_em.default_segmentation_trainer(
        "peer",
        model,
        loader("train", 100),
        loader("validation", 8),
        loss,
        loss,
        rate,
        device="cpu",
        mixed_precision=False,  # as ours, on CPUs
        scheduler_kwargs={"factor": 0.5, "patience": 10},  # the epochs are short
        logger=None,
        compile_model=False,
        save_root=str(folder),
    )
    end = time.process_time() + 60 * minutes
    while time.process_time() < end:
        trainer.fit(iterations=100)


def segmentations(model, path, is_thick, thresholds):
    """With the scores of each against the volume's labels."""
    with h5py.File(path) as file:
        image, truth = standardize(file["raw"][:]), file["labels"][:].astype(np.uint32)
    block, halo = ((20, 256, 256), (2, 32, 32)) if is_thick else ((96, 128, 128), (16, 16, 16))
    boundaries = predict_with_halo(image, model, ["cpu"], block, halo, preprocess=None)[:3]
    if is_thick:
        fragments, _ = stacked_watershed(boundaries[1:].mean(axis=0), threshold=0.5, sigma_seeds=2)
    else:
        fragments, _ = distance_transform_watershed(boundaries.mean(axis=0), 0.5, sigma_seeds=2)
    affinities = np.ascontiguousarray(1 - boundaries, np.float32)
    return waterz.agglomerate(affinities, thresholds, truth, fragments.astype(np.uint64))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cpu-minutes", type=float, required=True, help="of training alone")
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--seed", type=int, required=True)
    options = parser.parse_args()
    folder = options.folder
    with h5py.File("train.h5") as file:
        size = file["raw"].attrs["resolution"]
    is_thick = size[0] >= 1.5 * size[2]
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    np.random.seed(options.seed)
    model = network(is_thick)  # with channels last, its instance norm gets wrong gradients on CPUs
    train(model, folder, is_thick, options.rate, options.cpu_minutes)
    model.eval()
    tried = segmentations(model, "validation.h5", is_thick, THRESHOLDS)
    vois = [scores["V_Info_split"] + scores["V_Info_merge"] for _, scores in tried]
    for path in (Path("validation.h5"), *Path().glob("test.h5")):
        labels, _ = next(segmentations(model, path, is_thick, [THRESHOLDS[np.argmin(vois)]]))
        with h5py.File(folder / path, "w") as file:
            file.create_dataset("labels", data=labels).attrs["resolution"] = size


if __name__ == "__main__":
    main()
