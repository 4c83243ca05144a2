import pytest

from tests.cohorts import LABELS, made_up, settings_for


@pytest.fixture(scope="session")
def make_cohort():
    return made_up


@pytest.fixture(scope="session")
def cohort():
    return made_up(500, 300, 150, 30)


@pytest.fixture(scope="session")
def data(cohort):
    return lambda kind, rows=cohort, **label: settings_for(rows, LABELS[kind] | label)


@pytest.fixture(params=list(LABELS))
def kind(request):
    return request.param
