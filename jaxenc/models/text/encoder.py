"""A text model as an `Encoder`: captions to embeddings."""

from jaxenc.errors import RequestError
from jaxenc.models.encoder import Encoder
from jaxenc.models.text.settings import TextSettings


def load_text_encoder(
    settings: TextSettings, *, precision: str, store_dtype: str | None, weights: bool = True
) -> Encoder:
    """`precision` is `auto`, `exact` or `fast`.

    Without `weights`, only configs and tokenizers are fetched, and a step's `params` are
    `jax.ShapeDtypeStruct`s: enough to compile it.
    """
    raise RequestError("--text_model is not supported yet.")
