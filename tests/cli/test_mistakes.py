"""A mistake on the command line gets a short message that names it."""

from pathlib import Path

import pytest

from tests.helpers import refusal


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
