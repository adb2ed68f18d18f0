"""Intel's current GPU driver, as `.ci/arc-driver` unpacks it."""

import os
from dataclasses import dataclass
from pathlib import Path

from host_os import cache_folder
from sycl_backend import Error

_LIBRARIES = "usr/lib/x86_64-linux-gnu"


@dataclass(frozen=True)
class Driver:
    root: Path

    @property
    def vendors(self) -> Path:
        """The value of OCL_ICD_VENDORS that makes it the only GPU driver."""
        return self.root / "vendors"

    def prefix(self, *libraries: Path) -> list[str]:
        """Runs the program that follows on the driver's own C library. `libraries` are folders to search first."""
        own = self.root / _LIBRARIES
        folders = (*libraries, own, Path("/", _LIBRARIES))
        return [str(own / "ld-linux-x86-64.so.2"), "--library-path", os.pathsep.join(map(str, folders))]

    @property
    def ocloc(self) -> list[str]:
        """The command that starts its compiler, whose file name ends in a version."""
        for path in sorted(self.root.glob("usr/bin/ocloc*")):
            return [*self.prefix(), str(path)]
        raise Error(f"the driver in {self.root} has no ocloc; delete that folder and run .ci/arc-driver")


def find_driver() -> Driver:
    driver = Driver(Path(os.environ.get("SYCLAMA_ARC_DRIVER") or cache_folder() / "arc-driver").absolute())
    if not (driver.vendors / "intel.icd").is_file():
        raise Error(f"Intel's current GPU driver is not in {driver.root}; run .ci/arc-driver in the clone to unpack it")
    return driver
