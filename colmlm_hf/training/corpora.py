"""A corpus as an endless series of shuffled passes over its pieces, which can go on from any saved cursor."""

import logging
import random
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from colmlm_hf.corpus.biographies import invent_people
from colmlm_hf.corpus.documents import INCOMPLETE, TRIPLE, Document
from colmlm_hf.errors import CoLMLMError
from colmlm_hf.indexing.readers import CorpusOptions, Source, find_shards
from colmlm_hf.resources import home
from colmlm_hf.training.pieces import Piece, PieceEncoder
from colmlm_hf.training.subjects import subject_number, subject_of
from colmlm_hf.training.token_cache import piece_of, tokenized

logger = logging.getLogger(__name__)

_INVENTED = "invented:"
_OPEN_SHARDS = 8  # that a rank streams from in turn
_SAMPLE_DOCUMENTS = 1000  # of a stream, looked at before training
_SHOWN_FAULTS = 5


@dataclass
class Cursor:
    passes: int = 0  # completed
    group: int = 0  # of a stream's shards
    read: int = 0  # pieces of this pass, or a stream's documents of this group
    skipped: int = 0  # bad rows, in all


class Size(NamedTuple):
    pieces: int
    tokens: int  # with the blocks
    pairs: int
    question_tokens: int


class Order(NamedTuple):
    seed: int | None  # None keeps the corpus's own order
    rank: int = 0
    ranks: int = 1


def _shards(inputs: Any, options: CorpusOptions) -> list[Source]:
    if not (isinstance(inputs, str) and inputs.startswith(_INVENTED)):
        return find_shards(inputs, options)
    if not (count := inputs.removeprefix(_INVENTED)).isdecimal():
        raise CoLMLMError(f"{inputs} does not end in a number of people. Write it like {_INVENTED}500.")
    return find_shards([text for person in invent_people(int(count)) for text in person.texts], options)


class Corpus:
    """Each of `inputs` is a path, a Hub id, `invented:N`, a data set or a list of rows. Nothing is read yet."""

    size: Size

    def __init__(self, inputs: Sequence[Any], encode: PieceEncoder, **reading: Any) -> None:
        self.name = ", ".join(one if isinstance(one, str) else "the corpus" for one in inputs)
        self.names, self.encode = [one for one in inputs if isinstance(one, str)], encode
        options = CorpusOptions(needs=encode.needs, **reading)
        self.shards = [shard for one in inputs for shard in _shards(one, options)]
        if twice := [
            path for path, count in Counter(shard.path for shard in self.shards).items() if path and count > 1
        ]:
            raise CoLMLMError(f"{twice[0]} is in the corpus twice. Name it once, or weigh it with dataset_weights.")

    def documents(self) -> Iterator[Document]:
        """From the start, with the held-out ones."""
        return _finished(chain.from_iterable(shard.documents() for shard in self.shards))

    def _check(self, where: str = "") -> None:
        if not self.size.pieces:
            raise CoLMLMError(f"{self.name} has no usable document to train on. Check its rows.")
        if self.encode.has_blocks and not self.size.pairs:
            kind, flag = ("triples", " --triples") if self.encode.needs == TRIPLE else ("questions", "")
            raise CoLMLMError(
                f"{self.name} has no facts with {kind}{where}. Make a corpus of it with `colmlm annotate{flag}`."
            )


def _finished(documents: Iterable[Document]) -> Iterator[Document]:
    return (document for document in documents if not document.metadata.get(INCOMPLETE))


class MappedCorpus(Corpus):
    """Tokenized before training. Every rank sees all pieces in the same order, and loads only its own."""

    def prepare(self, held_out: Collection[str] = (), cache: str | None = None, workers: int = 1) -> None:
        folder = Path(cache).expanduser() if cache else home() / "tokens"
        self._records = tokenized(self.shards, self.encode, folder, workers)

        def column(name: str) -> np.ndarray:
            return self._records.data.column(name).to_numpy()

        self._lengths = column("length")
        excluded = pa.array(map(subject_number, held_out), pa.int64())
        self._kept = np.flatnonzero(~pc.is_in(self._records.data.column("subject"), excluded).to_numpy())
        sums = (int(column(name)[self._kept].sum(dtype=np.int64)) for name in ("length", "pairs", "question_tokens"))
        self.size = Size(len(self._kept), *sums)
        self._check()

    def identity(self, order: Order) -> list[int]:
        return list(self.size)

    def read(self, cursor: Cursor, order: Order) -> Iterator[list[tuple[int, Any]]]:
        """Lists of (length, handle), with an empty one after each pass. It moves `cursor` along."""
        while True:
            indices = self._kept
            if order.seed is not None:
                indices = np.random.default_rng([order.seed, cursor.passes]).permutation(indices)
            for index in indices[cursor.read :]:
                cursor.read += 1
                yield [(int(self._lengths[index]), int(index))]
            cursor.passes, cursor.read = cursor.passes + 1, 0
            yield []

    def piece(self, handle: int) -> Piece:
        return piece_of(self._records[handle])


