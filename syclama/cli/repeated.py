"""What a flag does when it is given twice. For a setting the last value counts, but no input may get lost."""

import argparse
import os
from typing import Any


class Once(argparse.Action):
    """Stores a value that must not replace another, such as a model, a prompt or a file."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if getattr(namespace, self.dest, None) not in (None, values):
            # The message leaves the values out, since they may be long or secret.
            raise argparse.ArgumentError(self, "it is given twice, and only one value can be used")
        setattr(namespace, self.dest, values)


class OnceToEnvironment(Once):
    """Also sets the variable that `dest` names, for Hugging Face's library, which is imported later."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        super().__call__(parser, namespace, values, option_string)
        os.environ[self.dest] = values or "1"


class Merged(argparse.Action):
    """Adds the keys of a JSON object to those that came before, as llama.cpp does."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | values)
