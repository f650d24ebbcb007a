"""Lightning's loggers expect that one process is rank 0 from the start to the end."""

import itertools

from fsspec.core import url_to_fs
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.loggers.logger import DummyLogger


class Logs:
    """Follows this process's rank through the rounds, so that one writes and nothing is lost."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._muted: list[Logger] = []
        self._was_first = False

    def begin_round(self, rank: int) -> None:
        trainer = self._trainer
        if self._muted:
            trainer.loggers, self._muted = self._muted, []
        if rank == 0 and not self._was_first:
            for logger in trainer.loggers:
                if isinstance(logger, CSVLogger):
                    _begin_a_file(logger)
        self._was_first = rank == 0
        if trainer.progress_bar_callback:
            trainer.progress_bar_callback.enable()  # Lightning turns it off on the other ranks.

    def go_on_alone(self) -> None:
        """After the last round, from which on every process is rank 0 of 1."""
        if not self._was_first:
            self._muted = self._trainer.loggers
            self._trainer.loggers = [DummyLogger() for _ in self._muted]


def _begin_a_file(logger: CSVLogger) -> None:
    """It would delete what the last rank 0 has written."""
    files, folder = url_to_fs(logger.log_dir)
    if files.exists(f"{folder}/metrics.csv"):
        names = (f"{folder}/metrics-{number}.csv" for number in itertools.count(1))
        files.mv(f"{folder}/metrics.csv", next(name for name in names if not files.exists(name)))
    logger._experiment = None  # noqa: SLF001
