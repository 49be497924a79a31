"""Process-wide settings that make a worker fast and exact, and the state of its device."""

import ctypes
import os
import platform
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

from trojscan.base.errors import TrojscanError, describe

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# "An illegal memory access" is not among these: it breaks the device for the rest of the process.
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc|_ALLOC(ATION)?_FAILED")
_thread_pools = cache(ThreadpoolController)


class _SharedSetting:
    """A process-wide setting that the first thread to enter applies and the last to leave undoes."""

    def __init__(self, setting: Callable[[], AbstractContextManager[object]]) -> None:
        self._setting, self._applied = setting, ExitStack()
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._applied.enter_context(self._setting())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._applied.close()


@contextmanager
def _without_tf32() -> Iterator[None]:
    backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


# By default a GPU runs float32 convolutions with 10 of their 23 bits.
FULL_FLOAT32 = _SharedSetting(_without_tf32)
_ONE_BLAS_THREAD = _SharedSetting(lambda: _thread_pools().limit(limits=1, user_api="blas"))


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and faulting them in again can double the cost of a pass."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def prepare_thread() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # arithmetic on denormal numbers is many times slower


def prepare_process() -> None:
    keep_freed_memory()
    prepare_thread()


@contextmanager
def single_threaded() -> Iterator[None]:
    """Sums come out differently on several threads. A `Classifier` uses more cores by running whole batches at once."""
    threads = torch.get_num_threads()
    prepare_thread()
    try:
        with _ONE_BLAS_THREAD:
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host or the device ran out. torch reports most such failures as a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    )


def _failure_of(device: str | torch.device) -> Exception | None:
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        return error
    return None


def device_is_broken(device: str | torch.device) -> bool:
    """After an illegal access or a failed assertion in a kernel, every later call fails until the process ends."""
    failure = _failure_of(device)
    return failure is not None and not is_out_of_memory(failure)


def require_gpu() -> None:
    """Runs a kernel, since a card can be visible and still be too old for this torch."""
    if torch.version.cuda is None and torch.version.hip is None:
        raise TrojscanError(
            f"the GPU cannot be used: torch {torch.__version__} was built without CUDA; install one with it"
        )
    if failure := _failure_of("cuda"):
        raise TrojscanError(
            f"the GPU cannot be used by torch {torch.__version__}, which needs a driver for CUDA {torch.version.cuda} "
            f"({describe(failure)})"
        )


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, a copy to a GPU does not wait for the work that is queued there."""
    if device.type == "cuda" and values.is_cpu:
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
