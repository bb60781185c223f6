"""TIFF directories, which EXIF also is, copied byte for byte.

tifffile writes no EXIF directories, and Pillow changes the types of tags and garbles IPTC.
"""

import io
import struct
from typing import BinaryIO, Literal, NamedTuple

_ITEM_BYTES = dict(enumerate([1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4], start=1))
BYTE, LONG, UNDEFINED = 1, 4, 7
_SUBDIRECTORIES = {0: (34665, 34853), 34665: (40965,)}  # EXIF and GPS; interoperability


class Tag(NamedTuple):
    type: int
    items: int
    data: bytes


Directory = dict[int, "Tag | Directory"]


def byte_order(start: bytes) -> Literal["<", ">"]:
    return ">" if start.startswith(b"MM") else "<"


def number(data: bytes, order: str) -> int:
    return int.from_bytes(data, "big" if order == ">" else "little")


def read_tags(file: BinaryIO) -> Directory:
    """The first directory. Tags of unknown type, or that point outside the file, are left out."""
    size = file.seek(0, io.SEEK_END)

    def read(start: int, count: int) -> bytes:
        file.seek(min(start, size))
        return file.read(min(count, size))

    header = read(0, 16)
    order, big = byte_order(header), b"+" in header[2:4]
    counter, entry = (struct.Struct(order + f) for f in (("Q", "HHQ8s") if big else ("H", "HHI4s")))

    def directory(start: int, pointer: int) -> Directory:
        table = read(start + counter.size, number(read(start, counter.size), order) * entry.size)
        tags: Directory = {}
        for code, type, items, field in entry.iter_unpack(
            table[: len(table) // entry.size * entry.size]
        ):
            length = _ITEM_BYTES.get(type, 0) * items
            if code in _SUBDIRECTORIES.get(pointer, ()):
                tags[code] = directory(number(field[: length or None], order), code)
            elif 0 < length <= len(field):
                tags[code] = Tag(type, items, field[:length])
            elif 0 < length <= size - number(field, order):
                tags[code] = Tag(type, items, read(number(field, order), length))
        return tags

    return directory(number(header[8:16] if big else header[4:8], order), 0)


def write_tags(file: BinaryIO, tags: Directory, order: str) -> None:
    """Appends `tags` to a TIFF file, or to an empty one, as its first and only directory."""

    def append(data: bytes) -> bytes:
        end = max(8, file.seek(0, io.SEEK_END))
        start = file.seek(end + end % 2)
        file.write(data)
        return struct.pack(order + "I", start)

    def directory(tags: Directory) -> bytes:
        table = struct.pack(order + "H", len(tags))
        for code, tag in sorted(tags.items()):
            type, items, data = tag if isinstance(tag, Tag) else (LONG, 1, directory(tag))
            field = data if len(data) <= 4 else append(data)
            table += struct.pack(order + "HHI4s", code, type, items, field)
        return append(table + bytes(4))

    first = directory(tags)
    file.seek(0)
    file.write((b"MM\0*" if order == ">" else b"II*\0") + first)
