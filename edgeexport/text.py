"""Users' text on its way to a terminal or into a report."""

import re

CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Names come from users' files: control characters would steer a terminal, and XML forbids them."""
    return CONTROLS.sub("\ufffd", text)
