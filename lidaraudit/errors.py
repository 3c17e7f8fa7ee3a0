"""The errors that users see as one line, with no traceback."""


class AuditError(Exception):
    """The tool cannot do its job: bad usage, a bad config or no input. Exit status 2."""


class UnreadableError(Exception):
    """One data file is damaged. It becomes a finding, and the run goes on.

    The message gives the cause alone, since the finding carries the path.
    """
