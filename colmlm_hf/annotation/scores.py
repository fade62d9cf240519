"""How well spans agree with labelled ones."""

from collections.abc import Iterable, Sequence

Spans = Sequence[tuple[int, int]]


def span_scores(pairs: Iterable[tuple[Spans, Spans]]) -> dict[str, float]:
    """Over all (found, labelled) pairs together: precision, recall and F1 of exact spans, and F1 of characters."""
    exact, characters = [0, 0, 0], [0, 0, 0]
    for pair in pairs:
        as_characters = ({place for span in spans for place in range(*span)} for spans in pair)
        for totals, (found, labelled) in ((exact, map(set, pair)), (characters, as_characters)):
            totals[:] = totals[0] + len(found & labelled), totals[1] + len(found), totals[2] + len(labelled)
    return {
        "precision": exact[0] / max(exact[1], 1),
        "recall": exact[0] / max(exact[2], 1),
        "exact_f1": 2 * exact[0] / max(exact[1] + exact[2], 1),
        "character_f1": 2 * characters[0] / max(characters[1] + characters[2], 1),
    }
