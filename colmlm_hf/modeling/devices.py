"""Choosing a device, and a precision that it is fast at."""

import torch

from colmlm_hf.errors import CoLMLMError


def choose_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, there in present.items() if there)
    if not present.get(name.partition(":")[0]):
        choices = ", ".join(kind for kind, there in present.items() if there)
        raise CoLMLMError(f"There is no device {name!r} on this machine. Choose auto or one of: {choices}.")
    return torch.device(name)


def choose_dtype(dtype: str | torch.dtype, device: torch.device) -> torch.dtype:
    """For "auto", bf16 only where it is faster than fp32: emulated, it is several times slower."""
    if isinstance(dtype, torch.dtype):
        return dtype
    if dtype in ("float32", "bfloat16", "float16"):
        return getattr(torch, dtype)
    if dtype != "auto":
        raise CoLMLMError(f"There is no dtype {dtype!r}. Choose auto, float32, bfloat16 or float16.")
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        # Without AMX, Intel's bf16 instructions multiply matrices more slowly than its fp32 ones.
        cpu = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        native = bool(cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "Intel" not in cpu.get("cpu_name", "")))
    return torch.bfloat16 if native else torch.float32
