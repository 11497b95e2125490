"""The `verify` command. Nothing heavy is imported until the arguments are known to be good."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnx_seam.cli.exit_status import INCONCLUSIVE, PARTS_AT_FAULT, run_command
from onnx_seam.cli.flags import add_flags, new_parser, parse
from verifier.options import VERIFY

_EPILOG = """\
exit status:
  0  the parts match
  1  the parts are at fault: a mismatch, or a part is missing, will not load or will not run
  2  an error in the arguments or the setup
  3  inconclusive: nothing was found wrong, but this run cannot show that the parts are right"""
_OUTCOMES = {
    "exact": (0, "bold green"),
    "pass": (0, "bold green"),
    "fail": (PARTS_AT_FAULT, "bold red"),
    "inconclusive": (INCONCLUSIVE, "bold yellow"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, or the process's own, and return the exit status."""
    options = parse(verify_parser(), sys.argv[1:] if argv is None else argv)
    verbosity = options.pop("verbose", 0)
    return run_command(lambda: _verify(**options), owns_process=argv is None, verbosity=verbosity)


def _verify(json: bool = False, **options: Any) -> int:
    """Verify, print the summary or the JSON report, and return the exit status."""
    from onnx_seam.cli.terminal import print_line, print_warnings, show_progress
    from onnx_seam.util.processes import stdout_to_stderr
    from verifier.api.verify import verify
    from verifier.report.files import report_json
    from verifier.report.summary import summary

    options.setdefault("report", Path("reports", Path(options["source"]).stem.lstrip(".") or "model"))
    # A backend may print, in Python or in native code.
    with stdout_to_stderr(), contextlib.redirect_stdout(sys.stderr), show_progress():
        result = verify(**options)
    status, style = _OUTCOMES[result.verdict]
    print_warnings(result.warnings)
    if json:
        print(report_json(result), end="")
    else:
        headline, *rest = summary(result).split("\n")
        print_line(headline, style)
        print(*rest, sep="\n")
    return status


def verify_parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "verify", "SOURCE PARTS", "Run a model and its parts, and compare every boundary and output.", _EPILOG
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", help="the whole model")
    add("parts", metavar="PARTS", help="a folder of parts, or one .onnx file")
    add("--json", action="store_true", help="print report.json instead of the summary")
    add_flags(parser, VERIFY)
    return parser
