"""The errors that users see as one line, with no traceback."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

# Only Python itself raises MemoryError. These are the words of torch, C++, the threads and the library loader.
_NO_MEMORY = (
    "DefaultCPUAllocator",
    "OutOfMemoryError",
    "bad_alloc",
    "can't start new thread",
    "failed to map segment",
    "cannot allocate memory",
)


class AuditError(Exception):
    """The tool cannot do its job: bad usage, a bad config or no input. Exit status 2."""


class UnreadableError(Exception):
    """One data file is damaged. It becomes a finding, and the run goes on.

    The message gives the cause alone, since the finding carries the path.
    """


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    worded = any(words in f"{type(error).__name__}: {error}" for words in _NO_MEMORY)
    return worded or (error.__cause__ is not None and is_out_of_memory(error.__cause__))  # scipy rewords it


@contextmanager
def blaming_the_file() -> Iterator[None]:
    """Content that nobody foresaw must not end the run, and must not pass."""
    try:
        yield
    except (UnreadableError, AuditError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise UnreadableError(f"its content could not be checked ({type(error).__name__}: {error})") from error
