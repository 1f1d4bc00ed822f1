"""``adapt_model`` on tiny models of other libraries, with the batches that their users have."""

import pytest
import timm
import torch
import transformers
from timm.models.deit import VisionTransformerDistilled
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.segmentation import DeepLabV3
from torchvision.models.segmentation.deeplabv3 import ASPP
from torchvision.models.segmentation.fcn import FCNHead

from ckb_lightning import adapt_model
from tests.networks.test_texts import WORDS, local_encoder

pytestmark = pytest.mark.slow

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
IMAGES = 50 * torch.randn(25, 3, 32, 32) + 100  # No range may be assumed.
CLASSES = torch.arange(25) % 3
MASKS = torch.tensor([0, 1, 2, 255])[torch.arange(25 * 32 * 32).view(25, 32, 32) % 4]


def assert_adapts(network, source, target, batch_size=8, collate=None, **settings):
    """Adapt for two steps, and check that the result is a changed network of the same form."""
    loaders = [DataLoader(data, batch_size, True, collate_fn=collate) for data in (source, target)]
    adapted = adapt_model(network.eval(), *loaders, steps=2, verbose=False, **settings)
    assert type(adapted) is type(network)
    assert not adapted.training
    before, after = network.state_dict(), adapted.state_dict()
    assert before.keys() == after.keys()
    changed = [not torch.equal(before[name], after[name]) for name in before]
    assert sum(changed) > len(changed) / 2
    return adapted


def test_timm():
    network = timm.create_model("test_resnet", num_classes=3)
    assert_adapts(network, TensorDataset(IMAGES, CLASSES), IMAGES + 1)


def test_timms_distilled_transformer():
    sizes = {"img_size": 32, "patch_size": 16, "embed_dim": 16, "depth": 1, "num_heads": 2}
    network = VisionTransformerDistilled(**sizes, num_classes=3)
    assert_adapts(network, TensorDataset(IMAGES, CLASSES), IMAGES + 1)


def test_hugging_faces_image_classifier_is_saved_as_before():
    names = {0: "ant", 1: "bee", 2: "cat"}
    config = transformers.ViTConfig(image_size=32, patch_size=16, id2label=names, **TINY)
    data = StackDataset(pixel_values=IMAGES, labels=CLASSES)
    adapted = assert_adapts(transformers.ViTForImageClassification(config), data, data)
    adapted.save_pretrained("out")
    loaded = transformers.AutoModelForImageClassification.from_pretrained("out")
    assert loaded.config.id2label == names
    torch.testing.assert_close(loaded(IMAGES).logits, adapted(IMAGES).logits)


@pytest.mark.parametrize(
    ("n_outputs", "label_of"),
    [(3, lambda n: n % 3), (2, lambda n: [n % 2, n % 3 // 2]), (1, lambda n: n / 7)],
    ids=["classification", "multilabel", "regression"],
)
def test_bert_on_texts_that_are_padded_batch_by_batch(n_outputs, label_of):
    config = local_encoder().config
    config.num_labels = n_outputs
    tokenizer = transformers.AutoTokenizer.from_pretrained("local/bert")
    texts = [" ".join(WORDS[: 1 + n % 7] + WORDS[: n // 7]) for n in range(35)]
    source = [{**tokenizer(text), "label": label_of(n), "id": n} for n, text in enumerate(texts)]
    target = [tokenizer(f"the {text}") for text in texts]
    network = transformers.BertForSequenceClassification(config)
    assert_adapts(network, source, target, collate=transformers.DataCollatorWithPadding(tokenizer))


def test_segformer_whose_logits_are_smaller_than_its_masks():
    blocks = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 8], "mlp_ratios": [1, 1]}
    patches = {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 1]}
    config = transformers.SegformerConfig(
        num_encoder_blocks=2, decoder_hidden_size=8, num_labels=3, **blocks, **patches
    )
    network = transformers.SegformerForSemanticSegmentation(config)
    source = StackDataset(pixel_values=IMAGES, labels=MASKS)
    assert_adapts(network, source, StackDataset(pixel_values=IMAGES))
    assert_adapts(network, source, IMAGES, loss=nn.CrossEntropyLoss(ignore_index=255))


def test_torchvisions_deeplab_with_its_dict_and_a_last_batch_of_one():
    stages = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 8, 2, 2))
    backbone = IntermediateLayerGetter(stages, {"0": "aux", "1": "out"})
    head = nn.Sequential(ASPP(8, [1], 8), nn.Conv2d(8, 3, 1))
    network = DeepLabV3(backbone, head, aux_classifier=FCNHead(8, 3))
    assert_adapts(network, TensorDataset(IMAGES, MASKS.byte()), IMAGES, batch_size=24)


def test_segmentation_models_pytorch_with_one_sigmoid():
    import segmentation_models_pytorch as smp

    network = smp.Unet("tu-test_resnet", 3, None, decoder_channels=(8, 8, 8), activation="sigmoid")
    assert_adapts(network, StackDataset(image=IMAGES, mask=(MASKS[:, None] == 1).float()), IMAGES)


@pytest.mark.parametrize(("norm", "is_one_hot"), [("instance", False), ("batch", True)])
def test_monais_unet_on_single_volumes(norm, is_one_hot):
    import monai

    volumes = torch.randn(3, 1, 8, 8, 8)
    masks = (volumes > 0).float()
    if is_one_hot:
        masks = torch.cat([1 - masks, masks], 1)
    data = [
        {"image": monai.data.MetaTensor(volume), "label": monai.data.MetaTensor(mask)}
        for volume, mask in zip(volumes, masks, strict=True)
    ]
    network = monai.networks.nets.UNet(3, 1, 2, channels=(4, 8), strides=(2,), norm=norm)
    adapted = assert_adapts(network, data, data, batch_size=1, collate=monai.data.list_data_collate)
    assert all(type(tensor) is torch.Tensor for tensor in adapted.state_dict().values())
