"""A lock between processes that is not waited for once its holder has stopped running."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

from filelock import FileLock, Timeout

from fsslab.storage.cache_entries import PRIVATE_FILE_MODE, create_private_directory

HEARTBEAT_SECONDS = 1.0
STALE_SECONDS = 20.0


@contextmanager
def lock_directory(directory: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Keep other processes from duplicating the work in ``directory``, which is inside the cache directory.

    Every write to the cache is atomic, so the block also runs, without the lock, if the directory is not writable or
    if the lock's holder has sent no heartbeat for ``STALE_SECONDS``.

    Args:
        directory: The directory to lock.
        on_wait: Called once if another process holds the lock.
    """
    heartbeat_path = directory / "heartbeat"
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            create_private_directory(directory)
            lock = FileLock(directory / "lock", mode=PRIVATE_FILE_MODE)
            if _acquire_unless_stale(lock, heartbeat_path, on_wait):
                stack.callback(lock.release)
        is_released = Event()
        thread = Thread(target=_send_heartbeats, args=(heartbeat_path, is_released), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(is_released.set)
        yield


def _acquire_unless_stale(lock: FileLock, heartbeat_path: Path, on_wait: Callable[[], None]) -> bool:
    with suppress(Timeout):
        return bool(lock.acquire(timeout=0))
    on_wait()
    previous_heartbeat = None
    # Heartbeats are compared with each other, since the clock of a network file system may differ from this one.
    while (heartbeat := _read_heartbeat(heartbeat_path)) != previous_heartbeat:
        previous_heartbeat = heartbeat
        with suppress(Timeout):
            return bool(lock.acquire(timeout=STALE_SECONDS))
    return False


def _read_heartbeat(path: Path) -> int:
    with suppress(OSError), path.open("rb"):  # opening it revalidates a network file system's attribute cache
        return path.stat().st_mtime_ns
    return 0


def _send_heartbeats(path: Path, is_released: Event) -> None:
    while not is_released.wait(HEARTBEAT_SECONDS):
        with suppress(OSError):
            path.touch(PRIVATE_FILE_MODE)
