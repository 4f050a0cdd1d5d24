"""Very long lines and very many files."""

import re

from surefoot.checkpoints import catalog
from surefoot.workers.capture import LINE_LIMIT, LONGEST_LINE
from tests.support import mlp
from tests.support.jobs import Job, run


def test_every_character_that_is_cut_from_a_line_is_counted(tmp_path):
    script = """
    print("x" * 50_000_000)
    print("next")
    print("\\n" * 30_000 + "y" * 20_000)
    """
    lines = run(tmp_path, script).lines()
    *pieces, notice = lines[: lines.index("next")]
    assert "".join(pieces) == "x" * LONGEST_LINE
    assert re.match(r"\[(\d+) more characters were cut", notice)[1] == str(
        50_000_000 - LONGEST_LINE
    )
    assert lines[-1] == f"{'y' * LINE_LIMIT} [{20_000 - LINE_LIMIT} more characters were cut]"


def test_many_small_files_outlive_the_leader_that_wrote_them(tmp_path):
    write = """
if step.index == 2 and run.is_leader:
    for n in range(300):
        (run.output_dir / f"{n}.txt").write_text(str(n) * n * (200 if n % 100 == 99 else 1))
if step.index == 4 and run.is_leader:
    die_once()
"""
    with Job(tmp_path, mlp.script(after_step=write), workers=2) as job:
        job.succeed()
    assert len(job.events("worker_lost")) == 1 and not job.events("rollback")
    artifacts = catalog.list_artifacts(job.storage)
    for n in range(300):
        stored = job.storage.read(artifacts[f"{n}.txt"].location).decode()
        assert stored == str(n) * n * (200 if n % 100 == 99 else 1)
