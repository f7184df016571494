"""How much a stream is taken to have written."""

from fullsend_otel._gate.exchange import StreamLength


def test_a_steady_stream_has_written_only_what_it_shows():
    length = StreamLength(0)
    for tenth in range(1, 601):
        length.advance(shown_bytes=30 * tenth, now=tenth / 10)
    assert (length.shown_tokens, length.unseen_tokens) == (6000, 0)


def test_each_silence_counts_though_pings_or_a_little_text_break_it():
    length = StreamLength(0)
    for tenth in range(1, 101):
        length.advance(shown_bytes=0, now=tenth / 10)
    assert length.unseen_tokens == 2500
    length.advance(shown_bytes=3, now=10)
    length.advance(shown_bytes=3, now=14)
    assert length.unseen_tokens == 3500
