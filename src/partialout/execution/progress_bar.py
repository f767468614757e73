"""The tqdm bar of `progress.py`, in its own module so that short jobs never import tqdm."""

import threading

from tqdm import tqdm  # type: ignore[import-untyped]


class ProgressBar(tqdm):  # type: ignore[misc]
    """A tqdm bar that starts no monitor thread."""

    monitor_interval = 0

    def refresh(self, nolock: bool = False, lock_args: object = None) -> None:
        """Redraw the bar, and release the lock even if Ctrl-C interrupts the redraw.

        tqdm's own method keeps the lock in that case, which would block the other threads of a
        pass forever. The lock is reentrant, so `nolock` and `lock_args` are ignored.
        """
        with self.get_lock():
            super().refresh(nolock=True)


# The default is a multiprocessing lock, whose creation fixes the process's start method.
ProgressBar.set_lock(threading.RLock())
