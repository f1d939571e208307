import pytest
import torch

from gmmhm_fast import _C


@pytest.fixture(params=_C.list_instruction_sets())
def instruction_set(request):
    """Run the test once for each instruction set that this CPU supports."""
    previous_name = _C.get_instruction_set()
    _C.select_instruction_set(request.param)
    yield request.param
    _C.select_instruction_set(previous_name)


@pytest.fixture
def set_thread_count():
    previous_thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous_thread_count)
