"""Stands in for PBS, which no distribution packages: ``pbs_stand_in.py PRODUCT SPOOL COMMAND ARGS...``.

Its answers are the captures of real servers, with our job's values filled in, and it really runs the jobs.
It follows the default settings: nodes may not submit, OpenPBS keeps no history, and Torque gives no grace.
No capture holds qselect, Torque's ``pbsnodes -x`` and ``qstat -B``, or a job while it is being deleted.
"""

import getopt
import json
import os
import pwd
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

CAPTURES = Path(__file__).parents[1] / "fixtures" / "pbs"
HOSTS = ["node1", "node2"]
_RESOURCES = {
    "openpbs": {"select", "place", "walltime", "min_walltime", "max_walltime"},
    "torque": {"nodes", "walltime", "mem"},
}


def captured(transcript, command):
    """The first answer to that command in a transcript."""
    path = CAPTURES / transcript
    answer = re.search(rf"(?ms)^\$ {re.escape(command)}\n(.*?)^\[rc (\d+)\]", path.read_text())
    streams = dict(re.findall(r"(?ms)^\[(stdout|stderr)\]\n(.*?)(?=^\[stderr\]|\Z)", answer[1]))
    if elsewhere := re.match(r"\[stdout in (.*)\]", answer[1]):
        streams["stdout"] = path.with_name(elsewhere[1]).read_text()
    words = command.removeprefix("timeout 30 ").removeprefix("timeout 60 ").split()
    return subprocess.CompletedProcess(
        words, int(answer[2]), streams.get("stdout", ""), streams.get("stderr", "")
    )


