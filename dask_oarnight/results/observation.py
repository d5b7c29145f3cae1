"""Works out a call's receipt, from the names that it holds and from what it was seen to do."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice

from dask_oarnight.results import stamps
from dask_oarnight.results.keys import Mentions
from dask_oarnight.results.places import Places, is_under
from dask_oarnight.results.receipt import Cover, FileEntry, FolderEntry, Receipt, Use
from dask_oarnight.results.stamps import Listing, Stamp
from dask_oarnight.results.validity import Validity, log_stamp
from dask_oarnight.results.watching import Watch

# A string is tried as a file's name if it has a slash or a suffix; as a folder's, if it has a suffix.
_FILE_NAME = re.compile(r"[^\n\0]{0,1000}(/[^\n\0/]{1,255}|\w\.[A-Za-z]\w{0,7})/?")
_SUFFIX = re.compile(r"\w\.[A-Za-z]\w{0,7}$")
_MOST_STRINGS = 64
# A call that holds more paths than this is not made to read them all.
_MOST_DIGESTED = 32


class CannotCheck(Exception):
    """No receipt could be trusted for this call."""


def likely_files(strings: Iterable[str]) -> list[str]:
    likely = (string for string in strings if len(string) < 1300 and _FILE_NAME.fullmatch(string))
    return list(islice(dict.fromkeys(likely), _MOST_STRINGS))


def named_paths(mentions: Mentions, places: Places) -> dict[str, bool]:
    """By absolute path: whether the call was surely given it as a file or folder to use."""
    named = {}
    for name in likely_files(mentions.strings):
        path = os.path.abspath(name)
        if _SUFFIX.search(path) or not os.path.isdir(path):
            named[path] = False
    for given, is_whole in mentions.paths.items():
        path = os.path.abspath(given)
        is_file_argument = given in mentions.in_arguments and not os.path.isdir(path)
        named[path] = named.get(path, False) or is_whole or is_file_argument
    return {path: is_sure for path, is_sure in named.items() if places.can_matter(path)}


class Observation:
    """Made just before the call, which then runs inside ``watch``."""

    def __init__(self, validity: Validity, mentions: Mentions) -> None:
        self._validity, self._places = validity, validity.places
        self.watch = Watch(self._places)
        self._named = named_paths(mentions, self._places) if mentions.paths or mentions.strings else {}
        self._files_before: dict[str, Stamp] = {}
        self._folders_before: dict[str, Listing] = {}
        self._as_path = {os.path.abspath(path) for path in mentions.paths}
        self._directory: str | None = None
        # Once there is a receipt: its files that appeared during the call, by means that cannot be watched.
        self.made_unseen: set[str] = set()
        if self._named:
            self._look_at_names(mentions)
        self._scratch_before = (
            validity.listings.of(self._places.scratch) if self._places.is_staged_out else None
        )
        validity.modules.refresh()

    def _look_at_names(self, mentions: Mentions) -> None:
        for path in self._named:
            if os.path.isdir(path):
                self._folders_before[path] = self._validity.listings.of(path)
            else:
                self._files_before[path] = self._stamp_named(path)
        if not all(map(os.path.isabs, [*map(str, mentions.paths), *likely_files(mentions.strings)])):
            self._directory = os.getcwd()

    def _stamp_named(self, path: str) -> Stamp:
        is_worth_reading = len(self._named) <= _MOST_DIGESTED and not self._validity.is_log(path)
        return stamps.stamp(path) if is_worth_reading else stamps.dates(path)

    def receipt(self) -> Receipt:
        """Once the call has ended. Raises ``CannotCheck``."""
        watch = self.watch
        if watch.has_failed:
            raise CannotCheck("its use of files could not be followed")
        receipt = self._own_receipt()
        for inner in reversed(watch.receipts):
            receipt.include(inner)
        return receipt

    def _own_receipt(self) -> Receipt:
        watch = self.watch
        receipt = Receipt(modules=[self._validity.modules.record()])
        if watch.saw_nothing and not self._named and not self._scratch_before:
            return receipt
        # Later entries know better.
        entries = {entry.path: entry for entry in (*self._named_files(), *self._seen_files())}
        for folder in self._named:
            if os.path.isdir(folder):
                receipt.folders += self._named_folder(folder, entries)
        receipt.folders += self._listed_folders()
        receipt.files = list(entries.values())
        receipt.files += self._staged_files()
        if (self._directory or watch.used_relative_path) and (receipt.files or receipt.folders):
            receipt.directory = self._directory or os.getcwd()
        return receipt

    def _named_files(self) -> Iterator[FileEntry]:
        watch = self.watch
        for path, before in self._files_before.items():
            if path in watch.appended and path not in watch.read:
                self._validity.mark_log(path)
            if path in watch.appended or path in watch.read or path in watch.written or os.path.isdir(path):
                continue
            use = Use.NAMED if self._named[path] else Use.MENTIONED
            if stamps.matches(path, before):
                yield FileEntry(path, use, before)
            elif before == stamps.ABSENT:
                if path in self._as_path or not self._places.is_temporary(path):
                    self.made_unseen.add(path)
                    yield FileEntry(path, use, self._stamp_named(path))
            elif path not in self._as_path and stamps.dates(path).size > before.size:
                self._validity.mark_log(path)
            else:
                # Either the call's output or an input that changed under it. The next call will tell.
                yield FileEntry(path, use, before)
        for path in map(os.path.abspath, likely_files(watch.commands)):
            is_new = path not in self._named and path not in watch.appended
            if is_new and self.is_lasting(path) and (found := stamps.stamp(path)).is_file:
                yield FileEntry(path, Use.MENTIONED, found)

    def is_lasting(self, path: str) -> bool:
        if not self._places.can_matter(path):
            return False
        return not self._places.is_temporary(path) or any(is_under(path, named) for named in self._named)

    def _seen_files(self) -> Iterator[FileEntry]:
        watch = self.watch
        for path, found in watch.read.items():
            # A child process can fill a temporary file, and a temporary folder goes with its files.
            is_passing = found.is_file and not os.path.exists(path) and not self.is_lasting(path)
            if path not in watch.written and found.size != stamps.NOT_A_FILE and not is_passing:
                yield FileEntry(path, Use.READ, stamps.stamp(path) if path in watch.appended else found)
        for path, existed in self._written():
            if self.is_lasting(path):
                found = stamps.stamp(path)
                if found.is_file or (existed and found == stamps.ABSENT):
                    yield FileEntry(path, Use.WRITTEN, found)

    def _written(self) -> Iterator[tuple[str, bool]]:
        for path, existed in self.watch.written.copy().items():
            yield path, existed
            # A folder that was moved into place. An unnamed temporary file opens its folder, which existed.
            if not existed and os.path.isdir(path) and not os.path.islink(path):
                for name in self._validity.listings.of(path, fresh=True).files:
                    yield os.path.join(path, name), False

    def _named_folder(self, folder: str, entries: dict[str, FileEntry]) -> list[FolderEntry]:
        """Adds to ``entries`` the files that appeared in it during the call, by unseen means."""
        watch, validity = self.watch, self._validity
        if any(is_under(path, folder) for path in watch.written) and not watch.has_children:
            return []  # Other tasks put their output there too.
        before = self._folders_before.get(folder)
        after = validity.listings.of(folder, fresh=watch.has_children)
        is_opened = any(is_under(path, folder) for path in (*watch.read, *watch.appended, *watch.written))
        if not after.is_whole:
            if is_opened:
                return []
            raise CannotCheck(f"{folder} holds too many files to check. Pass a smaller folder, or a string")
        made = [
            name for name in _differences(before, after) if os.path.join(folder, name) not in watch.appended
        ]
        if made and (watch.has_children or not is_opened):
            for path in (os.path.join(folder, name) for name in made):
                entries.setdefault(path, FileEntry(path, Use.NAMED, stamps.stamp(path)))
                self.made_unseen.add(path)
            is_opened = True
        if any(is_under(path, folder) for path in watch.written):
            return []
        cover = Cover.INPUTS if is_opened else Cover.TREE if self._named[folder] else Cover.TREE_SO_FAR
        return [validity.summary(folder, cover)]

    def _listed_folders(self) -> Iterator[FolderEntry]:
        watch = self.watch
        changed = {os.path.dirname(path) for path in (*watch.written, *watch.appended)}
        opened = changed | {os.path.dirname(path) for path in watch.read}
        for folder, names in watch.listed.copy().items():
            is_written = any(is_under(path, folder) for path in changed)
            if not self.is_lasting(folder) and (is_written or not os.path.isdir(folder)):
                continue
            if is_written:
                yield self._validity.summary(folder, Cover.NAMES)
                continue
            yield FolderEntry(folder, Cover.NAMES, 0, names)
            if folder not in opened:  # Compiled code may have read them.
                yield self._validity.summary(folder, Cover.FILES)

    def _staged_files(self) -> Iterator[FileEntry]:
        places, watch = self._places, self.watch
        if not self._scratch_before:
            return
        seen = dict.fromkeys(list(watch.appended), Use.STAGED_LOG)
        seen |= {path: Use.STAGED for path, _ in self._written()}
        for path, use in seen.items():
            name = places.staged_name(path)
            if name and (found := stamps.dates(path)).is_file:
                yield FileEntry(
                    name, use, stamps.stamp(path) if use is Use.STAGED else log_stamp(path, found.size)
                )
        after = self._validity.listings.of(places.scratch, fresh=watch.has_children)
        for name in _differences(self._scratch_before, after):
            path = os.path.join(places.scratch, name)
            if path not in seen and places.staged_name(path):
                yield FileEntry(name, Use.STAGED_UNSEEN, after.files[name])


def _differences(before: Listing | None, after: Listing) -> list[str]:
    """The files that are new or changed."""
    if before is after:
        return []
    known = before.files if before else {}
    return [name for name, found in after.files.items() if known.get(name) != found]
