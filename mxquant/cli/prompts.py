"""Tokenizing a prompt so that the user's text stays text. Only the chat template can produce a control token."""

import re
import sys
from typing import Any

Message = dict[str, str]

_UNDECODED = re.compile("[\udc80-\udcff]")  # how Python passes on bytes of argv and stdin that it could not decode
_SEPARATOR = "\ufdd0\ufdd1"  # Unicode reserves these characters for a program's internal use.


class PromptTokenizer:
    """Wherever a text spells a control token, a separator goes after its first character, so that it cannot match.

    The separator is added to `tokenizer` as a token of its own, which is then dropped from the result. So the
    template's text, and any other text, is tokenized exactly as usual.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, template = tokenizer, str(tokenizer.chat_template)
        added = tokenizer.added_tokens_decoder.values()
        self._special = {*tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
        # Some tokenizers do not mark their role tokens as special.
        self._control = self._special | {t.content for t in added if t.content.strip() and t.content in template}
        tokenizer.add_tokens([_SEPARATOR])
        self._separator = tokenizer.convert_tokens_to_ids(_SEPARATOR)

    def __call__(self, prompt: str | list[Message], name: str) -> list[int]:
        """The tokens of plain text, or of chat messages. Errors call the prompt `name`."""
        if isinstance(prompt, str):
            ids = self._tokenizer(self._as_text(prompt, "user", name))["input_ids"]
        else:
            messages = [each | {"content": self._as_text(each["content"], each["role"], name)} for each in prompt]
            ids = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True).input_ids
        return [token for token in ids if token != self._separator]

    def _as_text(self, text: str, role: str, name: str) -> str:
        if _UNDECODED.search(text):
            raise ValueError(f"{name} is not valid {sys.getfilesystemencoding()} text")
        # An earlier answer keeps the tokens that the model wrote and the template reads, such as `</think>`.
        tokens = self._special if role == "assistant" else self._control
        if not tokens:
            return text
        text = re.sub(f"(?={'|'.join(map(re.escape, tokens))})(.)", rf"\1{_SEPARATOR}", text, flags=re.DOTALL)
        # A normalizer may still turn other characters into a control token, and a single character cannot be split.
        if found := tokens.intersection(self._tokenizer.tokenize(text)) - {self._tokenizer.unk_token}:
            raise ValueError(f"{name} holds text that this tokenizer can only read as its control token {min(found)!r}")
        return text
