"""Generated BraTS cases, and a fixed network whose Dice on them is known.

The network calls a voxel class k if scan k is bright there, so a case is made from what is to be
predicted and what is true: each a range of x, through the whole brain, for each class.
"""

from pathlib import Path

import numpy as np

SHAPE = (12, 14, 44)
"""(z, y, x)"""
BRAIN = np.s_[2:9, 3:11, 1:41]
PADDED = (8, 12, 44)

CASES = {
    # Whole: 2*8/(10+10). Core: 2*2/(4+4). Enhancing: empty on both sides.
    "HGG/a": ({1: (2, 8), 2: (8, 12)}, {1: (4, 10), 2: (10, 14)}),
    # Whole: 1. Core: 1. Enhancing: 2*1/(1+3).
    "HGG/b c": ({2: (20, 22), 3: (22, 23)}, {3: (20, 23)}),
    # Whole: 2*4/(4+4). Core: 0, as it is only predicted. Enhancing: empty on both sides.
    "LGG/a": ({2: (30, 34)}, {1: (30, 34)}),
}
LINE = (
    "Accuracy: mean = 0.64443, whole tumor = 0.9333, tumor core = 0.5000, enhancing tumor = 0.5000"
)


def painted(ranges):
    volume = np.zeros(SHAPE, np.uint8)
    for label, (start, end) in ranges.items():
        volume[*BRAIN[:2], start:end] = label
    return volume


def save_nifti(path, volume):
    import nibabel

    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(volume.T, np.eye(4)).to_filename(path)


def write_raw_cases(folder, cases=CASES):
    for name, (predicted, true) in cases.items():
        stem = Path(folder) / name / Path(name).name
        for channel, modality in enumerate(("t1", "t1ce", "t2", "flair")):
            scan = np.zeros(SHAPE, np.int16)
            scan[BRAIN] = 100
            if channel:
                scan[painted(predicted) == channel] = 900
            save_nifti(Path(f"{stem}_{modality}.nii.gz"), scan)
        save_nifti(Path(f"{stem}_seg.nii.gz"), np.uint8([0, 2, 1, 4])[painted(true)])


def network():
    """Standardised, a bright voxel is above 1 and any other at most 0."""
    import torch

    layer = torch.nn.Conv3d(4, 4, 1)
    layer.weight.data = torch.diag(torch.tensor([0.0, 1, 1, 1])).reshape(4, 4, 1, 1, 1)
    layer.bias.data = torch.tensor([0.5, 0, 0, 0])
    return layer
