"""The floating-point precision that a fit's Trainer gets unless the user names one."""

import subprocess

import torch
from lightning.pytorch.accelerators import Accelerator, CUDAAccelerator

#: NVIDIA's GPUs compute in bfloat16 from this compute capability on.
_MIN_BFLOAT16_CAPABILITY = 8


def default_precision(accelerator: str | Accelerator) -> str:
    """Return Lightning's name for mixed precision on a CUDA GPU, and for float32 elsewhere.

    The mixed precision is bfloat16 if the GPUs have it, and otherwise float16.
    """
    if accelerator not in ("auto", "gpu", "cuda") or not CUDAAccelerator.is_available():
        return "32-true"
    if _gpu_has_bfloat16():
        return "bf16-mixed"
    return "16-mixed"


def _gpu_has_bfloat16() -> bool:
    """Return whether the GPUs support bfloat16, without starting CUDA.

    Asking torch would start it, after which the strategy ``ddp_notebook`` could not fork. So
    ``nvidia-smi`` is asked, unless CUDA has started already. If it gives no answer, this is False.
    """
    if torch.cuda.is_initialized():
        return torch.cuda.is_bf16_supported(including_emulation=False)

    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(query, text=True)
        lowest_capability = min(float(capability) for capability in output.split())
    except (OSError, ValueError, subprocess.CalledProcessError):
        return False
    return lowest_capability >= _MIN_BFLOAT16_CAPABILITY
