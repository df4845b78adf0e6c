from tests.audit.shortcuts import quick_reports  # noqa: F401
