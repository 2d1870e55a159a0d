"""Decoding the text files that users write: study files, lists and tables."""

import json

ENCODING_ADVICE = 'save the file as UTF-8 ("CSV UTF-8" in a spreadsheet)'


def decode_text(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and convert every line ending to a newline.

    A byte of a legacy code page becomes U+FFFD, since nothing identifies the code page. That is harmless in a comment
    or a title. Callers reject a value for which `is_undecodable` is true.
    """
    return content.decode(json.detect_encoding(content), "replace").replace("\r\n", "\n").replace("\r", "\n")


def is_undecodable(text: str) -> bool:
    return "\ufffd" in text
