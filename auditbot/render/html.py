"""What the report's templates can do with a value. Each filter escapes its input."""

import base64
import hashlib
import re

from markupsafe import Markup, escape

from auditbot.records.issues import REFERENCE

_CODE_SPAN = re.compile(r"`([^`]+)`")


def prose(value: object) -> Markup:
    """Return a reason or a note, whose names stand in backticks."""
    return Markup(_CODE_SPAN.sub(r"<code>\1</code>", str(escape(value))))


def dotted(name: str) -> Markup:
    """Return a long name that may break after its dots."""
    return Markup(".<wbr>").join(name.split("."))


def link(reference: str, server: str) -> Markup:
    found = REFERENCE.fullmatch(reference)
    if found is None:
        return escape(reference)
    return Markup('<a href="{}/{}/issues/{}" rel="noreferrer">{}</a>').format(
        server, *found.groups(), reference
    )


def script_hash(script: str) -> str:
    """Return the source that lets a Content-Security-Policy run this one script."""
    return f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}"
