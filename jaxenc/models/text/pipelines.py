"""What each diffusers pipeline's `encode_prompt` computes, as one table."""

import dataclasses
import re
from typing import Literal

Cleaning = Literal["none", "lowercase", "ftfy"]
LANGUAGE_MODEL = "language model"


@dataclasses.dataclass(frozen=True)
class Component:
    """One of a pipeline's text encoders. Its folders are `text_encoder` and `tokenizer`, plus `suffix`."""

    architecture: str
    """Its name in `table`."""
    suffix: str = ""
    layer: int | None = -1
    """Its states in the embedding are transformers' `hidden_states[layer]`. None leaves them out."""
    normed: bool = False
    """The final norm is applied to those states, where transformers leaves that to the pipeline."""
    pooled: Literal["plain", "projected"] | None = None
    optional: bool = False
    """Some pipelines of this kind are published without it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chat:
    """How a pipeline calls its tokenizer's chat template."""

    system: str | None = None
    has_parts: bool = False
    """A message's content is a list of typed parts, and not a string."""
    opens_reply: bool = True
    thinking: bool | None = None
    by_processor: bool = False
    """transformers' processors prefer a `chat_template.json`, and its tokenizers don't."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompt:
    """What a pipeline makes of a caption for its language model: a chat, or text before and after it."""

    chat: Chat | None = None
    before: str = ""
    after: str = ""
    removed: str = ""
    """From the caption."""
    special_tokens: Literal["always", "never", "unless present"] = "always"
    """Whether the tokenizer adds its own, such as a start token."""
    dropped: int = 0
    """The first tokens, whose states aren't stored and which don't count towards the length."""
    closing: str = ""
    """Follows even a prompt that was cut."""
    closing_tokens: int = 0
    """The room that is left for `closing`."""
    may_be_cut: bool = True


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """States of one architecture are joined along the width, and then all along the tokens.

    Pooled outputs stand side by side.
    """

    name: str
    classes: str
    """A pattern for the `_class_name` in `model_index.json`, less `Pipeline`. Empty for a bare encoder."""
    components: tuple[Component, ...]
    length: int | None = None
    """Its `max_sequence_length`. An encoder with `max_tokens`, as CLIP has, takes its tokenizer's instead."""
    padding: Literal["attended", "zeroed", "masked"] = "attended"
    """Unless the denoiser attends to padding, it isn't stored. The denoiser then gets zeros, or a mask."""
    cleaning: Cleaning = "none"
    textual_inversion: bool = False
    """An added token `x` stands for `x x_1 x_2`, as far as those are added tokens too."""
    needs_length: str | None = None
    """Why `length` may be wrong for the files at hand, if it may."""
    kept_padding: int = 0
    """The tokens of masked padding whose states the denoiser attends to all the same."""
    prompt: Prompt | None = None
    """Only a language model has one, and only it heeds the fields below."""
    layers: tuple[int, ...] = (-1,)
    """Of transformers' `hidden_states`."""
    layers_setting: str | None = None
    """An entry of `model_index.json` that may give others."""
    joined: Literal["side by side", "interleaved", "stacked"] = "side by side"
    skips_final_norm: bool = False
    length_is_most: bool = False
    """The pipeline never gives more tokens than `length`."""

    @property
    def is_bare(self) -> bool:
        return not self.classes


_TASKS = "(Img2Img|Inpaint|InstructPix2Pix|Depth2Img|Upscale)?"
_CONTROL_TASKS = "(Img2Img|Inpaint|ControlNet|ControlNetInpaint)?"
_DECODER = (Component(LANGUAGE_MODEL),)
_QWEN_SYSTEM = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:<|im_end|>\n<|im_start|>user\n"
)
_QWEN_REPLY = "<|im_end|>\n<|im_start|>assistant\n"
_FLUX2_SYSTEM = (
    "You are an AI that reasons about image descriptions. You give structured responses focusing on object "
    "relationships, object\nattribution and actions without speculation."
)

