"""What the hardware is good at. Decided from its features, never from a timing, so that runs repeat exactly."""

import torch


def _avx512_with(feature: str) -> bool:
    """Whether the processor has a feature, and PyTorch uses its AVX-512, which `ATEN_CPU_CAPABILITY` may forbid."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(torch.cpu.get_capabilities().get(feature))


def is_accelerator(device: torch.device) -> bool:
    """Whether work is queued for the device, so that a pass must be large, and reading any result makes it wait."""
    return device.type != "cpu"


def is_out_of_memory(error: Exception) -> bool:
    """MPS says so in a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or str(error).startswith("MPS backend out of memory")


def has_float64(device: torch.device) -> bool:
    """MPS has none."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def has_fp16(device: torch.device) -> bool:
    """Whether the device has tensor cores for fp16."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 arithmetic is native, and so faster than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and (_avx512_with("avx512_bf16") or has_matrix_unit())


def has_matrix_unit() -> bool:
    """Whether bf16 products are so fast (AMX) that passes over memory cost more than the products which they save."""
    return _avx512_with("amx_bf16")


def has_slow_matmul() -> bool:
    """Whether float32 matrix products run far below convolutions: MKL does not use AVX-512 on AMD processors."""
    return torch.backends.mkl.is_available() and _avx512_with("sse4a")


def keep_freed_memory() -> None:
    """Stop glibc from handing activations back to the system after each batch, only to fault them in again.

    Freeing one large block raises its thresholds for mmap and trim to that size, up to 32 MiB: see mallopt(3).
    """
    torch.empty(31 << 20, dtype=torch.uint8)
