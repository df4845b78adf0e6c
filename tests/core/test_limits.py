import json
import subprocess
import sys

import pytest
from hypothesis import given, strategies as st

from jaxunlearn.core.limits import parsed


@given(st.lists(st.booleans(), min_size=95, max_size=105))
def test_a_document_parses_exactly_if_it_has_at_most_100_levels(kinds):
    document = "[{"
    for is_list in kinds:
        document = [0, document] if is_list else {"a": 0, "b": document}
    if len(kinds) <= 100:
        assert parsed(json.dumps(document)) == document
    else:
        with pytest.raises(ValueError, match="limit of 100 levels"):
            parsed(json.dumps(document))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce it")
@pytest.mark.parametrize("kind", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_the_memory_is_what_a_limit_on_the_process_leaves(kind):
    script = f"""
import resource
from jaxunlearn.core.limits import memory
resource.setrlimit(resource.{kind}, (2**32, 2**32))
print(memory())
"""
    assert 0 < int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout) < 2**32
