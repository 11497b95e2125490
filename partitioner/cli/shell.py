"""What both commands share: exit statuses, and one message for any error."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable

from partitioner.cli.streams import safe_streams
from partitioner.cli.supervising import Crash, supervised
from partitioner.common.errors import SeamError, printable

PARTS_AT_FAULT = 1
CANNOT = 2
INTERRUPTED = 130
_BROKEN_PIPE = 141


def guarded(work: Callable[[], int], owns_process: bool) -> int:
    """Run a command. Whatever goes wrong, the user gets one message, and never status 1 by accident."""
    if owns_process:
        # A large graph is millions of small objects that stay alive, so collecting often only costs time.
        gc.set_threshold(100_000, 20, 100)
        sys.setswitchinterval(0.001)  # the threads that copy and hash need the interpreter often, and briefly
    can_fork = owns_process and sys.platform == "linux"  # elsewhere, fork is missing or unsafe
    with safe_streams() as output:
        status = _explained(lambda: supervised(work) if can_fork else work())
        output.flush()
        if owns_process:
            gc.freeze()  # or Python would go through them all once more as it ends
        if output.failure is None or status in (CANNOT, INTERRUPTED):
            return status
        if isinstance(output.failure, BrokenPipeError):  # the reader has seen enough, as `head` does
            return _BROKEN_PIPE
        _print_error(
            SeamError(
                f"cannot print to standard output: {output.failure.strerror}",
                f"Send it elsewhere, such as to {os.devnull}. Any files were written all the same.",
            )
        )
        return CANNOT


def _explained(work: Callable[[], int]) -> int:
    try:
        return work()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
    except Crash as crash:
        _print_error(crash)
        return PARTS_AT_FAULT if crash.is_a_parts_fault else CANNOT
    except Exception as error:
        if os.environ.get("ONNX_SEAM_DEBUG"):
            import traceback

            traceback.print_exc()
        if isinstance(error, MemoryError):
            error = SeamError("out of memory", "Use smaller sizes (--shape, --dim), or a larger machine.")
        elif not isinstance(error, SeamError):
            remedy = "If the input is sound, please report this. ONNX_SEAM_DEBUG=1 shows where it happened."
            error = SeamError(f"unexpected {type(error).__name__}: {error}", remedy)
        _print_error(error)
        return CANNOT


def _print_error(error: SeamError) -> None:
    print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
