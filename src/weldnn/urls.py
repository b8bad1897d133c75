"""Telling a URL from a path, and showing one without its secrets."""

import re

_SCHEME = r"[a-z][a-z0-9+.-]+:"
_SECRET = r"(?:pass|pwd|pw(?==)|loginpas|token|secret|key|auth|sig)[a-z]*="


def is_url(name: str) -> bool:
    return bool(re.match(f"{_SCHEME}//", name, re.IGNORECASE))


def without_secrets(text: str) -> str:
    """Without the user and password of a URL in it, even one that has lost a slash as a path.

    People leave any sign in a password unescaped, so all up to the last @ goes. Some cameras take it as a parameter.
    """
    if not (url := re.search(rf"(?<![\w/]){_SCHEME}//?", text, re.IGNORECASE)):
        return text
    host, path = re.split("(?=[/?])|$", text[url.end() :], maxsplit=1)
    rest = host + re.sub(rf"({_SECRET})[^&\s]*?(?=&|:?\s|$)", r"\1***", path, flags=re.IGNORECASE)
    return text[: url.end()] + re.sub(r"^(?:[^/@]*:.*|[^/\s]*)@", "", rest)
