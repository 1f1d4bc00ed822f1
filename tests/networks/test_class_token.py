"""The shortcut for a frozen vision transformer's last block."""

import pytest
import timm
import torch

from ckb_lightning.networks.class_token import skip_unread_tokens


@pytest.mark.parametrize(("pooling", "token_count"), [("token", 1), ("avg", 5)])
@torch.no_grad()
def test_only_tokens_that_the_embedding_does_not_read_are_skipped(pooling, token_count):
    model = timm.create_model("test_vit", num_classes=0, img_size=32, global_pool=pooling).eval()
    images = torch.randn(3, 3, 32, 32)
    expected = model(images)
    shapes = []
    model.blocks[-1].mlp.register_forward_hook(lambda _, __, output: shapes.append(output.shape))

    skip_unread_tokens(model, sample=torch.randn(1, 3, 32, 32))
    torch.testing.assert_close(model(images), expected)
    assert shapes[-1][1] == token_count
