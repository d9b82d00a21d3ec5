"""Token ids to text, a token at a time."""

import codecs
from collections.abc import Container

from warmturn.text.tokenizer import Tokenizer


class Detokenizer:
    """Gives whole characters only. It keeps at most three bytes, so every token costs the same."""

    def __init__(self, tokenizer: Tokenizer, skipped: Container[int], starts_text: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._strip_space = starts_text and tokenizer.strips_first_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        data = self._tokenizer.token_bytes(token_id)
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def finish(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._utf8.decode(b"", final=True)
