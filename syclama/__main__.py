"""`python -m syclama` is the `syclama` command."""

import sys

from syclama.cli import main

sys.exit(main())
