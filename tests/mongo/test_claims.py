"""Who may take which entry, on a real mongod."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

import pytest
from support.mongo import SECRET, free_port

from dask_oarnight.campaigns.databases import parse
from dask_oarnight.campaigns.sacred_queue import LEASE, WAITING, Queue


def queue_of(mongod, *databases, statuses=WAITING, experiments=(), run="a", attempt=1):
    found = parse([mongod.url(database.name) for database in databases], [])
    return Queue(found, statuses, experiments, run=run, attempt=attempt)


def entry(number, status="QUEUED", name="mnist", **meta):
    return {"_id": number, "status": status, "experiment": {"name": name}, "meta": meta}


def drain(queue, first_task=1):
    taken = []
    while found := queue.claim(first_task + len(taken), {}):
        taken.append((found.index, found.id))
    return taken


def test_entries_come_by_priority_across_databases(mongod, database):
    other = mongod.new_database()
    database.runs.insert_many([entry(1, priority=-1), entry(2), entry(3, priority=2), entry(4, "FAILED")])
    other.runs.insert_many([entry(1, "INTERRUPTED", priority=5), entry(2, "RUNNING"), entry(3, priority=0)])
    assert drain(queue_of(mongod, database, other)) == [(1, 1), (0, 3), (0, 2), (1, 3), (0, 1)]


def test_racing_workers_never_share_an_entry(mongod, database):
    database.runs.insert_many([entry(number) for number in range(120)])
    queues = [queue_of(mongod, database, run=f"run{number}") for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        shares = list(pool.map(drain, queues))
    assert sorted(number for share in shares for _, number in share) == list(range(120))
    assert sum(map(bool, shares)) > 1


def test_filters_choose_entries(mongod, database):
    database.runs.insert_many(
        [entry(1), entry(2, "INTERRUPTED"), entry(3, name="mnist.2"), entry(4, name="x")]
    )

    def waiting(**options):
        return [found.id for found, _ in queue_of(mongod, database, **options).waiting()]

    assert waiting(statuses=["INTERRUPTED"]) == [2]
    assert waiting(statuses=["QUEUED"], experiments=["mnist*"]) == [1, 3]
    assert waiting(experiments=["x", "mnis."]) == [4]


def test_a_run_finishes_its_own_entries_but_not_in_the_same_job(mongod, database):
    database.runs.insert_one(entry(1))
    first = queue_of(mongod, database, statuses=["QUEUED"])
    first.release(first.claim(1, {}))
    assert database.runs.find_one()["status"] == "INTERRUPTED"
    assert drain(first, first_task=2) == []
    assert drain(queue_of(mongod, database, statuses=["QUEUED"], run="b")) == []
    assert drain(queue_of(mongod, database, statuses=["QUEUED"], attempt=2)) == [(0, 1)]


def test_a_task_that_runs_again_does_not_repeat_a_completed_entry(mongod, database):
    database.runs.insert_one(entry(1))
    queue = queue_of(mongod, database)
    queue.mark(queue.claim(1, {}), status="COMPLETED")
    assert queue.claim(1, {}) is None
    assert database.runs.find_one()["status"] == "COMPLETED"


def test_a_strangers_claim_holds_until_its_lease_ends(mongod, database, tmp_path):
    database.runs.insert_many([entry(1), entry(2, "RUNNING")])
    stranger, ours = queue_of(mongod, database, run="b"), queue_of(mongod, database)
    stranger.mark(stranger.claim(1, {}), status="RUNNING")
    long_ago = {"$set": {"oarnight.renewed": datetime.now(timezone.utc) - LEASE * 2}}
    database.runs.update_one({"_id": 1}, long_ago)
    stranger.renew()
    ours.recover(tmp_path)
    assert drain(ours) == []
    database.runs.update_one({"_id": 1}, long_ago)
    ours.recover(tmp_path)
    assert drain(ours) == [(0, 1)]


def test_nothing_queued_books_nothing(local, mongod, database):
    database.runs.insert_many([entry(1, "COMPLETED"), entry(2, name="other")])
    flags = [*local.flags, "--mongo", mongod.url(database.name), "--experiment", "mnist"]
    assert "nothing is booked" in local.oarnight("sacred", *flags).stdout
    assert local.json("sacred", *flags) is None
    assert "not on this machine" in local.oarnight("sacred", *flags[:-2], code=1).stderr
    assert not local.runs()


@pytest.mark.parametrize(
    ("words", "code", "complaint"),
    [
        ("--mongo mongodb://alice:{secret}@{host}/db?authSource=admin", 1, "Check the user, the password"),
        ("--mongo mongodb://alice:{secret}@{closed}/db?serverSelectionTimeoutMS=200", 1, "does not answer"),
        ("--mongo mongodb://alice:12/{secret}@{host}/db", 2, "not understood"),
        ("--mongo mongodb://alice:a@{secret}@{host}/db", 2, "not understood"),
        ("--mongo mongodb://alice:{secret}/db", 2, "not understood"),
        ("--mongo mongodb://{host}/db?pasword={secret}", 2, "not understood"),
        ("--mongo alice:{secret}@{host}:db", 2, "not understood"),
        ("mongodb://alice:{secret}@{host}/db", 2, "after --mongo"),
    ],
)
def test_no_error_shows_the_password(local, mongod, words, code, complaint):
    words = words.format(secret=SECRET, host=mongod.host, closed=f"127.0.0.1:{free_port()}").split()
    result = local.oarnight("sacred", "-v", *local.flags, *words, code=code)
    assert complaint in result.stderr
    assert SECRET not in result.stdout + result.stderr
    assert not local.runs()


@pytest.mark.parametrize(
    ("addresses", "names", "expected"),
    [
        (["db.test:1"], [], ["db.test:1/sacred"]),
        (["db.test:1:a.my_runs", "mongodb://db.test:1/a.my_runs"], [], ["db.test:1/a.my_runs"]),
        (["mongodb://u:p@db.test/admin"], ["a", "b"], ["db.test/a", "db.test/b"]),
    ],
)
def test_addresses_name_databases(addresses, names, expected):
    assert list(map(str, parse(addresses, names))) == expected
