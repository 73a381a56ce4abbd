"""What `rewrite` can be asked."""

import dataclasses
from typing import Literal

from jaxenc.errors import RequestError
from jaxenc.format.floats import StoreDtype
from jaxenc.job.settings import ConvertSettings, Hosts
from jaxenc.models.text.settings import TextSettings
from jaxenc.options import option, required
from jaxenc.sources.join_settings import RewriteJoins
from jaxenc.storage.streams import Access
from jaxenc.survey.settings import InputSettings
from jaxenc.transforms.fields import Fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewriteSettings:
    input: tuple[str, ...] = required("An encoded dataset. Repeat it to merge datasets of one tokenizer.")
    output: str = required("The new dataset's folder or gs:// path. Give it again to resume.")
    where: str | None = option(None, "Keep the records for which this holds: 'a < 1 and b != null'.")
    joins: RewriteJoins = dataclasses.field(default_factory=RewriteJoins)
    classes: str | None = option(None, "A file of the new class names, one a line. Labels are renumbered.")
    keep: tuple[str, ...] = option((), "Keep only these fields, besides the key and those that jaxenc made.")
    drop: tuple[str, ...] = option((), "Drop these fields.")
    rename: tuple[str, ...] = option((), "OLD=NEW, for a field.")
    text: TextSettings = dataclasses.field(default_factory=TextSettings)
    precision: Literal["auto", "exact", "balanced", "fast"] = option(
        "auto", "For --text_model. auto: exact on a CPU."
    )
    store_dtype: StoreDtype | None = option(  # noqa: RUF009
        None, "For moments, embeddings and features. By default they keep theirs."
    )
    shard_size: int | None = option(None, "The most records in a shard. By default, one for each old shard.")
    text_encoding: str | None = option(None, "That of --join and --exclude, if it isn't Unicode.")
    # The pictures may be gone, so no record is given up unasked.
    max_loss: float = option(0.0, "A shard fails if more than this share of its records is skipped.")
    skip_bad_shards: bool = option(False, "Keep what can be read of a damaged shard, and count it as done.")
    allow_low_disk: bool = option(False, "Start even if the output, by its estimate, won't fit on the disk.")
    loader_workers: int | None = option(None, "Loader processes; 0 loads in threads. By default as needed.")
    access: Access = dataclasses.field(default_factory=Access)
    hosts: Hosts = dataclasses.field(default_factory=Hosts)

    def __post_init__(self) -> None:
        self.as_job()
        if self.precision != "auto" and not self.text.text_model:
            raise RequestError("--precision has no effect without --text_model")

    def as_job(self) -> ConvertSettings:
        shared = ("input", "where", "classes", "shard_size", "text_encoding", "joins", "access")
        return ConvertSettings(
            reading=InputSettings(**{name: getattr(self, name) for name in shared}),
            output=self.output,
            max_loss=1.0 if self.skip_bad_shards else self.max_loss,
            skip_bad_shards=self.skip_bad_shards,
            allow_low_disk=self.allow_low_disk,
            loader_workers=self.loader_workers,
            hosts=self.hosts,
        )

    @property
    def fields(self) -> Fields:
        return Fields(keep=self.keep, drop=self.drop, rename=self.rename)
