from tests.run.conftest import assert_undisturbed  # noqa: F401
