"""Writes to the process's stderr, whatever the script does to logging or to `sys.stderr`."""

import logging
import sys


class _Console(logging.Logger):
    def isEnabledFor(self, level: int) -> bool:
        return True


log = _Console("nantrace")
log.addHandler(logging.StreamHandler(sys.stderr))
