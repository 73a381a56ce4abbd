"""A tokenizer's chat template. It is code from the model's publisher, so it runs in Jinja's sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

from jaxenc.errors import RequestError
from jaxenc.models.loading.files import Folder
from jaxenc.models.text.pipelines import Chat


def read_template(folder: Folder, chat: Chat) -> str:
    names = ["chat_template.jinja", "tokenizer_config.json"]
    names.insert(0 if chat.by_processor else 2, "chat_template.json")
    for name in names:
        if name.endswith(".jinja") and name in folder.entries():
            return folder.fetch(name).read_text(encoding="utf-8")
        found = folder.read_json(name, optional=True).get("chat_template")
        if isinstance(found, list):
            found = next((each["template"] for each in found if each["name"] == "default"), None)
        if found:
            return found
    raise RequestError(
        f"{folder.label}: this pipeline needs a chat template, and there is none in chat_template.jinja or "
        "tokenizer_config.json."
    )


def render(
    template: str, chat: Chat, caption: str, special_tokens: Mapping[str, str], today: datetime.date
) -> str:
    """The caption is a value that the template is given, and never a part of its source."""
    turns = {"system": chat.system, "user": caption}
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if chat.has_parts else text}
        for role, text in turns.items()
        if text is not None
    ]
    options = {} if chat.thinking is None else {"enable_thinking": chat.thinking}
    return _compiled(template).render(
        messages=messages,
        tools=None,
        documents=None,
        add_generation_prompt=chat.opens_reply,
        strftime_now=today.strftime,
        **options,
        **special_tokens,
    )


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    """With the settings of transformers' `apply_chat_template`."""
    try:
        from jinja2.sandbox import ImmutableSandboxedEnvironment
    except ImportError:
        raise RequestError("a chat template needs the jinja2 package: pip install 'jaxenc[text]'") from None

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(template, {"raise_exception": raise_exception})
