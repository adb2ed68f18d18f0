"""Finding and starting Intel's current GPU driver, which `.ci/arc-driver` unpacks without installing it."""

import os
from dataclasses import dataclass
from pathlib import Path

from host_os import cache_folder
from sycl_backend import Error

_LIBRARY_FOLDER = "usr/lib/x86_64-linux-gnu"


@dataclass(frozen=True)
class Driver:
    """A driver that is unpacked under `root`, together with the C library that it needs."""

    root: Path

    @property
    def vendors(self) -> Path:
        """The value of OCL_ICD_VENDORS that makes this the only GPU driver."""
        return self.root / "vendors"

    def loader_command(self, *libraries: Path) -> list[str]:
        """Return the start of a command that runs a program with the driver's C library.

        The loader searches the folders in `libraries` first, then the driver's, and then the system's.
        """
        driver_libraries = self.root / _LIBRARY_FOLDER
        folders = (*libraries, driver_libraries, Path("/", _LIBRARY_FOLDER))
        return [str(driver_libraries / "ld-linux-x86-64.so.2"), "--library-path", os.pathsep.join(map(str, folders))]

    @property
    def ocloc(self) -> list[str]:
        """The command that starts the driver's offline compiler."""
        # The file's name ends in a version number.
        paths = sorted(self.root.glob("usr/bin/ocloc*"))
        if not paths:
            raise Error(f"the driver in {self.root} has no ocloc; delete that folder and run .ci/arc-driver")
        return [*self.loader_command(), str(paths[0])]


def find_driver() -> Driver:
    """Return the driver in $SYCLAMA_ARC_DRIVER, or by default in syclama's cache folder."""
    root = Path(os.environ.get("SYCLAMA_ARC_DRIVER") or cache_folder() / "arc-driver")
    driver = Driver(root.absolute())
    if not (driver.vendors / "intel.icd").is_file():
        raise Error(f"Intel's current GPU driver is not in {driver.root}; run .ci/arc-driver in the clone to unpack it")
    return driver
