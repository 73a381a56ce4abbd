"""The one kind of model that `jaxenc train` can go on fitting."""

from jaxenc.errors import RequestError
from jaxenc.models.families.ldm.autoencoder import Autoencoder
from jaxenc.models.tokenizer import Tokenizer


def trainable_model(tokenizer: Tokenizer) -> Autoencoder:
    model = tokenizer.autoencoder
    kind: str = model.architecture.quantizer if isinstance(model, Autoencoder) else tokenizer.kind
    if isinstance(model, Autoencoder) and model.architecture.layout != "taming":
        kind = model.architecture.layout
    if not isinstance(model, Autoencoder) or kind != "vq":
        raise RequestError(
            f"{tokenizer.name} is a {kind} model, and the trainer fits only plain VQ codebooks, "
            "with taming's network."
        )
    return model
