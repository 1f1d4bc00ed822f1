"""``ckb export``."""

from argparse import ArgumentParser
from pathlib import Path


def run(args: list[str]) -> None:
    parser = ArgumentParser(
        "ckb export", description="Write a checkpoint's network for deployment."
    )
    parser.add_argument("--ckpt_path", required=True, help="the last.ckpt of a fit")
    parser.add_argument(
        "--output",
        help="a name that ends in .onnx or .pt2, or a folder for both "
        "(default: 'export' beside the checkpoint)",
    )
    options = parser.parse_args(args[1:])

    from ckb_lightning.export import export
    from ckb_lightning.files import check_not_input
    from ckb_lightning.modules import load_model

    output = options.output or Path(options.ckpt_path).parent / "export"
    check_not_input(output, options.ckpt_path)
    for path in export(load_model(options.ckpt_path), output):
        print(f"Wrote {path}")
