"""Checks that a zip file's entries can be unpacked in bounded memory."""

from collections.abc import Iterable
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipInfo


def check_compression(entries: Iterable[ZipInfo]) -> None:
    """Refuse bzip2 and LZMA, with which `zipfile` does not hold its memory to an entry's stated size."""
    for entry in entries:
        if entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise BadZipFile(f"{entry.filename} is compressed with another method than deflate")
