"""URL detection, and the escaping and redaction of credentials.

Cameras' passwords are often pasted without percent-encoding, so they may contain any of @ : / #.
urllib.parse would read part of such a password as the host or the path.
"""

import os
import re
from urllib.parse import quote

# pathlib reduces "://" to ":/". A scheme has two or more characters, unlike a drive letter.
_SCHEME = r"[a-z][a-z0-9+]+:/+"
_SECRET_NAME = r"(?:pass(?:word|wd)?|pwd|token|auth|key)="
_MASK = "***"

_SCHEME_PATTERN = re.compile(_SCHEME, re.IGNORECASE)
_USERINFO_PASSWORD_PATTERN = re.compile(rf"\b{_SCHEME}[^:/]*:(.*)@", re.IGNORECASE | re.DOTALL)
# A value extends to whitespace or the next field. The lookahead skips one that is already masked.
_SECRET_FIELD_PATTERN = re.compile(
    rf"{_SECRET_NAME}(?!\*\*\*:\s)((?:[^&\s]|&(?![\w.-]+=))*)", re.IGNORECASE
)
# An "@" after one of these is not the end of the userinfo.
_AFTER_USERINFO_PATTERN = re.compile(
    rf"\?\w+=|{_SECRET_NAME}|^(?:[\w-]+\.[\w.-]+|localhost|\[[\w:]+\])(?::\d+)?/", re.IGNORECASE
)


def is_url(source: str | os.PathLike[str]) -> bool:
    return _SCHEME_PATTERN.match(os.fspath(source)) is not None


def escape_url(url: str) -> str:
    """Percent-encode the userinfo, and any whitespace. Existing escapes are preserved."""
    scheme, separator, address = url.partition("://")
    boundary = _AFTER_USERINFO_PATTERN.search(address)
    userinfo_end = address.rfind("@", 0, boundary.start() if boundary else None)
    if userinfo_end >= 0:
        userinfo = quote(address[:userinfo_end], safe=":%", errors="surrogateescape")
        address = userinfo + address[userinfo_end:]
    return re.sub(r"\s", lambda match: quote(match[0]), scheme + separator + address)


def redact_credentials(text: str) -> str:
    """Replace the password of a URL in `text` with asterisks, in its userinfo or in a field.

    Where the URL is ambiguous, everything that either reading takes for a password is replaced.
    """
    if ":/" not in text:
        return text
    patterns = (_USERINFO_PASSWORD_PATTERN, _SECRET_FIELD_PATTERN)
    spans = sorted(match.span(1) for pattern in patterns for match in pattern.finditer(text))
    redacted = ""
    position = 0
    for start, end in spans:
        if start > position:
            redacted += text[position:start] + _MASK
        position = max(position, end)
    return redacted + text[position:]
