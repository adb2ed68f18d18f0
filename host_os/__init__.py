"""All that depends on the operating system. Its two halves offer the same names, and import nothing else of ours."""

import os
import sys
from pathlib import Path

if sys.platform == "win32":
    from host_os.windows import *
else:
    from host_os.linux import *

HUGE_PAGE = 2 << 20


def cache_folder() -> Path:
    named = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # The XDG specification says to ignore a relative path.
    return (named if named.is_absolute() else usual_caches()) / "syclama"
