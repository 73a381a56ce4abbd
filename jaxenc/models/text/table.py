"""The text encoders, by the names that `pipelines` and messages give them."""

from jaxenc.models.text.clip import ClipArchitecture
from jaxenc.models.text.decoder import DecoderArchitecture
from jaxenc.models.text.pipelines import LANGUAGE_MODEL
from jaxenc.models.text.protocol import TextArchitecture
from jaxenc.models.text.t5 import T5Architecture

ARCHITECTURES: dict[str, type[TextArchitecture]] = {
    "T5": T5Architecture,
    "CLIP": ClipArchitecture,
    LANGUAGE_MODEL: DecoderArchitecture,
}
