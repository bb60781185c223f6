"""What ties a compiled module to its sources. setup.py runs this file, so it imports no torch."""

import hashlib
from pathlib import Path


def source_digest(csrc: Path, with_cuda: bool) -> str:
    """Changes with any source that such a build compiles."""
    digest = hashlib.sha256()
    suffixes = (".h", ".cpp", ".cuh", ".cu") if with_cuda else (".h", ".cpp")
    for path in sorted(csrc.rglob("[!.]*")):  # editors hide their own files behind a dot
        if path.suffix in suffixes:
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()
