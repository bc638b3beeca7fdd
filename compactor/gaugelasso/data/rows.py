"""From texts to rows of tokens, and from rows to batches."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gaugelasso import ranks
from gaugelasso.data.documents import Item, Messages, plain_chat
from gaugelasso.errors import require

HELD_OUT_SHARE, HELD_OUT_TOKENS = 0.05, 2**17
MOST_SWAPPED = 0.5


def _tokenised(documents: Sequence[Item], tokenizer: Any, enough: int, seed: int) -> Iterator[list[int]]:
    documents = random.Random(seed).sample(documents, len(documents))
    for start in range(0, len(documents), 1024):
        batch = tokenizer(
            documents[start : start + 1024],
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )["input_ids"]
        yield from batch
        if (enough := enough - sum(map(len, batch))) <= 0:
            return


def _adds_start(tokenizer: Any) -> bool:
    return bool(tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id])


def chat_text(tokenizer: Any, messages: Messages) -> str:
    """As the model's template writes it, less the first token if `decoder_rows` will add that."""
    if not tokenizer.chat_template:
        return plain_chat(messages)
    text: str = tokenizer.apply_chat_template(messages, tokenize=False)
    return text.removeprefix(tokenizer.bos_token) if _adds_start(tokenizer) else text


def decoder_rows(
    documents: Sequence[Item], tokenizer: Any, *, context: int, enough: int, seed: int
) -> Tensor:
    """[rows, context]: the documents end to end, each closed by the end-of-text token."""
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    start = [bos] if _adds_start(tokenizer) else []
    end = [] if eos is None else [eos]
    pieces = [np.array(start + ids + end, np.int32) for ids in _tokenised(documents, tokenizer, enough, seed)]
    tokens = np.concatenate(pieces)
    return torch.from_numpy(tokens[: len(tokens) // context * context].reshape(-1, context))


def encoder_rows(
    documents: Sequence[Item], tokenizer: Any, *, context: int, enough: int, seed: int
) -> Tensor:
    """[rows, 2, context]: tokens and their positions, several texts to a row, with -1 for padding.

    A long text is split. With pairs, a third line holds the token types, and a long pair is truncated.
    """
    if any(isinstance(item, tuple) for item in documents):
        return _packed(_pairs(documents, tokenizer, context, enough, seed), 3, context)
    start, end = (
        [] if token is None else [token] for token in (tokenizer.cls_token_id, tokenizer.sep_token_id)
    )
    room = context - len(start + end)
    texts = (
        start + ids[offset : offset + room] + end
        for ids in _tokenised(documents, tokenizer, enough, seed)
        for offset in range(0, len(ids), room)
    )
    return _packed(((text, range(len(text))) for text in texts), 2, context)


Lines = Sequence[Sequence[int]]


def _pairs(
    documents: Sequence[Item], tokenizer: Any, context: int, enough: int, seed: int
) -> Iterator[Lines]:
    for item in random.Random(seed).sample(documents, len(documents)):
        encoded = tokenizer(*([item] if isinstance(item, str) else item), truncation=True, max_length=context)
        tokens = encoded["input_ids"]
        yield tokens, range(len(tokens)), encoded.get("token_type_ids", [0] * len(tokens))
        if (enough := enough - len(tokens)) <= 0:
            return


def _packed(texts: Iterable[Lines], lines: int, context: int) -> Tensor:
    rows: list[list[list[int]]] = []
    filling: list[list[list[int]]] = []

    def close(row: list[list[int]]) -> None:
        rows.append(
            [line + [pad] * (context - len(line)) for line, pad in zip(row, (0, -1, 0), strict=False)]
        )

    for text in texts:
        row = next((row for row in filling if len(row[0]) + len(text[0]) <= context), None)
        if row is None:
            filling.append([[] for _ in range(lines)])
            row = filling[-1]
        for line, values in zip(row, text, strict=True):
            line.extend(values)
        if len(filling) > 8:
            close(filling.pop(0))
    for row in filling:
        close(row)
    return torch.from_numpy(np.array(rows, np.int32).reshape(-1, lines, context))


def split_texts(rows: Tensor) -> list[list[int]]:
    """The tokens of each text in `encoder_rows`."""
    texts: list[list[int]] = []
    for token, position in rows[:, :2].transpose(1, 2).flatten(0, 1).tolist():
        if position == 0:
            texts.append([])
        if position >= 0:
            texts[-1].append(token)
    return texts


def split(rows: Tensor, context: int | None = None) -> tuple[Tensor, Tensor]:
    """Training rows and held-out rows. `context` is the tokens in an image."""
    context = context or rows.shape[-1]
    require(
        len(rows) >= 2,
        f"too little text: there must be two rows of {context} tokens; add text or lower --context",
    )
    held_out = max(1, min(int(HELD_OUT_SHARE * len(rows)), HELD_OUT_TOKENS // context))
    return rows[held_out:], rows[:held_out]


def swapped(rows: Tensor, seed: int, *, special: Sequence[int]) -> Tensor:
    """New texts from `encoder_rows`: up to half of each row's tokens change places with others."""
    tokens, generator = rows[:, 0], torch.Generator(rows.device).manual_seed(seed)
    draws = torch.rand(len(rows), 1 + tokens.shape[1], generator=generator, device=rows.device)
    words = (rows[:, 1] >= 0) & ~torch.isin(tokens, tokens.new_tensor(special))
    moving = words & (draws[:, 1:] < MOST_SWAPPED * draws[:, :1])
    moved, result = tokens[moving], rows.clone()
    result[:, 0][moving] = moved[torch.randperm(len(moved), generator=generator, device=rows.device)]
    return result


class Batches:
    """The batch of any step, from the seed alone, so that a resumed run sees the same."""

    def __init__(
        self, rows: Tensor, size: int, seed: int, vary: Callable[[Tensor, int], Tensor] | None = None
    ) -> None:
        """`vary` takes the rows and a seed, and makes those of each pass after the first."""
        self._given, self._seed, self._vary = rows, seed, vary
        self._size = min(size, len(rows))
        self._epoch, self._order, self._rows = -1, rows.new_zeros(0), rows

    def __call__(self, step: int) -> Tensor:
        epoch, index = divmod(step * ranks.count() + ranks.rank(), len(self._given) // self._size)
        if epoch != self._epoch:
            chance, given = np.random.default_rng([self._seed, epoch]), self._given
            order = torch.from_numpy(chance.permutation(len(given)))
            self._epoch, self._order = epoch, order.to(given.device, non_blocking=True)
            self._rows = self._vary(given, int(chance.integers(2**63))) if self._vary and epoch else given
        return self._rows[self._order[index * self._size : (index + 1) * self._size]]
