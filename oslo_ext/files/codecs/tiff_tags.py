"""TIFF directories, which EXIF also is, copied byte for byte.

tifffile writes no EXIF directories, and Pillow changes the types of tags and garbles IPTC.
"""

import io
import struct
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

_ITEM_BYTES = dict(enumerate([1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4], start=1))
BYTE, ASCII, LONG, UNDEFINED = 1, 2, 4, 7
_STRIPS, _EXIF, _MAKERS_NOTES = 273, 34665, 37500
# Most makers' notes hold offsets from the start of the file, and so cannot move. These can.
_MOVABLE_NOTES = (b"Nikon\0\2", b"FUJIFILM", b"OLYMPUS\0", b"OM SYSTEM", b"Apple iOS", b"PENTAX ")
_FAR = 2**16  # bytes
_SUBDIRECTORIES = {0: (_EXIF, 34853), _EXIF: (40965,)}  # EXIF and GPS; interoperability


class Tag(NamedTuple):
    type: int
    items: int
    data: bytes
    start: int = 0  # where the data must stay, if it cannot move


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
                data = read(offset := number(field, order), length)
                fixed = (
                    code == _MAKERS_NOTES and offset >= 8 and not data.startswith(_MOVABLE_NOTES)
                )
                tags[code] = Tag(type, items, data, offset if fixed else 0)
        return tags

    return directory(number(header[8:16] if big else header[4:8], order), 0)


def _fixed_notes(tags: Directory) -> Tag | None:
    exif = tags.get(_EXIF)
    notes = exif.get(_MAKERS_NOTES) if isinstance(exif, dict) else None
    return notes if isinstance(notes, Tag) and notes.start else None


def drop_far_notes(tags: Directory) -> bool:
    """Removes maker's notes that cannot move and lie far into the file, since a new file would
    need that much padding before them. True if it did."""
    notes, exif = _fixed_notes(tags), tags.get(_EXIF)
    return bool(notes and notes.start > _FAR and isinstance(exif, dict) and exif.pop(_MAKERS_NOTES))


def write_tags(file: BinaryIO, tags: Directory, order: str, image: Any = b"") -> None:
    """Writes a TIFF file of one directory. Its strips' offsets, if any, point into `image`."""

    def append(data: bytes) -> bytes:
        end = max(8, file.seek(0, io.SEEK_END))
        start = file.seek(end + end % 2)
        file.write(data)
        return struct.pack(order + "I", start)

    def directory(tags: Directory) -> bytes:
        table = struct.pack(order + "H", len(tags))
        for code, tag in sorted(tags.items()):
            type, items, data, start = tag if isinstance(tag, Tag) else Tag(LONG, 1, directory(tag))
            if start:
                data = struct.pack(order + "I", start)
            field = data if len(data) <= 4 else append(data)
            table += struct.pack(order + "HHI4s", code, type, items, field)
        return append(table + bytes(4))

    if notes := _fixed_notes(tags):
        file.seek(notes.start)
        file.write(notes.data)
    if isinstance(strips := tags.get(_STRIPS), Tag):
        offsets = np.frombuffer(strips.data, order + "u4") + number(append(image), order)
        tags = tags | {_STRIPS: strips._replace(data=offsets.astype(order + "u4").tobytes())}
    first = directory(tags)
    file.seek(0)
    file.write((b"MM\0*" if order == ">" else b"II*\0") + first)
