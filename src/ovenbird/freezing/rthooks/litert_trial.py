"""Runs before a frozen program's own code. A bundle is tried out by `sys.executable`, which is now that program."""

import sys

if sys.argv[1:4] == ["-P", "-m", "ovenbird.litert.backend.trial"]:
    from ovenbird.litert.backend.trial import main

    main(sys.argv[4])
    sys.exit()
