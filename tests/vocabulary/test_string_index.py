import struct

from hypothesis import given, settings
from hypothesis import strategies as st

from ovenbird.formats.gguf_header import Strings
from ovenbird.vocabulary.string_index import StringIndex

STRINGS = st.text("ab\0é", max_size=12) | st.text("ab", min_size=1) | st.integers(250, 260).map(lambda n: "a" * n)


@settings(max_examples=300)
@given(st.lists(STRINGS, max_size=6), STRINGS, st.booleans())
def test_it_behaves_as_the_list_does(strings, other, from_file):
    encoded = b"".join(struct.pack("<Q", len(string.encode())) + string.encode() for string in strings)
    index = StringIndex(Strings(encoded, len(strings)) if from_file else strings)
    assert list(index) == strings
    for string in [*strings, other]:
        assert index.find(string) == (strings.index(string) if string in strings else None)
