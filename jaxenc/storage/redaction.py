"""Removes credentials and signatures from URLs, before they are shown or stored."""

import re

PIPE_SAID = " It said: "
"""Precedes a pipe's own error text, which may repeat its secrets and so is never stored."""


def redact(text: str) -> str:
    """`text` less the credentials and queries of any URL in it, and less what a pipe said."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text.partition(PIPE_SAID)[0])
    return re.sub(r"(/[^\s?]*)\?[^\s]*=[^\s]*", r"\1", text)


def without_secrets(url: str) -> str:
    """One URL, less its credentials, query and fragment. A local path is returned unchanged.

    Unlike running text, a URL that stands alone has a known end, so spaces in its secrets are no obstacle.
    """
    if "://" not in url:
        return url
    return re.sub(r"(?<=://)[^/]*@", "", re.split(r"[?#]", url)[0], count=1)
