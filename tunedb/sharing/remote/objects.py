"""The format of an object: a gzipped JSON Lines export, which `zcat` and `tunedb import` read as it is.

It is a series of gzip members. The first holds the export's first line, and has the object's *index* as its comment.
Each *block* after it holds one op's declaration, some overrides or reverts, or batches of one op and one run. The last
holds the export's last line. The index gives each block's size, hash and keys, so a block can be fetched by itself.
"""

import hashlib
import json
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from io import StringIO
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from ...core.errors import UsageError
from ...core.records import Item
from ...formats import jsonl
from ...formats.foreign import Hints
from ...formats.input_file import FREE_EXPANSION, MAX_EXPANSION, MAX_LINE, InputFile
from ...store.codec import MALFORMED
from . import keys
from .place import Span

VERSION = 1
MAX_BYTES, MAX_TEXT = 128 << 20, 256 << 20  # of an object as it is stored, and unpacked

_GZIP_WITH_COMMENT = b"\x1f\x8b\x08\x10\x00\x00\x00\x00\x00\xff"
_GZIP = 31  # zlib's `wbits` for a gzip member
_START = re.compile(re.escape(_GZIP_WITH_COMMENT) + rb"tunedb object (\d{1,9}) (\d{1,9}) ([0-9a-f]{64}) ")

Kind = Literal["declaration", "decisions", "batches"]


class Unusable(Exception):
    """Says what is wrong with an object, in words that follow its name."""


def damaged(how: str) -> Unusable:
    return Unusable(f"is damaged: {how}. Delete it, and push again from a database that has its rows")


class Block(NamedTuple):
    kind: Kind
    op: str  # empty for reverts
    run: str  # the uid, for batches
    size: int
    text_size: int
    sha256: str
    joined_keys: str

    @property
    def keys(self) -> list[str]:
        return [self.joined_keys[at : at + keys.LENGTH] for at in range(0, len(self.joined_keys), keys.LENGTH)]


class Index(NamedTuple):
    folder: str
    replaces: Sequence[str]  # the hashes of the objects that a compaction made it from
    blocks: Sequence[Block]
    start: int  # of the first block

    @property
    def spans(self) -> list[Span]:
        return [*pairwise(accumulate((block.size for block in self.blocks), initial=self.start))]


Part = tuple[Block, bytes]


def _stored(line: str) -> bytes:
    """The body and the end of a gzip member, uncompressed, so that its length does not depend on zlib's version."""
    data = line.encode()
    return (
        struct.pack("<BHH", 1, len(data), len(data) ^ 0xFFFF) + data + struct.pack("<II", zlib.crc32(data), len(data))
    )


_AFTER_INDEX = b"\0" + _stored(jsonl.FIRST_LINE)
_END = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff" + _stored(jsonl.LAST_LINE)


def part_of(kind: Kind, op: str, run: str, text: str, item_keys: Iterable[str]) -> Part:
    plain = text.encode()
    packed = zlib.compress(plain, wbits=_GZIP)
    if len(plain) > MAX_EXPANSION // 2 * len(packed):  # a reader would take it for a bomb
        packer = zlib.compressobj(wbits=_GZIP, strategy=zlib.Z_HUFFMAN_ONLY)
        packed = packer.compress(plain) + packer.flush()
    digest = hashlib.sha256(packed).hexdigest()
    return Block(kind, op, run, len(packed), len(plain), digest, "".join(item_keys)), packed


def assembled(folder: str, replaces: Sequence[str], parts: Sequence[Part]) -> bytes:
    index = {"folder": folder, "replaces": replaces, "blocks": [block for block, _ in parts]}
    text = json.dumps(index, separators=(",", ":")).encode()
    start = f"tunedb object {VERSION} {len(text)} {hashlib.sha256(text).hexdigest()} ".encode()
    return b"".join([_GZIP_WITH_COMMENT, start, text, _AFTER_INDEX, *(packed for _, packed in parts), _END])


def index_end(first_bytes: bytes) -> int:
    """How many bytes `index_of` needs."""
    start = _start_of(first_bytes)
    return start.end() + int(start[2])


def index_of(head: bytes, folder: str, size: int) -> Index:
    """From the beginning of an object that lies in this folder, and has this size."""
    start, end = _start_of(head), index_end(head)
    text = head[start.end() : end]
    if hashlib.sha256(text).hexdigest().encode() != start[3]:
        raise damaged("its index is cut short, or does not match its hash")
    try:
        fields = json.loads(text)
        index = Index(fields["folder"], fields["replaces"], [*map(_block, fields["blocks"])], end + len(_AFTER_INDEX))
        if not isinstance(index.replaces, list) or {*map(type, [index.folder, *index.replaces])} != {str}:
            raise ValueError
    except MALFORMED:
        raise damaged("its index is malformed") from None
    expected = index.start + sum(block.size for block in index.blocks) + len(_END)
    if size != expected:
        raise damaged(f"it has {size:,} bytes, and should have {expected:,}")
    if index.folder != folder:
        raise Unusable(f"was written for the folder {index.folder:.100}. Move it there")
    text_size = sum(block.text_size for block in index.blocks)
    if text_size > min(MAX_TEXT, FREE_EXPANSION + MAX_EXPANSION * size):
        raise Unusable(f"would unpack to {text_size >> 20:,} MiB, which is over the limit for an object of its size")
    return index


def _start_of(head: bytes) -> re.Match[bytes]:
    start = _START.match(head)
    if start is None:
        raise Unusable("is damaged, or was not written by `tunedb push`. Delete it; `tunedb import` reads exports")
    if int(start[1]) != VERSION:
        raise Unusable(f"has format version {int(start[1])}, and this tunedb reads {VERSION}. Upgrade tunedb")
    return start


def _block(fields: list[object]) -> Block:
    block = Block._make(fields)
    is_typed = [*map(type, block)] == [str, str, str, int, int, str, str]
    if not is_typed or block.kind not in get_args(Kind) or min(block.size, block.text_size) < 1:
        raise ValueError
    return block


def items_in(parts: Sequence[Part]) -> list[Item]:
    """Of some of one object's blocks, with their ops' declarations first. None is given unless all can be read."""
    source = _Text(parts)
    try:
        with source.located():
            return [*jsonl.read(source, Hints())]
    except UsageError as error:
        reason = str(error).partition(": ")[2]
        raise Unusable(f"cannot be read: {reason:.300}. If a newer tunedb wrote it, upgrade") from None


class _Text(InputFile):
    def __init__(self, parts: Sequence[Part]) -> None:
        super().__init__(Path("object"))
        self._parts = parts

    def lines(self) -> Iterator[str]:
        yield jsonl.FIRST_LINE
        for block, packed in self._parts:
            unpacker = zlib.decompressobj(_GZIP)
            plain = unpacker.decompress(packed, block.text_size + 1)
            if len(plain) != block.text_size or not unpacker.eof:
                raise damaged("a block does not unpack to the size that its index gives")
            for line in StringIO(plain.decode("ascii")):
                if len(line) > MAX_LINE or line.isspace():
                    raise ValueError(f"a line is blank, or over {MAX_LINE >> 20} MiB long")
                yield line
        yield jsonl.LAST_LINE
