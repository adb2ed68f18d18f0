"""The base class of every error that is shown to the user as one line, and the kinds that callers tell apart."""


class Error(Exception):
    """A problem that the user can put right. Its message is one line: what was found, what was needed, what to do."""


class OutOfMemory(Error):
    """Memory ran out. That may be temporary, so the tuner does not hold it against a kernel."""


class DeviceFault(Error):
    """The device was reset or lost, and its memory can no longer be trusted."""
