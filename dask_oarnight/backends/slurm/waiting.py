"""Why Slurm has not started a job, in plain words."""

import re

# By the pattern of Slurm's own word. The first that matches counts.
_NEVER = {
    r"(QOS|Assoc)Max.*Per(Job|Node)(Limit)?|QOSMin.*": "it is outside a limit of its QOS or account",
    r"Partition(Time|Node)Limit|PartitionConfig": "it is outside a limit of its partition",
    r"BadConstraints": "no node meets its constraints",
    r"DependencyNeverSatisfied": "a job that it depends on has failed",
    r"Invalid(Account|QOS)|(Account|QOS)NotAllowed": "its account or QOS is not allowed",
    r"JobHeld.*|launch failed requeued held": "it is held",
    r"(QOS|Assoc)Grp(?!.*Run).*(Minutes|Wall).*": "the account's hours are used up",
}
_FOR_NOW = {
    r"Priority": "jobs with a higher priority come first",
    r"Resources": "other jobs have its nodes",
    r"ReqNodeNotAvail.*[Rr]eserv.*|Reservation": "its nodes are reserved, perhaps for maintenance",
    r"ReqNodeNotAvail.*|NodeDown|Nodes required .*": "its nodes are down, drained or kept for other jobs",
    r"(QOS|Assoc).*": "you or your group already use all that the site allows at once",
    r"Partition(Down|Inactive)": "its partition is closed",
    r"Dependency": "a job that it depends on has not ended",
    r"Licenses": "no licence is free",
}
# It waits for its window, or for the scheduler's first look.
_NO_NEWS = ("", "None", "BeginTime")


def in_words(reason: str) -> str:
    if reason in _NO_NEWS:
        return ""
    for meanings, lead in ((_NEVER, "Slurm will not start it as it is"), (_FOR_NOW, "It waits")):
        for pattern, meaning in meanings.items():
            if re.fullmatch(pattern, reason):
                return f"{lead}: {meaning} ({reason})."
    return f"It waits, and Slurm gives this reason: {reason}."
