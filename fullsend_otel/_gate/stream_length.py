"""Estimates how much a stream has written, what it does not show included."""

from __future__ import annotations

# Few bytes to a token, so that a stream is cut in time.
_BYTES_TO_A_TOKEN = 3
# How fast a model is taken to write while its stream shows nothing, as during hidden thinking.
_UNSEEN_TOKENS_PER_SECOND = 250
# A stream whose text comes at least this often shows all that is being written.
_STEADY_SECONDS = 0.5


class StreamLength:
    """Follows one stream from its first byte. The caller brings the clock."""

    def __init__(self, now: float) -> None:
        self._shown_bytes = 0
        self._last_text_at = now
        # The pauses that have ended, and the one that goes on.
        self._earlier_silence = self._silence = 0.0

    @property
    def shown_tokens(self) -> float:
        """A high estimate of the tokens in the text that the stream has shown."""
        return self._shown_bytes / _BYTES_TO_A_TOKEN

    @property
    def unseen_tokens(self) -> float:
        """The tokens that the model is taken to have written while the stream was silent."""
        return (self._earlier_silence + self._silence) * _UNSEEN_TOKENS_PER_SECOND

    def advance(self, shown_bytes: int, now: float) -> None:
        """Take in the time, and the size of all the text that the stream has shown."""
        pause = now - self._last_text_at
        self._silence = pause if pause > _STEADY_SECONDS else 0.0
        if shown_bytes > self._shown_bytes:
            self._shown_bytes = shown_bytes
            self._last_text_at = now
            self._earlier_silence += self._silence
            self._silence = 0.0
