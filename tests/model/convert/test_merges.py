import base64
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from model.convert.merges import compute_merges, matches_merges
from model.tokenizer import Tokenizer


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=8))
def test_matches_merges_agrees_with_compute_merges(index_pairs):
    tokens, merges = ["a", "b"], []
    for index_pair in index_pairs:
        pair = [tokens[index % len(tokens)] for index in index_pair]
        if "".join(pair) not in tokens:
            tokens.append("".join(pair))
            merges.append(pair)
    encoded_tokens = [base64.b64encode(token.encode()).decode() for token in tokens]
    tokenizer = Tokenizer(json.dumps({"pattern": ".+", "tokens": encoded_tokens}))
    assert matches_merges(tokenizer, merges) == (merges == compute_merges(tokenizer))
