"""Which compilation cache several processes use. CPU processes use none, so it is switched on by hand."""

import json
import sys
from pathlib import Path

import jax
import pytest

from jaxlayout.cluster import joining
from jaxlayout.config.compose import load_config
from jaxlayout.run.process_settings import keep_compiled_programs
from tests.cluster.launch import Job


@pytest.mark.core
def test_a_cache_is_used_only_where_every_process_sees_it(tmp_path):
    with Job.of(2, "-m", __name__, cwd=tmp_path) as job:
        job.expect(0, 0)
        assert "Not every process sees given-0" in job.output(0)
    wanted = [str(tmp_path / "home" / "compiled-together"), False, "given", False]
    assert [json.loads((tmp_path / f"used-{number}").read_text()) for number in range(2)] == [wanted, wanted]
    assert not list(tmp_path.rglob(".probe*"))


def cache_in_use(home, given):
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", given)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXLAYOUT_CACHE", home)
        keep_compiled_programs()
    return jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir


if __name__ == "__main__":
    joining.join(load_config(None, sys.argv[1:]).distributed)
    me = jax.process_index()
    cases = [("home", None), (f"home-{me}", None), (f"home-{me}", "given"), ("home", f"given-{me}")]
    Path(f"used-{me}").write_text(json.dumps([cache_in_use(*case) for case in cases]))
