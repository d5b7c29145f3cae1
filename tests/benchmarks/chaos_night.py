"""One short run with seeded faults, and the verdict on how it bore them."""

import json
import random
import re
import time
from bisect import bisect
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from dask_oarnight.runs.states import LIVE

TASKS = 20
# Each of two workers may lose a task that it was saving, and one that it had begun.
MOST_REPEATS_PER_FAULT = 4
SCRIPT = """
    import os, socket, subprocess, time
    import gate
    gate.tally("scripts", f"{socket.gethostname().partition('.')[0]} {os.getpid()}")
    from dask_oarnight import checkpointed, current_run

    def misbehave(number):
        if number >= FLOODS_FROM:
            os.write(1, b"a flood of output\\n" * 300_000)
        if number == GREEDY and not (IS_FED_ONCE and os.path.exists("fed")):
            gate.mark("fed")
            held = b"x" * 450 * 10**6
            time.sleep(2)

    def store(number, result):
        (folder := current_run().scratch_directory / "out").mkdir(exist_ok=True)
        for index in range(number * PARTS, (number + 1) * PARTS):
            if index % 2:
                (folder / f"result_{index}.txt").write_text(str(sum(result)))
            else:
                (folder / f"part.{index}.csv").write_text(f"{sum(result)} from {socket.gethostname()}")
        gate.tally(folder / "log.txt", number)

    @DECORATOR
    def work(number):
        misbehave(number)
        if HAS_SIMULATOR:
            simulator = f"sleep 0.3; echo $(({number} * {number} * {number} + SEED)) >simulated.{number}"
            subprocess.run(simulator, shell=True, check=True)
            value = int(open(f"simulated.{number}").read())
        else:
            time.sleep(0.3)
            value = number**3 + SEED
        gate.tally("ran", f"{number} {time.time()}")
        return [value] * 500

    def as_a_rank(rank, size):
        for number in range(rank, TASKS, size):
            store(number, result := work(number))
            gate.mark(f"sum.{number}", sum(result))
        for number in range(TASKS):
            gate.wait_for(f"sum.{number}")
        return [int(open(f"sum.{number}").read()) for number in range(TASKS)]

    def with_dask():
        from distributed import Client
        client = Client()
        results = client.gather(client.map(work, range(TASKS)))
        if PARTS:
            client.gather(client.map(store, range(TASKS), results))
        return [sum(result) for result in results]

    sums = as_a_rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if HAS_RANKS else with_dask()
    gate.mark("result", [VERSION, sums])
"""
FOLLOWER = """
    import gate, glob
    gate.tally("followed", f"{open('result').read()} {len(glob.glob('out/[!l]*'))}")
"""
# While the file "broken" is there, it says how batch commands fail.
BREAKABLE = """
    case $(cat {broken} 2>/dev/null) in
    error) echo "The server is having a bad day" >&2; exit 1 ;;
    silence) exit 0 ;;
    nonsense) echo "<h1>Maintenance | tonight</h1>"; exit 0 ;;
    lost-answer) /usr/bin/{name} "$@" >/dev/null 2>&1; exit 124 ;;
    esac
    exec /usr/bin/{name} "$@"
"""
# Kills are of many kinds, so they are drawn more often.
FAULTS = ["kill"] * 3 + ["cut_off", "pre_empt", "fill_disk", "break_commands", "crowd"]
TASKS_FAULTS = ["flood_logs", "exhaust_memory"]
BOOKED, STARTED, SCRIPT_BEGUN, STAGING_OUT = -2, -1, 0, TASKS + 1
# What the reason of an attempt that did not complete must say, for one of the faults that struck.
NAMED_BY = {
    "kill": r"killed|SIGKILL|is lost|was lost|EXIT_VALUE_OAREXEC",
    "cut_off": r"is lost|was lost|is unreachable|a node failed|PING_CHECKER|did not start|not be reached",
    "pre_empt": "pre-empted",
    "fill_disk": r"disk was full|No space left",
    "break_commands": r"bad day|did not start|did not say why",
    "exhaust_memory": r"Memory ran out.*task work-.*limit is",
}
# What it may say only if that fault struck.
BLAMES = {"exhaust_memory": r"[Mm]emory", "fill_disk": r"was full|No space", "pre_empt": "pre-empted"}


@dataclass
class Outcome:
    seed: int
    label: str
    # Those that struck, each as its kind and what it hit.
    faults: list = field(default_factory=list)
    attempts: list = field(default_factory=list)
    reasons: list = field(default_factory=list)
    # What the user had to type in the morning.
    commands: list = field(default_factory=list)
    repeats: int = 0
    problems: list = field(default_factory=list)


