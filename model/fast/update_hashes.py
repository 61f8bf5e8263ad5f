"""Regenerate EXPECTED_HASHES in source_hash.py: python -m model.fast.update_hashes

This declares the current code unmodified, so the fast paths will replace it. First make
attention.py, fused_model.py, generation/batch_decoder.py and checkpoint/reference.py match it.
"""

import re
from pathlib import Path

from ..bigram import Bigram
from ..kv_cache import KVCache
from ..sampling import generate
from ..transformer import Transformer, attend
from . import source_hash


def compute_hashes() -> dict[str, str]:
    definitions = (attend, Transformer, Bigram, generate, KVCache)
    return {definition.__name__: source_hash.hash_source(definition) for definition in definitions}


def write_hashes() -> None:
    path = Path(source_hash.__file__)
    source = path.read_text(encoding="utf-8")
    for name, value in compute_hashes().items():
        source = re.sub(rf'"{name}": "\w+"', f'"{name}": "{value}"', source)
    path.write_text(source, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    write_hashes()
