from tests.support.availability import need_model


def pytest_runtest_setup(item):
    """Fetch the model that a case of the suite names."""
    if hasattr(item, "case"):
        need_model(item.case.source.parent.name)
