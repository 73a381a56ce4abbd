"""Digests of what goes into a record. Datasets store them, so how they are taken must never change."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from PIL import Image
from xxhash import xxh3_64_intdigest, xxh3_128, xxh3_128_digest

from jaxenc.fetch import cells
from jaxenc.models.encoders.protocol import Task
from jaxenc.sources.sample import File, Sample
from jaxenc.storage import locations
from jaxenc.storage.streams import open_uncached
from jaxenc.transforms import image, media
from jaxenc.transforms.layout import MediaField, Roles
from jaxenc.transforms.media import Decoded


class Signatures(NamedTuple):
    """Hashes of a job's settings, as they go into each record's `Form`."""

    cut: str
    encoders: tuple[str, ...]
    of_pictures: tuple[int, ...]
    """The numbers of the encoders that read pictures."""
    is_random: bool


class Content(NamedTuple):
    pictures: bytes
    masks: int = 0
    """Of the masks, and of the pictures that are stored only as pixels."""


def of_sample(sample: Sample, roles: Roles, stretch: str) -> Content:
    """`stretch` says which part of a clip the sample names, or is empty."""
    pictures = _joined([_in_role(_of_field(sample, field), field) for field in roles.images], stretch)
    others = [_in_role(_of_field(sample, field), field) for field in (*roles.controls, *roles.masks)]
    return Content(pictures, xxh3_64_intdigest(b"".join(others)) if others else 0)


def of_transformed(decoded: Iterable[Decoded]) -> Content:
    """A caller's transform may make anything of a sample, so what it returned stands for the bytes."""
    pictures = (one for one in decoded if not one.is_mask and one.field.is_encoded)
    digests = [
        _in_role(_joined(list(map(_of_pixels, one.frames)), f"transformed {one.is_clip}"), one.field)
        for one in pictures
    ]
    return Content(_joined(digests, ""))


def address_of(sample: Sample, roles: Roles, urls: dict[str, str], stretch: str) -> bytes:
    """`urls` are by column. The sample must hold the bytes of its other pictures and masks."""

    def named(field: MediaField) -> bytes:
        if field.is_column and field.source in urls:
            return xxh3_128_digest(urls[field.source].encode(errors="surrogatepass"))
        return _of_field(sample, field)

    digests = [_in_role(named(field), field) for field in roles.fields]
    return _joined(digests, f"address {len(roles.masks)} {stretch}")


def numbered(digest: bytes, clip: int) -> bytes:
    """For a file's later clips. An empty digest stays empty."""
    return _joined([digest], f"clip {clip}") if clip and digest else digest


def of_tasks(tasks: Sequence[Task]) -> bytes:
    """Of a caption, or of a list of them."""
    return _joined([xxh3_128_digest(b"".join(item.tobytes() for item in task.items)) for task in tasks], "")


def files_stamp(places: Iterable[cells.Location]) -> int | None:
    """None unless all are local. A file inside a zip has no stamp, and is never found to have changed."""
    urls = [place.url for place in places]
    return (
        None if any(map(locations.scheme, urls)) else xxh3_64_intdigest(repr(locations.stamps(urls)).encode())
    )


def clip_stamps(sample: Sample) -> list[str | None]:
    """Of the local clips, which are read once to be hashed and again to be decoded."""
    files = [one for one in (*sample.members.values(), *sample.fetched.values()) if isinstance(one, File)]
    urls = [url for file in files for url in file.frames or [file.url] if not locations.scheme(url)]
    return locations.stamps(urls) if urls else []


def _joined(digests: list[bytes], remark: str) -> bytes:
    if len(digests) == 1 and not remark:
        return digests[0]
    return xxh3_128_digest(b"".join(digests) + remark.encode())


def _in_role(digest: bytes, field: MediaField) -> bytes:
    return _joined([digest], "control" if not field.is_encoded else "reference" if field.is_reference else "")


def _of_field(sample: Sample, field: MediaField) -> bytes:
    data: Any = media.content(sample, field)
    if isinstance(data, Image.Image):
        # Its colour profile is in `info`.
        return _joined([_of_pixels(data)], repr((sorted(data.info.items(), key=repr), image.turn_of(data))))
    if isinstance(data, File):
        urls = data.frames or (data.url,)
        digest = _joined(list(map(_of_file, urls, locations.stamps(urls))), "frames" if data.frames else "")
    else:
        digest = xxh3_128_digest(data)
    return _joined([digest], "clip") if media.is_clip(data, field) else digest


def _of_pixels(picture: Image.Image) -> bytes:
    described = repr((picture.mode, picture.size, picture.getpalette()))
    return _joined([xxh3_128_digest(picture.tobytes())], described)


@functools.lru_cache(16)  # Consecutive rows often name stretches of one file.
def _of_file(url: str, stamp: str | None) -> bytes:
    """A clip in a bucket is known by its URL and its version there, since only a little may be read of it."""
    if locations.scheme(url):
        return xxh3_128_digest(repr((url, stamp)).encode())
    digest = xxh3_128()
    with open_uncached(url, timeout=300) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.digest()
