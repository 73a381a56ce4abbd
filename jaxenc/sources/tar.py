"""The files in a tar archive.

The standard library's reader takes an archive cut at a header for a whole one, remembers every member,
and spends longer on a header than Pillow does on a tenth of a picture. Hence this one.
"""

import posixpath
import re
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from jaxenc import text
from jaxenc.errors import UnitError
from jaxenc.sources.sample import MAX_MEMBER_BYTES

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_MAX_PADDING = 2048 + 2  # Blocks of zeros after an archive. More are a hole that a download left.
_MAX_HEADER = 1 << 20
_TELLING = re.compile(rb"path=|size=|GNU\.sparse")
_FILES, _HARD_LINK, _SOFT_LINK, _SPARSE = b"0\x007", ord("1"), ord("2"), ord("S")


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    data: bytes = b""
    link: str | None = None
    """The name of the member that holds this one's bytes."""
    problem: str | None = None


def members(stream: IO[bytes], *, with_data: bool = True, seekable: bool = False) -> Iterator[Member]:
    """Files and links, through archives joined end to end. Raises UnitError for a cut or damaged one."""
    offset = zeros = 0
    extended: dict[bytes, bytes] = {}
    while header := stream.read(_BLOCK):
        offset += _BLOCK
        if header == _ZEROS or (zeros and not any(header)):
            zeros += 1
            if zeros > _MAX_PADDING:
                raise UnitError(f"the tar is damaged: nothing but zeros from byte {offset - zeros * _BLOCK}")
            continue
        size = _checked_size(header, offset - _BLOCK, after_hole=zeros == 1)
        zeros, kind = 0, header[156]
        if kind in b"xXgLK":
            if size > _MAX_HEADER:
                raise UnitError(f"the tar is damaged: a header of {size} bytes at byte {offset}")
            extended |= _extension(kind, _read(stream, size), offset)
            offset += size + -size % _BLOCK
            continue
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        if extended:
            name = extended.get(b"GNU.sparse.name") or extended.get(b"path", name)
            size = int(extended.get(b"size", size))
        member = _describe(header, _name(name), offset, size, extended)
        size = 0 if kind in b"123456" else size
        if member and with_data and not member.problem:
            member = member._replace(data=_read(stream, size))
        else:
            _skip(stream, size + -size % _BLOCK, seekable)
        offset, extended = offset + size + -size % _BLOCK, {}
        if member:
            yield member
    if not zeros:
        raise UnitError("the tar is cut short: its end marker is missing" if offset else "the file is empty")


def _describe(header: bytes, name: str, offset: int, size: int, pax: dict[bytes, bytes]) -> Member | None:
    kind = header[156]
    if kind == _SPARSE or (pax and any(key.startswith(b"GNU.sparse") for key in pax)):
        return Member(name, offset, size, problem="is a sparse tar member; pack it without --sparse")
    if kind in _FILES and not name.endswith("/"):
        if size > MAX_MEMBER_BYTES:
            return Member(name, offset, size, problem=f"is over the limit of {MAX_MEMBER_BYTES:,} bytes")
        return Member(name, offset, size)
    if kind in (_HARD_LINK, _SOFT_LINK):
        target = _name(pax.get(b"linkpath") or header[157:257].partition(b"\0")[0])
        start = posixpath.dirname(name) if kind == _SOFT_LINK else ""
        link = posixpath.normpath(posixpath.join(start, target))
        return Member(name, offset, 0, link=link, problem=f"is a link to {link}, which can't be followed")
    return None


def _checked_size(header: bytes, offset: int, *, after_hole: bool) -> int:
    try:
        if len(header) == _BLOCK and not after_hole:
            # Adler-32's low half is 1 + the bytes' sum, modulo 65521. The sum counts its own field as spaces.
            total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[148:156]) + 8 * ord(" ")
            if (total - int(header[148:156].strip(b" \0"), 8)) % 65521 == 0:
                if header[124] == 0x80:
                    return int.from_bytes(header[125:136])
                return abs(int(header[124:136].strip(b" \0") or b"0", 8))
    except ValueError:
        pass
    if not offset and header[257:262] != b"ustar":
        raise UnitError(f"this isn't a tar file: it starts with {header[:24]!r}")
    raise UnitError(f"the tar is {'cut short' if len(header) < _BLOCK else 'damaged'} at byte {offset}")


def _extension(kind: int, data: bytes, offset: int) -> dict[bytes, bytes]:
    """What a GNU long name or a PAX header says of the next member."""
    if kind in b"LK":
        return {b"path" if kind == ord("L") else b"linkpath": data.rstrip(b"\0")}
    values: dict[bytes, bytes] = {}
    if not _TELLING.search(data):  # Many writers put one before every member, just for its time.
        return values
    while kind != ord("g") and data.strip(b"\0"):
        digits = data.partition(b" ")[0]
        if not digits.isdigit() or int(digits) <= len(digits):
            raise UnitError(f"the tar is damaged at byte {offset}")
        key, _, values[key] = data[len(digits) + 1 : int(digits) - 1].partition(b"=")
        data = data[int(digits) :]
    return values


def _name(raw: bytes) -> str:
    name = raw.decode() if raw.isascii() else text.from_file_name(raw.decode(errors="surrogateescape"))
    while name.startswith("./"):
        name = name[2:]
    return name


def _read(stream: IO[bytes], size: int) -> bytes:
    data, padding = stream.read(size), -size % _BLOCK
    if len(data) < size or len(stream.read(padding)) < padding:
        raise UnitError("the tar is cut short inside a member")
    return data


def _skip(stream: IO[bytes], size: int, seekable: bool) -> None:
    if seekable and size:
        stream.seek(size - 1, 1)  # The last byte is read, since seeking past the end raises nothing.
        size = 1
    while size:
        passed = len(stream.read(min(size, 1 << 20)))
        if not passed:
            raise UnitError("the tar is cut short inside a member")
        size -= passed
