"""Hides from Python what Wine 8 only pretends to have, so that libraries do without it."""

import _socket
import _winapi
import errno
import os

del _winapi.CopyFile2
del _socket.TCP_KEEPIDLE, _socket.TCP_KEEPINTVL, _socket.TCP_KEEPCNT


def refuse_link(*_, **__):
    """As Windows does for an ordinary user. Wine would report success, and make nothing."""
    raise OSError(errno.EINVAL, "A required privilege is not held by the client")


os.symlink = refuse_link
