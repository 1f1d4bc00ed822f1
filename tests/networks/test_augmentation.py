"""The random changes to training images."""

import torch
from torch.nn.functional import grid_sample

from ckb_lightning.networks import augmentation


def test_the_warp_repeats_the_border_without_a_mode_that_apples_gpu_lacks(monkeypatch):
    images = torch.rand(16, 3, 12, 20) + 1
    grids, options = [], []
    make_grid = augmentation.affine_grid

    def recording_grid(*args, **keywords):
        grids.append(make_grid(*args, **keywords))
        return grids[-1].clone()

    def recording_sample(*args, **keywords):
        options.append(keywords)
        return grid_sample(*args, **keywords)

    monkeypatch.setattr(augmentation, "affine_grid", recording_grid)
    monkeypatch.setattr(augmentation, "grid_sample", recording_sample)
    warped = augmentation._random_warp(images)

    expected = grid_sample(images, grids[0], padding_mode="border", align_corners=False)
    torch.testing.assert_close(warped, expected)
    assert "padding_mode" not in options[0]
