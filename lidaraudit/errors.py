"""The exit statuses and exceptions, and how to tell a fault of the data from a fault of the machine."""

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

# Only Python itself raises MemoryError. These are the words of torch, C++, the threads and the library loader.
_NO_MEMORY = (
    "DefaultCPUAllocator",
    "bad_alloc",
    "can't start new thread",
    "failed to map segment",
    "cannot allocate memory",
)
# Most faults of a GPU are a plain RuntimeError, as a cloud's are, so only the words tell them apart.
_DEVICE_ERRORS = ("OutOfMemoryError", "AcceleratorError", "CudaError", "DeferredCudaCallError")
_DEVICE_WORDS = re.compile(
    r"\b(CUDA|HIP) (error|driver|kernel|runtime|out of memory|unknown error|initialization)|No CUDA GPUs"
    r"|\b(cu|hip)(BLAS|DNN|SOLVER|SPARSE|RAND|FFT)([ _]|Lt)|NVIDIA driver|NVML|nvrtc|cudaError|cudaGetDeviceCount"
    r"|CUDACachingAllocator|device-side assert|no kernel image|busy or unavailable"
    # An operation that the CPU has and the GPU lacks, or a tensor that we left on the wrong one.
    r"""|_cuda["'] not implemented|from the 'CUDA' backend|on the same device|convert cuda:\d+ device""",
    re.IGNORECASE,
)


class Status(IntEnum):
    """The exit status."""

    PASSED = 0
    FAILED = 1
    ERROR = 2
    """The job could not be done, or its verdict is incomplete."""
    INTERRUPTED = 130


class AuditError(Exception):
    """The tool cannot do its job: bad usage, a bad config or no input. Exit status 2."""


class UserCodeError(AuditError):
    """The user's own code raised, crashed or hung."""

    def __init__(self, message: str, cause: str, trace: Sequence[str]) -> None:
        super().__init__(message)
        self.cause = cause
        """The exception, or how the process ended."""
        self.trace = trace
        """One line for each frame of their traceback, with the innermost last."""


class UnreadableError(Exception):
    """One data file is damaged. It becomes a finding, and the run goes on.

    The message gives the cause alone, since the finding carries the path.
    """


class DeviceError(Exception):
    """The GPU cannot do the job, though the CPU may. The message gives the cause alone.

    It is not an `AuditError`, since code that goes on after one of those must not go on after this.
    """


class StepError(Exception):
    """SPT would raise at this step of a chain. The message starts with the type of its exception."""

    def __init__(self, message: str, level: int | None = None, key: str = "", *, missing: bool = False) -> None:
        super().__init__(message)
        self.level, self.key, self.missing = level, key, missing


def device_fault(error: BaseException) -> str:
    """The cause in one line when the GPU is at fault, and otherwise an empty string."""
    if isinstance(error, DeviceError):
        return str(error)
    if isinstance(error, AuditError) or is_out_of_memory(error):
        return ""
    words_match = isinstance(error, RuntimeError | TypeError) and _DEVICE_WORDS.search(str(error))
    if words_match or type(error).__name__ in _DEVICE_ERRORS:
        return first_sentence(error)
    return device_fault(error.__cause__) if error.__cause__ else ""


def unusable_device(name: str, cause: str) -> AuditError:
    """The error for a GPU that the user asked for by name, so that the CPU must not take over."""
    return AuditError(f"The device {name} could not be used: {cause}. Use --device cpu.")


def first_sentence(error: BaseException) -> str:
    """The first sentence of the message, without the advice on debugging that torch adds."""
    return re.split(r"\.\s|\n", str(error).strip())[0].rstrip(". ") or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host's memory ran out. A full GPU is a `device_fault`."""
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    words_match = any(words in f"{type(error).__name__}: {error}" for words in _NO_MEMORY)
    return words_match or (error.__cause__ is not None and is_out_of_memory(error.__cause__))  # scipy rewords it


@contextmanager
def blaming_the_file() -> Iterator[None]:
    """Turn an unexpected exception into `UnreadableError`, so that an odd file neither ends the run nor passes."""
    try:
        yield
    except (UnreadableError, AuditError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise UnreadableError(f"its content could not be checked ({type(error).__name__}: {error})") from error
