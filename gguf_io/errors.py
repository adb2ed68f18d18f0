"""Defines the errors that this package raises."""


class FileError(Exception):
    """A file or repository cannot be used. The message is one line that names the file and the fault."""

    def __init__(self, message: str) -> None:
        # Messages quote names from untrusted files, which may hold line breaks and terminal escapes.
        super().__init__("".join(char if char.isprintable() else " " for char in message))


class UnsupportedFileError(FileError):
    """The file may well be sound, but it uses a version or a type that we do not know."""
