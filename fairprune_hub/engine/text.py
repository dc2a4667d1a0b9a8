"""Turns text into the token sequences whose likelihood is asked for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import TemplateError

from fairprune_hub.engine.packing import Tokens, common_prefix
from fairprune_hub.errors import FairpruneError, first_line

# Some chat templates write out today's date, which would change the plan from day to day.
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
FIXED_DATE = datetime(2025, 1, 1)


class Request(NamedTuple):
    """log p(target | context)."""

    context: Tokens
    target: Tokens

    @property
    def inputs(self) -> Tokens:
        return (self.context + self.target)[:-1]


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    max_length: int

    @property
    def start_token(self) -> int:
        """What a text's first token is conditioned on."""
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return int(token)
        raise FairpruneError("The tokenizer has no start or end token. Set one in tokenizer_config.json.")

    @property
    def has_chat_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def encode(self, texts: Sequence[str], special_tokens: bool = True) -> list[Tokens]:
        """As `tokenizer(text)` does, but a start token that the text spells out is not added again."""
        start = self.tokenizer.bos_token
        encoded: dict[str, Tokens] = {}
        for add in (True, False):
            own = [
                text
                for text in dict.fromkeys(texts)
                if add == (special_tokens and not (start and text.startswith(start)))
            ]
            if own:
                ids = self.tokenizer(own, add_special_tokens=add, verbose=False)["input_ids"]
                encoded |= zip(own, map(tuple, ids), strict=True)
        return [encoded[text] for text in texts]

    def prompts(self, texts: Sequence[str], room: int = 0) -> list[Tokens]:
        encoded = self.encode(texts)
        for text, tokens in zip(texts, encoded, strict=True):
            self._require_fit(text, len(tokens), room)
        return encoded

    def chat(self, user: str, reply: str = "") -> str:
        """A user's turn and the start of the reply."""
        if not self.has_chat_template:
            return f"User: {user}\nAssistant: {reply}".rstrip()
        turns = [{"role": "user", "content": user}]
        options = {"tokenize": False, "add_generation_prompt": True}
        try:
            template = TODAY.sub(
                lambda call: repr(FIXED_DATE.strftime(call[2])), self.tokenizer.get_chat_template()
            )
            return self.tokenizer.apply_chat_template(turns, chat_template=template, **options) + reply
        except (TemplateError, ValueError) as error:
            raise FairpruneError(
                f"The model's chat template failed on a plain user turn ({first_line(error)}). Correct it."
            ) from error

    def requests(self, texts: Sequence[tuple[str, str]]) -> list[Request]:
        """Splits where the joint tokenization leaves the context's, so that no merge is lost."""
        contexts = self.encode([context for context, _ in texts])
        wholes = self.encode([context + continuation for context, continuation in texts])
        requests = []
        for (text, _), context, whole in zip(texts, contexts, wholes, strict=True):
            self._require_fit(text, len(whole), 0)
            split = min(common_prefix(context, whole), len(whole) - 1)
            requests.append(Request(whole[:split] or (self.start_token,), whole[split:]))
        return requests

    def passages(self, texts: Sequence[str]) -> list[Request]:
        """Every token of each text, as far as the model's window reaches."""
        encoded = self.encode(texts, special_tokens=False)
        return [Request((self.start_token,), tokens[: self.max_length]) for tokens in encoded]

    def _require_fit(self, text: str, length: int, room: int) -> None:
        if not 0 < length <= self.max_length - room:
            raise FairpruneError(
                f"The text {text[:40]!r} has {length} tokens, and this model takes 1 to "
                f"{self.max_length - room}. Shorten it."
            )
