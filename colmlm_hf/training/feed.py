"""A rank's batches from a mixture, and its position in it, which checkpoints keep."""

import json
import math
import signal
from collections.abc import Iterator
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from colmlm_hf.errors import CoLMLMError
from colmlm_hf.training.arguments import CoLMLMTrainingArguments
from colmlm_hf.training.collator import collate
from colmlm_hf.training.corpora import Order
from colmlm_hf.training.mixture import Draw, Mixture

FORMAT_VERSION = 1
_PREFETCHED = 32  # batches; enough to outlast the tokenizing of a stream's round


class _Batches(IterableDataset):
    """(batch, position) from the feed's on. Ranks take turns on a mapped mixture's rows; a stream's are their own."""

    def __init__(self, feed: "Feed", step: int) -> None:
        self.mixture, self.position, self.order, args = feed.mixture, feed.position, feed.order, feed.args
        self.size = args.per_device_train_batch_size
        self.turn, self.turns = (0, 1) if self.mixture.streamed else (self.order.rank, self.order.ranks)
        rows_per_step = args.gradient_accumulation_steps * self.size * self.turns  # earlier steps may have had others
        self.cooldown_row = self.position["rows"] + (args.cooldown_step - step) * rows_per_step

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        rows = self.mixture.rows(self.position, self.order, self.cooldown_row)
        try:
            for number in count():
                dealt = list(islice(rows, self.size * self.turns))
                if worker is None or number % worker.num_workers == worker.id:
                    own = dealt[self.turn * self.size : (self.turn + 1) * self.size]
                    yield collate([piece for row, _ in own for piece in self.mixture.pieces(row)]), dealt[-1][1]
        except CoLMLMError as error:
            yield None, str(error)  # raised in a worker, it would come back wrapped in its traceback


def _outlive_sigterm(worker: int) -> None:
    """Schedulers signal every process of a job, and the trainer needs its workers until it has saved."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _as_is(item: Any) -> Any:
    return item


class Feed:
    """What `CoLMLMTrainer` iterates in place of a data loader. It never ends, and each epoch goes on from the last."""

    def __init__(self, mixture: Mixture, args: CoLMLMTrainingArguments) -> None:
        if args.train_sampling_strategy not in ("random", "sequential"):
            raise CoLMLMError("Packed or mixed rows come in random or sequential train_sampling_strategy. Choose one.")
        if mixture.streamed and args.max_steps <= 0:
            raise CoLMLMError("A stream has no length to count epochs by. Give max_steps.")
        if mixture.streamed and args.dataloader_num_workers > 1:
            raise CoLMLMError("A rank's stream has one position, so one reader. Set dataloader_num_workers to 0 or 1.")
        if not args.dataloader_in_order:
            raise CoLMLMError("A run can be resumed only if its batches come in order. Turn dataloader_in_order on.")
        self.mixture, self.args = mixture, args
        seed = args.seed if args.data_seed is None else args.data_seed
        shuffled = args.train_sampling_strategy == "random"
        self.order = Order(seed if shuffled else None, args.process_index, args.world_size)
        self.position, self._first_step = mixture.start(), 0
        self._batches: Any = None

    @cached_property
    def first_round(self) -> list[list[Draw]]:
        return self.mixture.first_round(self.order)

    @cached_property
    def rows_per_epoch(self) -> int:
        """Those that hold as many tokens as the mapped corpora do: exact for one round, and in proportion beyond."""
        mixture = self.mixture
        sizes = [corpus.size for corpus, weight in zip(mixture.corpora, mixture.weights, strict=True) if weight]
        if not mixture.packing:
            return sum(size.pieces for size in sizes)
        rows = self.first_round
        packed = sum(draw.length for row in rows for draw in row)
        return math.ceil(len(rows) * sum(size.tokens for size in sizes) / packed)

    def __len__(self) -> int:
        """A rank's batches in an epoch, which is a whole number of steps."""
        if self.mixture.streamed:
            raise TypeError("A stream has no length.")
        return math.ceil(self.rows_per_epoch / self.args.rows_per_step) * self.args.gradient_accumulation_steps

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> dict[str, Any]:
        if self._batches is None:
            self._batches = iter(self._loader())
        batch, position = next(self._batches)
        if batch is None:
            raise CoLMLMError(position)
        self.position = position
        return batch

    def _loader(self) -> DataLoader[Any]:
        args = self.args
        return DataLoader(
            _Batches(self, self._first_step),
            batch_size=None,
            collate_fn=_as_is,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=(args.dataloader_prefetch_factor or _PREFETCHED) if args.dataloader_num_workers else None,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            multiprocessing_context=args.dataloader_multiprocessing_context,
            worker_init_fn=_outlive_sigterm,
            generator=torch.Generator(),  # it draws a seed, which must not move the random state of a resumed run
        )

    def close(self) -> None:
        # Not left to the interpreter's exit, which stops workers with the signal that these ignore.
        if hasattr(self._batches, "_shutdown_workers"):
            self._batches._shutdown_workers()
        self._batches = None

    def _settings(self) -> dict[str, Any]:
        mixture = self.mixture
        return {
            "corpora": [corpus.identity(self.order) for corpus in mixture.corpora],
            "weights": list(mixture.weights),
            "max_length": mixture.row_length,
            "packing": mixture.packing,
            "seed": self.order.seed,
        }

    def _file(self, checkpoint: Path) -> Path:
        return checkpoint / f"data_position_{self.order.rank if self.mixture.streamed else 0}.json"

    def save(self, checkpoint: Path) -> None:
        if self.mixture.streamed or self.order.rank == 0:
            checkpoint.mkdir(parents=True, exist_ok=True)
            saved = {"format_version": FORMAT_VERSION, "settings": self._settings(), "position": self.position}
            self._file(checkpoint).write_text(json.dumps(saved), encoding="utf-8")

    def restart(self, checkpoint: Path | None, step: int) -> None:
        self.close()
        self.position, self._first_step = self.mixture.start(), step
        if checkpoint is None:
            return
        remedy = "Resume with the settings of that run, or give --ignore_data_skip to read the data from its start."
        try:
            saved = json.loads(self._file(checkpoint).read_bytes())
        except (OSError, ValueError):
            raise CoLMLMError(f"{checkpoint} has no readable {self._file(checkpoint).name}. {remedy}") from None
        if saved["format_version"] > FORMAT_VERSION:
            raise CoLMLMError(f"{checkpoint} is from a later release. Upgrade colmlm-hf.")
        if changed := [name for name, value in self._settings().items() if saved["settings"][name] != value]:
            streams = " A stream also needs the same number of processes." * self.mixture.streamed
            raise CoLMLMError(f"{checkpoint} was trained with other {' and '.join(changed)}. {remedy}{streams}")
        self.position = saved["position"]
