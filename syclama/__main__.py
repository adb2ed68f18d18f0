import sys

from syclama.cli import main

sys.exit(main())
