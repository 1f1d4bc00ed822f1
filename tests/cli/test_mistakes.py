"""A mistake on the command line gets a short message that names it."""

from pathlib import Path

import numpy as np
import pytest

from tests.helpers import fit_args, refusal, save, write_images


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["predict", "--output", "x.csv"], "needs a trained model"),
        (["predict", "--ckpt_path", "gone.ckpt"], "no file at gone.ckpt"),
        (["fti"], "did you mean 'fit'"),
        (["fit"], "No source was given"),
        (["fit", "--config", "ckb"], "did you mean 'method/ckb'"),
        (["fit", "--data.source", "gone"], "'gone' does not exist"),
        (["fit", "--data.sorce", "x"], "did you mean 'data.source'"),
        (["fit", "--data.batch_size", "many"], "data.batch_size"),
        (["fit", "--seed", "1"], "did you mean 'seed_everything'"),
        (["fit", "--trainer.default_root_dir", "memory://runs"], "a local folder"),
        (["fit", "--seed_everything", "-1"], "seed_everything must be from 0"),
        (["fit", "--data.source", "[a,[b]]"], "no list of names"),
        (["fit", "--model.losses.ckb.init_args.weight", "2"], "after a --config method/NAME"),
        (
            ["fit", "--config", "method/ckb", "--model.losses.entropi.init_args.weight", "2"],
            "no loss term 'entropi'",
        ),
        (["fit", "--model.epsilon", "0"], "epsilon must be above 0"),
        (["fit", "--trainer.accelerator", "abacus"], "abacus"),
        (["fit", "--config", "quickstart", "--model.backbone", "resnet5"], "no backbone 'resnet5'"),
    ],
)
def test_mistakes_get_a_short_message(capsys, args, message):
    text = refusal(capsys, *args)
    assert message in text
    assert len(text) < 600
    assert not list(Path().glob("runs/*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.bottleneck", "[8]"], "differs from the checkpoint's [16]"),
        (["--config", "method/mcc"], "model.losses"),
        (["--config", "regression"], "is for classification"),
        (["--data.image_size", "64"], "size 32"),
    ],
)
def test_flags_that_conflict_with_a_checkpoint_are_refused(image_run, capsys, flags, message):
    assert message in refusal(capsys, "validate", "--ckpt_path", image_run / "last.ckpt", *flags)


def test_an_empty_init_from_is_named(capsys, vector_files):
    _, target = vector_files
    assert "init_from is empty" in refusal(capsys, "fit", "--init_from=", "--data.target", target)


@pytest.mark.parametrize("form", ["folders", "list", "table", "masks", "multi_hot", "columns"])
def test_masks_and_several_labels_are_sent_to_adapt_model(form, capsys):
    write_images(Path("set"), per_class=4, classes=["images", "masks"])
    pairs = [f"set/images/images_{n}.png,set/masks/masks_{n}.png" for n in range(4)]
    Path("list.txt").write_text("\n".join(pairs).replace(",", " "))
    Path("table.csv").write_text("\n".join(["path,label", *pairs]))
    Path("columns.csv").write_text("x,a,b\n" + "0.5,1,1\n1.5,0,1\n" * 9)
    flags = {
        "folders": ["set"],
        "list": ["list.txt"],
        "table": ["table.csv"],
        "masks": [save("masks.npz", np.ones((8, 3, 4, 4), "uint8"), np.ones((8, 4, 4), int))],
        "multi_hot": [save("tags.npz", np.eye(8), np.tri(8, 3, dtype=int))],
        "columns": ["columns.csv", "--data.label_column", "[a,b]"],
    }[form]
    arguments = fit_args(flags[0], flags[0], *flags[1:])
    assert "adapt_model" in refusal(capsys, *arguments)
