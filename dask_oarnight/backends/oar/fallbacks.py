"""What to submit instead, when a site's admission rules refuse something that we added. Pure functions.

Sites word their rules as they like, so the refusal only decides the order in which these are tried.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from datetime import timezone
from itertools import combinations

from dask_oarnight.backends.base import Fallback, Submission
from dask_oarnight.backends.oar import commands
from dask_oarnight.backends.oar.commands import DEADLINE, GPU_FILTER, HOOK, POSTPONE

_NIGHT = "night"
_NOTES = {
    GPU_FILTER: "The site refused the filter 'gpu IS NOT NULL', so the job has 'gpu_count > 0'.",
    HOOK: "The site refused --notify exec:. If the job is killed, nothing follows it until 'oarnight deploy'.",
    DEADLINE: "The site refused the job type deadline, so the supervisor holds the job to its window.",
    POSTPONE: "The site refused the job type postpone, so the job is an advance reservation.",
    _NIGHT: "The site refused the job type night, so the job is held to tonight by its dates.",
}
_SITES_OWN_RULE = re.compile(r"admission|job type|notify|\bgpu\b", re.IGNORECASE)


def _added(submission: Submission, now: float) -> list[str]:
    """What the submission has that the user did not ask for."""
    types = {name.partition("=")[0] for name in commands.timing_types(submission, timezone.utc, now)}
    if _NIGHT in types:
        types |= {DEADLINE, POSTPONE} if submission.window.start > now else {DEADLINE}
    present = {
        GPU_FILTER: any(level == "gpu" for level, _ in commands.node_share(submission.request).levels),
        HOOK: bool(submission.hook),
        _NIGHT: _NIGHT in types,
        DEADLINE: DEADLINE in types,
        POSTPONE: POSTPONE in types and submission.window.booking == "batch",
    }
    return [name for name, is_present in present.items() if is_present]


def _without(submission: Submission, avoided: Collection[str]) -> Submission:
    window = submission.window
    if _NIGHT in avoided:
        window = replace(window, site_night=False)
    if POSTPONE in avoided:
        window = replace(window, booking="reserve", site_night=False, deadline=None)
    hook = None if HOOK in avoided else submission.hook
    return replace(submission, window=window, hook=hook, avoided=frozenset(avoided))


def fallbacks(refused: Submission, refusal: str, now: float) -> list[Fallback]:
    """Each plainer submission: first those without what the refusal names, then those that give up least."""
    own_types = commands.job_types(refused.request)
    blames_user = any(re.search(rf"type\W+{re.escape(name)}\b", refusal) for name in own_types)
    if blames_user or not _SITES_OWN_RULE.search(refusal):
        return []
    added = _added(refused, now)
    named = {name for name in added if name in refusal.lower()}
    choices = [choice for size in range(len(added)) for choice in combinations(added, size + 1)]
    choices.sort(key=lambda choice: (not named.issubset(choice), POSTPONE in choice, len(choice)))
    found, seen = [], [commands.options(refused, timezone.utc, now)]
    for choice in choices:
        plainer = _without(refused, choice)
        if (options := commands.options(plainer, timezone.utc, now)) not in seen:
            seen.append(options)
            found.append(Fallback(plainer, tuple(_NOTES[name] for name in choice)))
    return found


def needs_postponing(refused: Submission, refusal: str, now: float) -> bool:
    """Whether the same job may be accepted once its window has opened."""
    types = commands.timing_types(refused, timezone.utc, now)
    return POSTPONE in refusal and any(name.startswith(POSTPONE) for name in types)
