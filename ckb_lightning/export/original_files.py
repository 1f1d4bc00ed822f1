"""Writes a model's *original*, the module that it began as, in the files of that module's library.

``original.py`` builds that module.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch

from ckb_lightning.core.errors import InputError
from ckb_lightning.export.original import to_original
from ckb_lightning.networks.library_models import is_timm_model, is_transformers_model
from ckb_lightning.prediction.predictor import Predictor, as_predictor
from ckb_lightning.storage.files import StrPath, write_json

#: Pillow's number for its bilinear filter, with which this package resizes images.
_BILINEAR = 2


def export_original(
    model: object, output: StrPath, data: object = None, **reading: Any
) -> list[Path]:
    """Write the result of ``to_original`` to a folder, from which its own library loads it.

    A timm model opens with ``timm.create_model("local-dir:FOLDER", pretrained=True)``, and a
    Hugging Face model with ``from_pretrained``. That of a named backbone comes with its image
    processor or tokeniser. Any other module is written as its ``state_dict``, in ``model.pt``,
    beside ``classes.json``.

    Args:
        model: A ``Predictor``, a checkpoint's path, or a fitted module.
        output: A folder that is new or empty.
        data: Rows of the target, for a model whose head ``to_original`` has to fit.
        reading: Arguments of ``PairedDataModule`` on how to read files.

    Returns:
        The paths that were written.

    Raises:
        InputError: If ``output`` holds anything, or ``to_original`` refuses the model. Nothing is
            then written.
    """
    folder = Path(output).expanduser()
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} is in use. Give a new folder for the original model.")
    predictor = as_predictor(model)
    original = to_original(predictor, data, **reading)

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        _save(original, predictor, Path(temporary))
        return [path.replace(folder / path.name) for path in sorted(Path(temporary).iterdir())]


def _save(original: Any, predictor: Predictor, folder: Path) -> None:
    description = predictor.network.backbone.description
    if is_transformers_model(original):
        original.save_pretrained(folder)
        if predictor.network.backbone.is_named:  # The user already has their own classifier's.
            _preprocessor(predictor).save_pretrained(folder)
        return

    # The description of a timm model is absent if its name would not rebuild it.
    timm_description = description.get("library_model", description)
    if is_timm_model(original) and "architecture" in timm_description:
        _save_timm_model(original, timm_description, folder)
    else:
        torch.save(original.state_dict(), folder / "model.pt")
        write_json(folder / "classes.json", predictor.classes)


def _save_timm_model(model: Any, description: dict[str, Any], folder: Path) -> None:
    import timm

    arguments = dict(description.get("model_args", {}))
    if model.pretrained_cfg.get("fixed_input_size") and "size" in description:
        arguments["img_size"] = description["size"]
    config = {"label_names": model.pretrained_cfg["label_names"]}
    timm.models.save_for_hf(model, str(folder), config, arguments, safe_serialization=True)


def _preprocessor(predictor: Predictor) -> Any:
    """Return the tokeniser or image processor of transformers that does what the model does."""
    import transformers
    from tokenizers import Tokenizer

    backbone = predictor.network.backbone
    description = backbone.description
    if backbone.takes_texts:
        tokenizer = Tokenizer.from_str(description["tokenizer"])
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer,
            pad_token=tokenizer.id_to_token(description["padding"]),
            model_max_length=description["tokens"],
        )

    height, width = predictor.schema.shape[1:]
    return transformers.ViTImageProcessor(  # It only squashes and normalises, as this package does.
        size={"height": height, "width": width},
        resample=_BILINEAR,
        image_mean=description["mean"],
        image_std=description["std"],
    )