class Server:
    def __init__(self, product, spool):
        self.product, self.spool, self.is_pro = product, Path(spool), product == "openpbs"

    def replay(self, pro, torque):
        transcript, command = pro if self.is_pro else torque
        result = captured(f"{self.product}/{transcript}", command)
        print(result.stdout, end="")
        print(result.stderr, end="", file=sys.stderr)
        sys.exit(result.returncode)

    def jobs(self):
        return {path.stem: json.loads(path.read_text()) for path in self.spool.glob("*.json")}

    def live(self):
        return {job_id: job for job_id, job in self.jobs().items() if job["state"] != "C"}

    def is_deleted(self, job_id):
        return (self.spool / f"{job_id}.deleted").exists()

    def save(self, job_id, job):
        (self.spool / f"{job_id}.new").write_text(json.dumps(job))
        (self.spool / f"{job_id}.new").rename(self.spool / f"{job_id}.json")

    def qsub(self, *words):
        if "PBS_JOBID" in os.environ:
            self.replay(
                (
                    "qsub-from-job.txt",
                    "qsub -N next -W depend=afterany:$PBS_JOBID -a 202612262200.00 true.sh",
                ),
                ("job-environment.txt", "qsub ~/proj/true.sh"),
            )
        pairs, () = getopt.getopt(words, "A:M:N:W:a:j:l:m:o:q:r:")
        options = dict(pairs)
        limits = dict(part.split("=", 1) for o, value in pairs if o == "-l" for part in value.split(","))
        if options.get("-q", "workq") != "workq":
            self.replay(
                ("qsub-refused.txt", "qsub -q nosuch true.sh"), ("qsub.txt", "qsub -q nosuch sleep.sh")
            )
        if limits.keys() - _RESOURCES[self.product]:
            self.replay(
                ("qsub-refused.txt", "qsub -l nosuch=1 true.sh"), ("qsub.txt", "qsub -l nosuch=1 sleep.sh")
            )
        share = limits.get("select") or limits["nodes"]
        hosts = re.findall(r"node\d", share) or HOSTS[: int(share.partition(":")[0])]
        if self.is_pro and "scatter" not in limits.get("place", ""):
            hosts = hosts[:1] * len(hosts)
        job_id = f"{os.getpid()}.front"
        job = {
            "name": options["-N"],
            "arguments": words,
            "after": options.get("-W", "").partition("afterany:")[2],
            "begin": int(time.mktime(time.strptime(options["-a"], "%Y%m%d%H%M.%S")))
            if "-a" in options
            else 0,
            "walltime": limits["walltime"],
            "hosts": hosts,
            "cores": int(re.search(r"(?:ncpus|ppn)=(\d+)", share)[1]),
            "script": sys.stdin.read(),
        }
        self.save(job_id, job | {"state": "H" if job["after"] else "W" if job["begin"] else "Q"})
        with open(options["-o"], "a") as log:
            keeper = [sys.executable, "-IS", __file__, self.product, self.spool, "keep", job_id]
            subprocess.Popen(keeper, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        print(job_id)

    def keep(self, job_id):
        job, deleted = self.jobs()[job_id], (self.spool / f"{job_id}.deleted").exists
        while not deleted() and (
            time.time() < job["begin"] or job["after"] in self.live() or (self.spool / "busy").exists()
        ):
            time.sleep(0.2)
        if not deleted():
            process = self._start(job_id, job)
            job |= {"state": "R", "start": int(time.time()), "session": process.pid}
            self.save(job_id, job)
            while process.poll() is None and not deleted():
                time.sleep(0.2)
            if deleted():
                _signal_session(process.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(19 if self.is_pro else 0)
            _signal_session(process.pid, signal.SIGKILL)
            code = process.wait()
            job["exit"] = 271 if deleted() else code if code >= 0 else 256 - code
        self.save(job_id, job | {"state": "C", "end": int(time.time())})

    def _start(self, job_id, job):
        node_file, script = self.spool / f"{job_id}.nodes", self.spool / f"{job_id}.sh"
        node_file.write_text(
            "".join(f"{host}\n" * (1 if self.is_pro else job["cores"]) for host in job["hosts"])
        )
        script.write_text(job["script"])
        environment = {"HOME": os.environ["HOME"], "PATH": "/bin:/usr/bin", "PBS_JOBID": job_id}
        environment["PBS_NODEFILE"] = str(node_file)
        if self.is_pro:
            environment["NCPUS"] = str(job["cores"])
        return subprocess.Popen(
            ["sh", script], env=environment, cwd=os.environ["HOME"], start_new_session=True
        )

    def qstat(self, *words):
        if words == ("--version",):
            self.replay(*[("version.txt", "qstat --version")] * 2)
        if words[0] == "-B":
            print((CAPTURES / "openpbs/qstat-server.json").read_text() if self.is_pro else "Server: front")
            return
        form = ("-f", "-F", "json") if self.is_pro else ("-f", "-x")
        assert words[: len(form)] == form, words
        known, asked = self.live() if self.is_pro else self.jobs(), words[len(form) :]
        found = {job_id: known[job_id] for job_id in asked if job_id in known}
        if self.is_pro:
            answer = json.loads(captured("openpbs/history-off.txt", "qstat -f -F json 9999.front").stdout)
            records = {job_id: _pro_record(job, self.is_deleted(job_id)) for job_id, job in found.items()}
            print(json.dumps(answer | ({"Jobs": records} if records else {}), indent="\t"))
        else:
            print("".join(_torque_record(*item) for item in found.items()), end="")
        source = ("openpbs/history-off.txt", "qstat -f -F json 9999.front")
        unknown = captured(*(source if self.is_pro else ("torque/status.txt", "qstat -f -x 9999.front")))
        for job_id in set(asked) - found.keys():
            print(unknown.stderr.replace("9999.front", job_id), end="", file=sys.stderr)
        sys.exit(unknown.returncode if len(found) < len(asked) else 0)

    def qselect(self, *words):
        options = dict(getopt.getopt(words, "u:s:N:")[0])
        for job_id, job in (self.live() if self.is_pro else self.jobs()).items():
            if job["state"] in options.get("-s", job["state"]) and job["name"] == options.get(
                "-N", job["name"]
            ):
                print(job_id)

    def qdel(self, job_id):
        if job_id not in self.live():
            self.replay(("history-off.txt", "qdel 130.front"), ("status.txt", "qdel 15.front"))
        (self.spool / f"{job_id}.deleted").touch()

    def qsig(self, _, name, job_id):
        _signal_session(self.live()[job_id]["session"], signal.Signals[name])

    def pbsnodes(self, *words):
        assert words == (("-a", "-F", "json") if self.is_pro else ("-x",)), words
        nodes = "".join(f"<Node><name>{host}</name><state>free</state><np>2</np></Node>" for host in HOSTS)
        print((CAPTURES / "openpbs/pbsnodes.json").read_text() if self.is_pro else f"<Data>{nodes}</Data>")

    def pbsdsh(self, option, index, dashes, *command):
        assert (option, dashes) == ("-n", "--")
        host = Path(os.environ["PBS_NODEFILE"]).read_text().split()[int(index)]
        environment = {name: os.environ[name] for name in ("HOME", "PBS_JOBID")}
        environment |= {"PATH": "/bin:/usr/bin", "STAND_IN_HOST": host}
        if code := subprocess.run(command, env=environment, cwd=os.environ["HOME"]).returncode:
            print(f"pbsdsh: task 0x00000000 exit status {code}")

    def ssh(self, *words):
        """To the frontend, where no job's variable follows."""
        _, *command = words[words.index("--") + 1 :]
        os.execve("/bin/sh", ["sh", "-c", " ".join(command)], {n: os.environ[n] for n in ("HOME", "PATH")})


def _signal_session(session, number):
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if os.getsid(pid) == session:
                os.kill(pid, number)


def _pro_record(job, is_deleted):
    running = job["state"] == "R"
    capture = CAPTURES / f"openpbs/qstat-{'running' if running else 'waiting'}.json"
    (record,) = json.loads(capture.read_text())["Jobs"].values()
    record |= {"Job_Name": job["name"], "job_state": job["state"]}
    record["Resource_List"]["walltime"] = job["walltime"]
    record.pop("Execution_Time", None)
    if is_deleted:
        record["comment"] = (
            f"{record.get('comment')} and terminated by {pwd.getpwuid(os.getuid()).pw_name}@front"
        )
    if running:
        record["stime"] = time.ctime(job["start"])
        record["exec_host"] = "+".join(f"{host}/0*{job['cores']}" for host in job["hosts"])
        record["exec_vnode"] = "+".join(f"({host}:ncpus={job['cores']})" for host in job["hosts"])
    elif job["begin"]:
        record["Execution_Time"] = time.ctime(job["begin"])
    return record


def _torque_record(job_id, job):
    capture = {"R": "running", "C": "finished"}.get(job["state"], "waiting")
    record = (CAPTURES / f"torque/qstat-{capture}.xml").read_text()
    values = {
        "Job_Id": job_id,
        "Job_Name": job["name"],
        "job_state": job["state"],
        "walltime": job["walltime"],
    }
    values |= {"Execution_Time": job["begin"] or None, "start_time": job.get("start")}
    values |= {"exit_status": job.get("exit"), "comp_time": job.get("end")}
    for tag, value in values.items():
        record = re.sub(rf"<{tag}>.*?</{tag}>", "" if value is None else f"<{tag}>{value}</{tag}>", record)
    return record


if __name__ == "__main__":
    getattr(Server(*sys.argv[1:3]), sys.argv[3])(*sys.argv[4:])
