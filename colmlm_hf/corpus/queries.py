"""The queries that Asker and Rel-LMLM write as text, and that are also their facts' keys.

asker       founded it in<QUESTION>When did Orlan found it?</QUESTION> 1988</FACT> 1988.
relational  founded it in<SUBJECT>Lantern Quartet<RELATION>founded<OBJECT> 1988</FACT> 1988.
"""

from typing import Any, NamedTuple


class QueryForm(NamedTuple):
    """Each of a fact's `fields` follows one of `tokens`. The last token ends the query."""

    fields: tuple[str, ...]
    tokens: tuple[str, ...]


QUERY_FORMS = {
    "asker": QueryForm(("question",), ("<QUESTION>", "</QUESTION>")),
    "relational": QueryForm(("subject", "relation"), ("<SUBJECT>", "<RELATION>", "<OBJECT>")),
}


def query_text(parts: list[str]) -> str | None:
    """What the text encoder reads; None if a part is blank."""
    return " ".join(" ".join(parts).split()) if parts and all(map(str.strip, parts)) else None


def query_parts(fact: Any, method: str) -> list[str]:
    return [getattr(fact, name) or "" for name in QUERY_FORMS[method].fields] if method in QUERY_FORMS else []


def query_of(fact: Any, method: str) -> str | None:
    """None if the method writes no queries, or the fact lacks what they are made of."""
    return query_text(query_parts(fact, method))
