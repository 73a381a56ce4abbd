"""What image-to-video models are conditioned on: the moments of a clip whose later frames are all grey."""

import dataclasses
from typing import Any

from jaxenc.errors import RequestError
from jaxenc.format.notes import Note
from jaxenc.models.encoders.pictures import PictureEncoder, WholeClips
from jaxenc.models.encoders.protocol import CutSample, Encoder, ItemType, Step, Task

_NO_CLIP = Note("no_first_frame", "stills, on which --first_frame has no effect")


@dataclasses.dataclass(frozen=True)
class _FirstFrames:
    """Each item is a clip of one frame. The step continues it in full; a short clip's spec cuts it off."""

    stored: WholeClips

    def __call__(self, sample: CutSample) -> list[Task]:
        tasks = []
        for picture in sample.pictures:
            if picture.is_clip and not picture.is_reference:
                views = picture.views
                frames = 1 + (len(views[0]) - 1) // self.stored.time_stride
                spec = self.stored.spec(len(views) if picture.has_view_axis else 0, frames, views[0][0].shape)
                field = "first_frame_moments" if picture.is_main else f"{picture.name}_first_frame_moments"
                items = [self.stored.stacked(view[:1]) for view in views]
                tasks.append(Task(items, ((field, spec._replace(role="first_frame")),)))
        if not tasks:
            sample.notes.append(_NO_CLIP)
        return tasks


class FirstFrameEncoder(Encoder):
    """It runs the step of `pictures`, and so shares its weights on the devices."""

    constants = expected_items = ()
    reads_pictures, items_repeat, runs_on_device, weight_bytes = True, False, True, 0

    def __init__(self, pictures: PictureEncoder) -> None:
        if not pictures.tokenizer.takes_first_frame or not isinstance(pictures.prepare, WholeClips):
            raise RequestError(
                f"{pictures.name} has no use for --first_frame, which is for Wan 2.1's autoencoder. With "
                "another, such as Wan 2.2's, condition on the clip's first latent frame"
            )
        if pictures.frames == 1:
            raise RequestError("--first_frame needs clips of several frames, not --frames=1")
        self._pictures, self.prepare = pictures, _FirstFrames(pictures.prepare)
        self.name, self.overflow_reason = f"{pictures.name}'s first frames", pictures.overflow_reason
        self.summary = "First frames: each clip is encoded again, with its later frames grey"
        self.identity, self.description = {"first_frame": True, **pictures.identity}, {}

    def step(self, item: ItemType, platform: str) -> Step:
        return self._pictures.step(item, platform)

    def batch_size(self, item: ItemType, device: Any, reserved_bytes: int) -> int:
        return self._pictures.batch_size(self._whole(item), device, reserved_bytes)

    def working_bytes(self, item: ItemType) -> int:
        return self._pictures.working_bytes(self._whole(item))

    def _whole(self, item: ItemType) -> ItemType:
        return item._replace(shape=(self._pictures.frames, *item.shape[1:]))
