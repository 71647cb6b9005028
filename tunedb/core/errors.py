"""The errors that tunedb raises on purpose. Each message names the thing, the value and the way out."""


class TunedbError(RuntimeError):
    """A job or a check failed. The command line exits with 1."""


class UsageError(TunedbError, ValueError):
    """The call itself is wrong. The command line exits with 2."""


class DatabaseError(TunedbError):
    """A database file cannot be read or written."""


class LockedError(DatabaseError):
    """Another process holds a database's lock, so a later attempt may succeed."""


class MissError(TunedbError):
    """A problem is not tuned, and `on_miss` is `"error"`."""