class StreamedCorpus(Corpus):
    """Tokenized as it is read, by each rank for itself. Bad rows are skipped. `size` is that of its first documents."""

    def __init__(self, inputs: Sequence[Any], encode: PieceEncoder, **reading: Any) -> None:
        super().__init__(inputs, encode, skip=self._skip, **reading)
        if pipe := next((shard for shard in self.shards if not shard.repeatable), None):
            raise CoLMLMError(f"Training reads {pipe.name} more than once. Give a list, a data set or a file.")
        self._faults = 0
        self._shown: set[str] = set()

    def _skip(self, error: CoLMLMError) -> None:
        self._faults += 1
        if len(self._shown) < _SHOWN_FAULTS and str(error) not in self._shown:
            self._shown.add(str(error))
            logger.warning(f"Skipped a bad row. {error}")

    def prepare(self, held_out: Collection[str] = ()) -> None:
        self._held_out = set(held_out)
        pieces = [piece for one in islice(self.documents(), _SAMPLE_DOCUMENTS) for piece in self.encode(one)]
        tokens, pairs = sum(len(piece.passage) for piece in pieces), sum(piece.pairs for piece in pieces)
        self.size = Size(len(pieces), tokens, pairs, sum(len(ids) for piece in pieces for ids in piece.questions))
        self._check(f" in its first {_SAMPLE_DOCUMENTS:,} documents")

    def identity(self, order: Order) -> list[int]:
        return [*self.size, len(self.shards), order.ranks]

    def _groups(self, passes: int, order: Order) -> tuple[list[list[Source]], int]:
        """A rank's shards, and the number of ranks that take turns on their documents."""
        shards = list(self.shards)
        if order.seed is not None:
            random.Random(f"{order.seed} {passes}").shuffle(shards)
        # With few shards, each of one kind of text, a rank that had some to itself would not see a mix.
        sharing = order.ranks if len(shards) < _OPEN_SHARDS * order.ranks else 1
        shards = shards if sharing > 1 else shards[order.rank :: order.ranks]
        width = 1 if order.seed is None else _OPEN_SHARDS
        return [shards[first : first + width] for first in range(0, len(shards), width)], sharing

    def _share(self, shard: Source, turn: int, sharing: int) -> Iterator[Document]:
        usable = (one for one in _finished(shard.documents()) if subject_of(one) not in self._held_out)
        return islice(usable, turn % sharing, None, sharing)

    def read(self, cursor: Cursor, order: Order) -> Iterator[list[tuple[int, Any]]]:
        while True:
            groups, sharing = self._groups(cursor.passes, order)
            any_read = cursor.group > 0 or cursor.read > 0
            for group in groups[cursor.group :]:
                parts = (self._share(shard, order.rank + place, sharing) for place, shard in enumerate(group))
                own = filter(None, chain.from_iterable(zip_longest(*parts)))
                deque(islice(own, cursor.read), maxlen=0)
                self._faults = 0
                for document in chain(own, [None]):
                    if sharing == 1 or order.rank == 0:  # ranks that share shards all meet the same bad rows
                        cursor.skipped += self._faults
                    self._faults = 0
                    if document:
                        cursor.read, any_read = cursor.read + 1, True
                        yield [(len(piece.passage), piece) for piece in self.encode(document)]
                cursor.group, cursor.read = cursor.group + 1, 0
            if not any_read:
                raise CoLMLMError(f"{self.name} has too few documents for {order.ranks} ranks. Do not stream it.")
            cursor.passes, cursor.group = cursor.passes + 1, 0
            yield []

    def piece(self, handle: Piece) -> Piece:
        return handle
