import pytest

from gmmhm_fast import _C


@pytest.fixture(params=_C.list_instruction_sets())
def instruction_set(request):
    _C.select_instruction_set(request.param)
    yield
    _C.select_instruction_set(_C.list_instruction_sets()[-1])
