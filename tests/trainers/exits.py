"""Taking the frameworks' modules apart at exit would cost more than most of these tests do."""

import atexit
import os
import sys
import traceback


def run_and_exit(code):
    """As `python -c` does, up to and including the exit handlers."""
    status = 0
    try:
        exec(code, {"__name__": "__main__"})
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
