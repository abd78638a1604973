"""OpenMP's threads do not survive a fork, and a child that waits for them hangs."""

import contextlib
import os
import sys
from collections.abc import Iterator


def _was_forked_by_multiprocessing() -> bool:
    """For a child that imports this package only after the fork."""
    if (multiprocessing := sys.modules.get("multiprocessing")) is None or multiprocessing.parent_process() is None:
        return False
    kind = type(multiprocessing.current_process()).__name__
    return kind == "ForkProcess" or (kind != "SpawnProcess" and multiprocessing.get_start_method(True) == "fork")


_forked = _was_forked_by_multiprocessing()


def _after_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_forked() -> bool:
    return _forked


@contextlib.contextmanager
def one_thread_if_forked() -> Iterator[None]:
    """Keeps torch's own operations off the dead threads, and then puts its setting back."""
    import torch

    if not is_forked() or (threads := torch.get_num_threads()) == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
