"""Keep libraries' progress bars from creating a named semaphore."""

import threading

from tqdm import tqdm


def use_thread_lock_in_tqdm() -> None:
    """Replace tqdm's default multiprocessing lock, whose semaphore leaks when a worker process is killed."""
    tqdm.set_lock(threading.RLock())
