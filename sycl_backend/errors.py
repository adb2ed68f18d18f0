"""The exception that every mistake a user can make derives from."""


class Error(Exception):
    """A problem that the user can put right. Its message is one line: what was found, what was needed, what to do."""