PIXART_ALPHA = Pipeline("PixArt-alpha", "PixArtAlpha", (Component("T5"),), 120, "masked", "lowercase")
PIXART_SIGMA = Pipeline("PixArt-Sigma", "PixArtSigma", (Component("T5"),), 300, "masked", "lowercase")
PIPELINES = (
    Pipeline(
        "SD 1.x and 2.x",
        f"StableDiffusion{_TASKS}",
        (Component("CLIP", normed=True),),
        textual_inversion=True,
    ),
    Pipeline(
        "SDXL",
        f"StableDiffusionXL{_TASKS}",
        (Component("CLIP", layer=-2, optional=True), Component("CLIP", "_2", layer=-2, pooled="projected")),
        textual_inversion=True,
    ),
    Pipeline(
        "SD3",
        f"StableDiffusion3{_TASKS}",
        (
            Component("CLIP", layer=-2, pooled="projected"),
            Component("CLIP", "_2", layer=-2, pooled="projected"),
            Component("T5", "_3", optional=True),
        ),
        length=256,
    ),
    Pipeline(
        "FLUX.1",
        "Flux(Img2Img|Inpaint|Fill|Control|Kontext)?",
        (Component("CLIP", layer=None, pooled="plain"), Component("T5", "_2")),
        length=512,
        textual_inversion=True,
    ),
    PIXART_ALPHA,
    PIXART_SIGMA,
    Pipeline(
        "Wan", "Wan(ImageToVideo|VideoToVideo|VACE|Animate)?", (Component("T5"),), 512, "zeroed", "ftfy"
    ),
    Pipeline(
        "Chroma",
        "Chroma(Img2Img|Inpaint)?",
        (Component("T5"),),
        512,
        "masked",
        textual_inversion=True,
        kept_padding=1,
    ),
    Pipeline(
        "Z-Image",
        f"ZImage{_CONTROL_TASKS}",
        _DECODER,
        512,
        "masked",
        prompt=Prompt(chat=Chat(thinking=True)),
        layers=(-2,),
    ),
    Pipeline(
        "FLUX.2 klein",
        "Flux2Klein(Inpaint|KV)?",
        _DECODER,
        512,
        prompt=Prompt(chat=Chat(thinking=False)),
        layers=(9, 18, 27),
    ),
    Pipeline(
        "FLUX.2 dev",
        "Flux2",
        _DECODER,
        512,
        prompt=Prompt(
            chat=Chat(system=_FLUX2_SYSTEM, has_parts=True, opens_reply=False, by_processor=True),
            removed="[IMG]",
            special_tokens="unless present",
        ),
        layers=(10, 20, 30),
    ),
    Pipeline(
        "Qwen-Image",
        f"QwenImage{_CONTROL_TASKS}",
        _DECODER,
        1024,
        "masked",
        prompt=Prompt(before=_QWEN_SYSTEM, after=_QWEN_REPLY, dropped=34),
        length_is_most=True,
    ),
    Pipeline(
        "Krea 2",
        "Krea2",
        _DECODER,
        512,
        "masked",
        prompt=Prompt(before=_QWEN_SYSTEM, dropped=34, closing=_QWEN_REPLY, closing_tokens=5),
        layers=tuple(range(2, 36, 3)),
        layers_setting="text_encoder_select_layers",
        joined="stacked",
    ),
    Pipeline(
        "Ideogram 4",
        "Ideogram4",
        _DECODER,
        2048,
        "masked",
        prompt=Prompt(chat=Chat(has_parts=True), special_tokens="never", may_be_cut=False),
        layers=(*range(1, 35, 3), 36),
        joined="interleaved",
        skips_final_norm=True,
    ),
)


def find_pipeline(class_name: str) -> Pipeline | None:
    return next((row for row in PIPELINES if re.fullmatch(f"{row.classes}Pipeline", class_name)), None)