def wait(condition, seconds, pause=0.1):
    give_up = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < give_up:
        time.sleep(pause)
    return value


class Night:
    def __init__(self, seed, cluster):
        self.seed, self.cluster, self.site = seed, cluster, cluster.fresh_site()
        self.random = random.Random(seed)
        self.shape = self.random.choice(["tasks", "tasks", "simulator", "ranks", "chain"])
        self.saver = self.random.choice(
            ["checkpointed", "checkpointed" if self.shape == "ranks" else "autosave"]
        )
        self.stages_out = self.random.random() < 0.5
        self.outcome = Outcome(
            seed, f"{type(cluster).__name__}, {self.shape}, {self.saver}{', stage_out' * self.stages_out}"
        )
        # The versions of the code that may run, and the endings that "status" gave during the night.
        self.versions, self.endings = {1}, set()
        # Whether the script was killed, or a task made too large for any worker.
        self.may_fail = False

    def plan(self):
        """Each fault comes at a stage of the run's progress, and then after a delay."""
        stages = [BOOKED, STARTED, STARTED, SCRIPT_BEGUN, *range(1, TASKS, 3), TASKS]
        stages += [STAGING_OUT] * 8 * self.stages_out
        chosen = sorted(self.random.choice(stages) for _ in range(self.random.randint(1, 3)))
        if self.random.random() < 0.4:  # The others then strike during the recovery from the first.
            chosen = chosen[:1] * len(chosen)
        delays = [self.random.uniform(0, 0.5), self.random.uniform(0, 3), self.random.uniform(0, 3)]
        # No nanny holds a rank to a limit.
        own = TASKS_FAULTS[:1] if self.shape == "ranks" else TASKS_FAULTS
        return [
            (stage, delay, self.random.choice(FAULTS + own * (stage < TASKS - 5)))
            for stage, delay in zip(chosen, delays, strict=False)
        ]

    def play(self):
        plan = self.plan()
        stages = {kind: max(stage, 0) for stage, _, kind in plan}
        # These faults are written into the script.
        self.vices = {
            "FLOODS_FROM": stages.get("flood_logs", TASKS),
            "GREEDY": stages.get("exhaust_memory"),
            "IS_FED_ONCE": self.random.random() < 0.5,
        }
        self.book(stages.keys())
        with ThreadPoolExecutor() as pool:
            harms = []
            for stage, delay, kind in plan:
                wait(lambda: self.progress() >= stage or not self.is_live(), 120, 0.05)  # noqa: B023
                time.sleep(delay)
                harms.append(pool.submit(self.strike, kind, stage, random.Random(self.random.random())))
            for harm in harms:
                harm.result()
        self.morning()
        return self.outcome

    def book(self, kinds):
        site = self.site
        for name in self.cluster.commands:
            site.stand_in(name, BREAKABLE.format(broken=site.inside / "broken", name=name))
        flags = ["--nodes", 2, "--cores", 1, "--max-attempts", 5, "--stop-margin", "15s"]
        flags += ["--autosave"] if self.saver == "autosave" else []
        flags += ["--ranks-per-node", 1] if self.shape == "ranks" else []
        flags += self.cluster.pre_emptible if "pre_empt" in kinds else ()
        flags += ["--memory", "400MB"] if "exhaust_memory" in kinds else []
        # Enough files for the copying to last, unless they must fit the small disk.
        self.parts = self.stages_out * (5 if "fill_disk" in kinds else 400)
        if self.stages_out:
            flags += ["--stage-out", "out"]
            if "fill_disk" in kinds:
                (self.cluster.disk / "out").mkdir()
                (self.cluster.disk / "out").chmod(0o777)
                (site.directory / "out").symlink_to(self.cluster.disk_inside / "out")
        self.out = self.cluster.disk / "out" if "fill_disk" in kinds else site.directory / "out"
        self.run = site.submit(self.source(1), *flags)
        self.folder = site.folder(self.run)
        if self.shape == "chain":
            flags = ["--after", self.run, "--nodes", 1, "--cores", 1, "--no-dask", "--max-attempts", 5]
            self.follower = site.submit(FOLLOWER, *flags, name="follower.py")

    def source(self, version):
        decorator = "checkpointed" if self.saver == "checkpointed" else "(lambda function: function)"
        values = {"DECORATOR": decorator, "SEED": self.seed, "TASKS": TASKS, "VERSION": version}
        values |= {"PARTS": self.parts, **self.vices}
        values |= {"HAS_SIMULATOR": self.shape == "simulator", "HAS_RANKS": self.shape == "ranks"}
        return re.sub("|".join(values), lambda name: str(values[name[0]]), SCRIPT)

    def progress(self):
        if self.site.lines("result"):
            return STAGING_OUT
        if self.site.lines("scripts"):
            return len(self.site.lines("ran"))
        return STARTED if self.folder.history().attempt(1).started else BOOKED

    def is_live(self):
        return self.folder.history().status in LIVE

    def strike(self, kind, stage, chance):
        is_staging = stage == STAGING_OUT and self.is_live()
        if (details := getattr(self, kind)(chance)) is not None:
            self.outcome.faults.append((kind, details + " (in stage_out)" * is_staging))

    def kill(self, chance):
        if not (found := wait(self.cluster.processes, 10, 0.3)):
            return None
        host, pid, line = found[int(chance.random() * len(found))]
        self.cluster.root(host, "sh", "-c", f"kill -KILL {pid} || :")
        self.may_fail |= f"{host} {pid}" in self.site.lines("scripts") or "night script" in line
        return f"{host}: {re.sub(r'/[^ ]*/', '', line)[:60]}"

    def cut_off(self, chance):
        hosts = self.folder.history().current.hosts or self.cluster.nodes
        host, seconds = hosts[int(chance.random() * len(hosts))].partition(".")[0], chance.uniform(3, 45)
        self.cluster.root(host, "ip", "link", "set", "eth0", "down")
        time.sleep(seconds)
        self.cluster.root(host, "ip", "link", "set", "eth0", "up")
        return f"{host} for {seconds:.0f} s"

    def pre_empt(self, chance):
        self.cluster.pre_empt()
        return ""

    def fill_disk(self, chance):
        filler, seconds = self.cluster.disk / f"filler-{chance.random()}", chance.uniform(1, 15)
        give_up = time.monotonic() + seconds
        with open(filler, "wb", buffering=0) as file:
            while time.monotonic() < give_up:
                with suppress(OSError):  # It is full.
                    file.write(bytes(8 << 20))
                time.sleep(1)
        filler.unlink()
        return f"for {seconds:.0f} s"

    def flood_logs(self, chance):
        """Each task prints more than the runs' disk holds."""
        return f"from task {self.vices['FLOODS_FROM']}"

    def exhaust_memory(self, chance):
        self.may_fail |= not self.vices["IS_FED_ONCE"]
        return f"in task {self.vices['GREEDY']}, {'once' if self.vices['IS_FED_ONCE'] else 'each time'}"

    def break_commands(self, chance):
        way, seconds = chance.choice(["error", "silence", "nonsense", "lost-answer"]), chance.uniform(3, 20)
        self.site.write("broken", way)
        time.sleep(seconds)
        self.site.write("broken")
        return f"{way} for {seconds:.0f} s"

    def crowd(self, chance):
        version = max(self.versions) + 1
        self.versions.add(version)
        self.site.write("script.py", self.source(version))
        commands = [["status", "--json", self.run], ["update", self.run], ["deploy"]]
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(lambda words: self.site.oarnight(*words, code=None), commands))
        self.outcome.problems += [result.stderr for result in results if "Traceback" in result.stderr]
        status, update, _ = results
        if status.returncode == 0 and (told := json.loads(status.stdout)[0]["status"]) not in LIVE:
            self.endings.add(told)
        if update.returncode == 0:
            self.versions = {later for later in self.versions if later >= version}
        return "update refused" if update.returncode else "updated"

    def is_idle(self):
        self.cluster.revive_nodes()
        return not self.cluster.live_jobs() and not self.cluster.processes()

    def is_left_to_the_follower(self):
        if self.shape != "chain" or self.site.folder(self.follower).history().status != "BOOKED":
            return False
        jobs = {attempt.job_id for attempt in self.folder.history().attempts}
        return jobs.isdisjoint(self.cluster.live_jobs()) and not self.cluster.processes()

    def is_over(self):
        # If no booker could move it as the first stage ended, the second rightly waits for its booked time.
        if not wait(lambda: not self.is_left_to_the_follower(), 20, 1.5):
            self.cluster.bring_forward(self.site.folder(self.follower).history().current.job_id)
        return self.is_idle() and self.is_idle()

    def settle(self):
        """The status, once no job and no process is left. Until then no command of ours helps the run along."""
        wait(lambda: not self.is_live(), 15)
        # OAR takes nearly six minutes to give up a job whose executor has died.
        if not wait(self.is_over, 420, 1.5):
            self.outcome.problems.append(f"left: {self.cluster.live_jobs()} {self.cluster.processes()}")
        return self.site.status(self.run)

    def morning(self):
        outcome, status = self.outcome, self.settle()
        kinds = [kind for kind, _ in outcome.faults]
        is_false = status["status"] in ("RUNNING", "CANCELLED", "TIMED_OUT") or self.endings - {
            status["status"]
        }
        if is_false or (status["status"] == "FAILED" and not self.may_fail):
            outcome.problems.append(
                f"false status: {status['status']} {self.endings or ''} {status['reason']}"
            )
        while status["status"] != "COMPLETED" and len(outcome.commands) < 2 and not outcome.problems:
            command = ["deploy"] if status["status"] in LIVE else ["resume", self.run]
            if command[0] == "resume" and "exhaust_memory" in kinds:
                command += ["--memory", "800MB"]
            outcome.commands.append(f"{command[0]} ({status['status']}: {status['reason']})")
            self.site.oarnight(*command, code=None)
            status = self.settle()
        outcome.attempts = [attempt["status"] for attempt in status["attempts"]]
        self.check_reasons(kinds)
        if outcome.problems:
            return
        expected = [500 * (number**3 + self.seed) for number in range(TASKS)]
        result = self.site.lines("result")
        if status["status"] != "COMPLETED" or result not in [[str([v, expected])] for v in self.versions]:
            outcome.problems.append(f"wrong or no result: {status['status']} {result}")
        staged = {path.name: path.read_text().partition(" ")[0] for path in self.out.glob("[!.l]*")}
        wanted = {
            f"result_{n}.txt" if n % 2 else f"part.{n}.csv": str(expected[n // self.parts])
            for n in range(TASKS * self.parts)
        }
        logged = {int(row) for path in self.out.glob("log*.txt") for row in path.read_text().split()}
        if self.stages_out and logged != set(range(TASKS)):
            outcome.problems.append(f"stage_out: the nodes' logs hold only {sorted(logged)}")
        if staged != wanted:
            outcome.problems.append(
                f"stage_out: {sorted(staged.items() ^ wanted.items())[:5]} of {len(staged)}"
            )
        if self.shape == "chain":
            self.check_follower(f"{''.join(result)} {len(wanted)}")
        ran = self.site.lines("ran")
        outcome.repeats = len(ran) - TASKS
        # Autosave loads values in a later job only: within one, Dask computes again what a lost worker held.
        starts = [attempt.started.start for attempt in self.folder.history().attempts if attempt.started]
        in_each_job = {(number, bisect(starts, float(moment))) for number, moment in map(str.split, ran)}
        lost = len(in_each_job) - TASKS if self.saver == "autosave" else outcome.repeats
        if lost > MOST_REPEATS_PER_FAULT * len(kinds) and "fill_disk" not in kinds:
            outcome.problems.append(f"lost results: {lost} tasks were done again")

    def check_follower(self, expected):
        """Whenever it ran, the first stage must have been whole."""
        status = self.site.status(self.follower)
        if status["status"] != "COMPLETED":
            command = ["deploy"] if status["status"] in LIVE else ["resume", self.follower]
            self.outcome.commands.append(
                f"{command[0]} (the follower is {status['status']}: {status['reason']})"
            )
            self.site.oarnight(*command, code=None)
            self.settle()
            status = self.site.status(self.follower)
        if status["status"] != "COMPLETED" or set(self.site.lines("followed")) != {expected}:
            self.outcome.problems.append(
                f"the follower is {status['status']}, and saw {self.site.lines('followed')}"
            )

    def check_reasons(self, kinds):
        outcome, attempts = self.outcome, self.folder.history().attempts
        outcome.reasons = [
            each.outcome.reason or "" for each in attempts if each.outcome and each.status != "COMPLETED"
        ]
        for reason in outcome.reasons:
            if not any(re.search(NAMED_BY[kind], reason, re.DOTALL) for kind in NAMED_BY.keys() & kinds):
                outcome.problems.append(f"names no fault that struck: {reason}")
            if any(re.search(BLAMES[kind], reason) for kind in BLAMES.keys() - kinds):
                outcome.problems.append(f"names a fault that did not strike: {reason}")
