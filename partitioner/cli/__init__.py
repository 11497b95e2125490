"""The `partition` command. Nothing heavy is imported until the arguments are known to be good."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from partitioner.cli import arguments
from partitioner.cli.flags import parse
from partitioner.cli.shell import guarded


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    command = words.pop(0) if words[:1] in (["inspect"], ["extract"], ["merge"]) else "split"
    options = parse(arguments.PARSERS[command](), words)

    if argv is None:
        # Splitting does no linear algebra, and idle BLAS threads would spin while files are hashed.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    def work() -> int:
        from partitioner.cli import commands

        getattr(commands, command)(**options)
        return 0

    return guarded(work, owns_process=argv is None)
