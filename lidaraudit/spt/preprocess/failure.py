"""The exception that carries one of SPT's failures out of a step."""

from lidaraudit.results.partition import PreprocessingCause, PreprocessingFailure

SEGMENTATION_FAULT = "Segmentation fault"


class PreprocessingError(Exception):
    """SPT would stop here."""

    def __init__(
        self, step: str, raises: str, cause: PreprocessingCause, level: int | None = None, count: int | None = None
    ) -> None:
        super().__init__(raises)
        self.failure = PreprocessingFailure(step, raises, cause, level, count)
