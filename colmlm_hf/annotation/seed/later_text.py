"""Whether a question knows what the document only says later."""

from colmlm_hf.annotation.words import WORD
from colmlm_hf.corpus.documents import Fact
from colmlm_hf.corpus.sentences import Sentences

LEAKS_LATER_TEXT = "question has later text"


class LaterText:
    """Where each word of one document first appears."""

    def __init__(self, title: str, sentences: Sentences) -> None:
        self.sentences = sentences
        self.first = {word.casefold(): -1 for word in WORD.findall(title)}
        for word in WORD.finditer(sentences.text):
            self.first.setdefault(word[0].casefold(), word.start())

    def is_in_question(self, fact: Fact) -> bool:
        """Whether the question has a name or a number that occurs only after the sentence of its span."""
        _, end = self.sentences.around(fact.start, fact.end)
        return any(
            self.first.get(word.casefold(), -1) >= end
            for index, word in enumerate(WORD.findall(fact.question or ""))
            if word[0].isdigit() or (index and word[0].isupper())
        )
