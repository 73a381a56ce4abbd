"""All of a sample that isn't a picture. `FieldView` names and reads fields, and `Fields` chooses them."""

from jaxenc.transforms.fields.selection import Fields, add, shaped
from jaxenc.transforms.fields.view import FieldView

__all__ = ["FieldView", "Fields", "add", "shaped"]
