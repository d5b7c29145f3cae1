"""A batch system may warn of a job's end with a signal to each of its processes. Ours live on, for the clean stop."""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path
from types import FrameType

from dask_oarnight.backends.base import WARNING_SIGNAL
from dask_oarnight.transport import messages
from dask_oarnight.transport.link import BlockingLink

SIGNALS = (signal.SIGTERM, WARNING_SIGNAL)


def heed(supervisor: tuple[str, int], certificate: Path, is_vital: bool = False) -> None:
    """Unless the supervisor says that the run is stopping, each signal then does what it did before.

    A SIGTERM to one worker, or to the script, is meant for it alone. One to a vital process is meant for the job.
    """
    before = {number: signal.getsignal(number) for number in SIGNALS}

    def is_spared(number: int) -> bool:
        with suppress(OSError, ValueError):  # The supervisor has gone.
            link = BlockingLink(supervisor, certificate)
            link.send(messages.Warned(number, is_vital or number == WARNING_SIGNAL))
            (answer,) = link.receive_all(messages.Spared)
            return answer == messages.Spared(True)
        return False

    def handle(number: int, frame: FrameType | None) -> None:
        if is_spared(number):
            return
        usual = before[signal.Signals(number)]
        if callable(usual):
            usual(number, frame)
        elif usual != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    for number in SIGNALS:
        signal.signal(number, handle)
    not_in_forks(handle)


def not_in_forks(handler: object) -> None:
    """A fork must die of these signals as usual, even in a long compiled call."""
    masks = threading.local()

    def block() -> None:
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def forget() -> None:
        for number in SIGNALS:
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    # Blocked meanwhile, since Python drops a signal that reaches the fork before it is ready.
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=forget)


def outlive() -> None:
    """For a helper that ends when its parent does."""

    def ignore(*_: object) -> None:
        pass

    for number in SIGNALS:
        signal.signal(number, ignore)
    not_in_forks(ignore)
