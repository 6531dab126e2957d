"""An error keeps its code when it is copied or sent to another process."""

import copy
import pickle

import pytest

from foveate.processors.errors import ErrorCode, RequestError, error_code


@pytest.mark.parametrize("clone", [copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
def test_a_copy_keeps_the_code_and_drops_the_traceback(clone):
    with pytest.raises(RequestError) as caught:
        raise RequestError("No reply.", code=ErrorCode.DOWNLOAD_FAILED)
    error = clone(caught.value)
    assert (type(error), str(error), error.__traceback__) == (RequestError, "No reply.", None)
    assert error_code(error) == "download failed"
