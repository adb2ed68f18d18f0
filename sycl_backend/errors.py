"""The exception that every mistake a user can make derives from, and the kinds that callers tell apart."""


class Error(Exception):
    """A problem that the user can put right. Its message is one line: what was found, what was needed, what to do."""


class OutOfMemory(Error):
    """Memory ran out. That may pass, so it says nothing about a kernel."""


class DeviceFault(Error):
    """The device was reset or lost, and what it holds can no longer be trusted."""
