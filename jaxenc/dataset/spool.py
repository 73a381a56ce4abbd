"""Records of remote shards that a batch will soon need, in a temporary file that goes with the process."""

import os
import sqlite3
import weakref
from collections.abc import Iterable, Sequence


class Spool:
    """By bucket and position in one epoch. For one thread at a time."""

    def __init__(self, epoch: int) -> None:
        self._epoch, self._process = epoch, os.getpid()
        self._database = sqlite3.connect("", check_same_thread=False, isolation_level=None)
        weakref.finalize(self, self._database.close)
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute(
            "CREATE TABLE records (bucket, position, data, PRIMARY KEY (bucket, position))"
        )

    def serves(self, epoch: int) -> bool:
        return (epoch, os.getpid()) == (self._epoch, self._process)

    def get(self, bucket: int, position: int) -> bytes | None:
        query = "SELECT data FROM records WHERE bucket = ? AND position = ?"
        found = self._database.execute(query, (bucket, position)).fetchone()
        return found[0] if found else None

    def add(self, records: Iterable[tuple[int, int, bytes]]) -> None:
        try:
            self._database.executemany("INSERT OR IGNORE INTO records VALUES (?, ?, ?)", records)
        except sqlite3.OperationalError as error:
            self._process = -1  # Without a journal, nothing in it can be trusted now.
            raise OSError(f"can't keep remote records on local disk ({error}); set TMPDIR") from None

    def keep_only(self, positions: Sequence[range]) -> None:
        """One range for each bucket."""
        self._database.executemany(
            "DELETE FROM records WHERE bucket = ? AND (position < ? OR position >= ?)",
            [(bucket, kept.start, kept.stop) for bucket, kept in enumerate(positions)],
        )
