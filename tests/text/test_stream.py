import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vocabularies import byte_level, sentencepiece

from foredraft.text.stream import TextStream

# Tokens 256 to 259 of the byte-level vocabulary. The last two straddle characters.
WORDS = [b"ab", b"abc", b"c" + "你".encode()[:1], "你".encode()[1:] + "好".encode()[:2]]
AB, ABC, C_AND_HEAD, TAIL_AND_HEAD, BOS, EOS, THINK = range(256, 263)
SPACE, B, SPACE_A = 256, 258, 259  # in the SentencePiece vocabulary, whose BOS and EOS are the same


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    return byte_level(tmp_path_factory.mktemp("bpe"), words=WORDS, added=["<think>"])


@pytest.fixture(scope="module")
def spm(tmp_path_factory):
    return sentencepiece(tmp_path_factory.mktemp("spm"))


def play(tokenizer, ids, context=(), stop=()):
    """The piece after each token up to a stop, and then the one that `finish` releases."""
    stream, pieces = TextStream(tokenizer, context, stop), []
    for token_id in ids:
        stopped = stream.push(token_id)
        pieces.append(stream.take())
        if stopped:
            break
    stream.finish()
    pieces.append(stream.take())
    assert "".join(pieces) == stream.text
    return pieces


@settings(deadline=None)
@given(text=st.text(min_size=1).filter(lambda text: text[0] != " " and "▁" not in text and "<" not in text))
def test_any_text_comes_back_whole(bpe, spm, text):
    assert "".join(play(bpe, bpe.encode(text))) == text
    assert "".join(play(spm, spm.encode(text))) == text


def test_a_character_appears_with_its_last_byte(bpe, spm):
    for tokenizer in (bpe, spm):
        assert play(tokenizer, "🙂你".encode()) == ["", "", "", "🙂", "", "", "你", ""]
    assert play(bpe, [C_AND_HEAD, TAIL_AND_HEAD, "好".encode()[2]]) == ["c", "你", "好", ""]


def test_an_incomplete_last_character_is_dropped(bpe):
    assert "".join(play(bpe, "a🙂".encode()[:-1])) == "a"


def test_invalid_bytes_neither_pile_up_nor_spoil_their_neighbours(spm):
    assert play(spm, [*"é".encode(), 0xFF, 0xFF, B]) == ["", "é", "\ufffd", "\ufffd", "b", ""]


def test_a_reply_can_complete_the_prompts_last_character(bpe):
    assert play(bpe, "🙂".encode()[3:], context=list("a🙂".encode()[:-1])) == ["🙂", ""]


def test_special_and_padded_ids_show_nothing_but_other_added_tokens_do(bpe):
    assert play(bpe, [BOS, AB, 9999, THINK, EOS]) == ["", "ab", "", "<think>", "", ""]


@pytest.mark.parametrize(
    ("context", "ids", "text"),
    [
        ([B], [SPACE_A, SPACE_A], " a a"),
        ([B], [SPACE, B], " b"),
        ([], [SPACE_A, SPACE_A], "a a"),
        ([B, EOS], [SPACE_A], "a"),
        ([], [BOS, SPACE, SPACE_A], " a"),
        ([], [B, EOS, SPACE_A], "b a"),
    ],
)
def test_sentencepiece_loses_only_the_space_that_opens_a_text(spm, context, ids, text):
    assert "".join(play(spm, ids, context)) == text


@settings(deadline=None, max_examples=300)
@given(
    ids=st.lists(st.sampled_from([*b"abc", AB, ABC]), max_size=12),
    stop=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_stops_where_a_search_of_the_whole_text_would(bpe, ids, stop):
    text, used = "", 0
    for token_id in ids:
        text, used = text + bpe.token_bytes(token_id).decode(), used + 1
        if starts := [text.index(string) for string in stop if string in text]:
            text = text[: min(starts)]
            break
    pieces = play(bpe, ids, stop=stop)
    assert ("".join(pieces), len(pieces) - 1) == (text, used)


def test_only_a_possible_stop_is_held_back(bpe):
    assert play(bpe, b"xENxE", stop=["END"]) == ["x", "", "", "ENx", "", "E"]


def test_a_stop_is_seen_in_a_token_that_ends_inside_a_character(bpe):
    assert play(bpe, [AB, C_AND_HEAD, TAIL_AND_HEAD], stop=["bc"]) == ["a", "", ""]


def test_a_stop_does_not_begin_in_the_prompt(bpe):
    assert "".join(play(bpe, b"bc", context=[*b"a"], stop=["ab"])) == "bc"


def test_a_stop_that_came_too_early_does_not_stop_later(bpe):
    stream = TextStream(bpe, [], ["ab", "abcd"])
    assert not stream.push(AB, may_stop=False)
    assert [stream.push(token_id) for token_id in b"cab"] == [False, False, True]
    assert stream.text == "abc"
