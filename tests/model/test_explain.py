import warnings

import pytest
import torch
from matplotlib.image import imread

from model import transformer
from model.explain import (
    attention_maps,
    draw_attention,
    format_alternatives,
    get_top_alternatives,
    select_fonts,
)
from model.settings import Sampling
from model.storyteller import Story, Storyteller
from model.tokenizer import Tokenizer
from tests.model.test_transformer import as_llama
from tests.support import EOS_TOKEN_ID, VOCABULARY, build_random_model

TOKENIZER = Tokenizer(VOCABULARY)


def test_top_alternatives_match_model_probabilities():
    model = build_random_model()
    model.lm_head.weight.data[128:] = 0  # so that each likely token is a whole character
    generator = Storyteller(model, TOKENIZER)
    (completion,) = generator.stories(["Ann"], Sampling(6, top_k=5), seed=0)
    tokens = generator.encode("Ann") + completion.tokens
    expected = model(torch.tensor([tokens]))[0, -7:-1].softmax(dim=-1)
    for row, token, (chosen, alternatives) in zip(
        expected, completion.tokens, get_top_alternatives(generator, completion), strict=True
    ):
        assert chosen[1] == pytest.approx(row[token].item(), abs=1e-5)
        assert [p for _, p in alternatives] == pytest.approx(row.topk(5).values.tolist(), abs=1e-5)


def test_top_alternatives_group_characters_and_escape_control_codes():
    model, text = build_random_model(), "龙я\x1b\n "
    generator, tokens = Storyteller(model, TOKENIZER), TOKENIZER.encode(text)
    completion = Story("", text, tokens, 0, ended=True)
    chosen = [choice for choice, _ in get_top_alternatives(generator, completion)]
    assert [text for text, _ in chosen] == ["龙", "я", "\\x1b", "\\n", "·", "<end>"]
    probs = model(torch.tensor([[EOS_TOKEN_ID, *tokens[:2]]]))[0].softmax(dim=-1)
    assert chosen[0][1] == pytest.approx(probs[range(3), tokens[:3]].prod().item(), rel=1e-3)
    assert all(
        line.isprintable() and len(line) <= 80
        for line in format_alternatives(generator, completion).split("\n")
    )


def test_attention_maps_match_transformers():
    model, tokens = build_random_model(positions="rope"), list(range(21))
    llama = as_llama(model)
    llama.set_attn_implementation("eager")
    hf_attentions = llama(torch.tensor([tokens]), output_attentions=True).attentions
    torch.testing.assert_close(attention_maps(model, tokens), torch.cat(hf_attentions))
    assert model.blocks[0].attention.attend is transformer.attend


def test_attention_maps_follow_edited_attend(monkeypatch):
    monkeypatch.setattr(transformer, "attend", lambda query, key, value: value)
    maps = attention_maps(build_random_model(), [1, 2, 3])
    assert torch.equal(maps, torch.eye(3).expand(2, 2, 3, 3))


def test_draw_attention_renders_any_text(tmp_path):
    tokenizer = Tokenizer(VOCABULARY)
    tokenizer.pieces[0] = b"$\\frac_$"
    tokens = [0, *tokenizer.encode("龙\x1bя🙂")[:-1]]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # matplotlib warns about a missing glyph
        draw_attention(
            tmp_path / "a.png", attention_maps(build_random_model(), tokens), tokenizer, tokens
        )
    assert imread(tmp_path / "a.png").std() > 0.05
    assert select_fonts(["a\U0010fffd"])[0] == ["a<10FFFD>"]
