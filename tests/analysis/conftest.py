from tests.forms import check  # noqa: F401
