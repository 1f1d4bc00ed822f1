"""The precision that a fit gets unless the user names one."""

import subprocess
from typing import Any

import torch
from lightning.pytorch.accelerators import CUDAAccelerator


def default_precision(accelerator: Any) -> str:
    """Mixed precision on a CUDA GPU, and float32 elsewhere."""
    if accelerator not in ("auto", "gpu", "cuda") or not CUDAAccelerator.is_available():
        return "32-true"
    return "bf16-mixed" if _has_bfloat16() else "16-mixed"


def _has_bfloat16() -> bool:
    """Asking torch would start CUDA, after which ``ddp_notebook`` could not fork."""
    if torch.cuda.is_initialized():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        return min(map(float, subprocess.check_output(query, text=True).split())) >= 8
    except (OSError, ValueError, subprocess.CalledProcessError):
        return False
