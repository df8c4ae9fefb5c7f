"""Runs before a frozen program's own code. A GPU is driven by `sys.executable`, which is now that program."""

import sys
from pathlib import Path

if sys.argv[1:2] == ["-P"] and Path(sys.argv[-1]).match("ovenbird/backends/gpu/driver.py"):
    from ovenbird.backends.gpu.driver import main

    main()
    sys.exit()
