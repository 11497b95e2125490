"""The parts' files and their hashes."""

from verifier.verdict.structure import as_written, files_with_hashes

__all__ = ["as_written", "files_with_hashes"]
