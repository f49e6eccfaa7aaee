import time

from jaxlayout.checkpoint import folder
from tests.cluster.launch import TRAIN, Job
from tests.run import probes


def test_a_slow_peer_is_waited_for_and_a_stuck_one_ends_the_run(tmp_path):
    run = ("model.layers=1", "train.steps=99", "checkpoint.every=2", f"run_dir={tmp_path}")
    with Job.of(2, *TRAIN, *run, probes.data("slow_then_stuck"), "distributed.stall_timeout=3") as job:
        job.until(lambda: "stuck now" in job.output(1))
        began = time.monotonic()
        job.expect(2, 2)
        assert time.monotonic() - began > 2
        for number in range(2):
            assert "Process 1 is alive but stuck, at " in job.output(number), str(job)
            assert "probes.py, line " in job.output(number) and "no progress for 3 s" in job.output(number)
    assert folder.steps(tmp_path)[-1] >= 4
