"""Text that a language model writes itself, which covers what it knows beyond the user's sample."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from gaugelasso.devices import is_ampere_or_later
from gaugelasso.model.transformer import Attention, Transformer
from gaugelasso.replay import Replayed

MOST_TOKENS = 2**23
KEYS_AT_A_TIME = 64
CPU_BYTES, GPU_BYTES = 2**30, 2**33
"""For the keys, values and logits of the rows that are written at once, if a GPU has twice as much free."""


def _attend(
    layer: Attention, cache: list[Tensor], at: Tensor, q: Tensor, k: Tensor, v: Tensor, _: None
) -> Tensor:
    """For one new token a row, at the position `at`. `cache` has the keys and values that are in reach."""
    keys, values = (kept.index_copy_(2, at, new) for kept, new in zip(cache, (k, v), strict=True))
    ago = at - torch.arange(keys.shape[2], device=q.device)
    seen = (ago >= 0) & (ago < (layer.shape.window or len(ago)))
    grouped = q.reshape(*k.shape[:2], -1, k.shape[3])  # The heads that share keys stand as so many tokens.
    mixed = F.scaled_dot_product_attention(grouped, keys, values, seen[None], scale=layer.scale)
    return mixed.reshape(len(q), 1, -1)


def _write(model: Transformer, rows: Tensor, known: int, generator: torch.Generator) -> None:
    """Fills the rows from their first tokens. Shapes seldom change, so that a GPU can replay a step."""
    (count, context), at = rows.shape, rows.new_zeros(1)
    chances = torch.empty(count, known, device=rows.device)
    # Made once, as a growing cache fragments memory.
    caches = {
        layer: [model.embedding.new_zeros(count, shape.heads, context, size) for size in (shape.qk, shape.vo)]
        for layer in model.modules()
        if isinstance(layer, Attention) and (shape := layer.shape)
    }

    def step(tokens: Tensor) -> None:
        chances.copy_(model(tokens[:, None], positions=at[None])[:, 0, :known].float().softmax(-1))

    replayed = Replayed(step) if rows.is_cuda else None
    for position in range(context - 1):
        if position % KEYS_AT_A_TIME == 0:
            for layer, cache in caches.items():
                in_reach = [kept[:, :, : position + KEYS_AT_A_TIME] for kept in cache]
                layer.attend = partial(_attend, layer, in_reach, at)  # type: ignore[method-assign]
        at.fill_(position)
        if replayed:
            replayed(rows[:, position], position // KEYS_AT_A_TIME)
        else:
            step(rows[:, position])
        rows[:, position + 1] = torch.multinomial(chances, 1, generator=generator)[:, 0]
    for layer in caches:
        del layer.attend


@torch.no_grad()
def generated_rows(model: Transformer, tokenizer: Any, *, count: int, context: int, seed: int) -> Tensor:
    """[count, context], sampled from the model's own distribution.

    Half of the rows start as a document does. The rest start from any token, which spreads their topics.
    """
    device, spec = model.embedding.device, model.spec
    copied = copy.deepcopy(model).to(torch.bfloat16 if is_ampere_or_later(device) else torch.float32)
    generator = torch.Generator(device).manual_seed(seed)
    known = min(len(tokenizer), spec.inputs)
    rows = torch.randint(known, (count, context), generator=generator, device=device)
    starts = [token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None]
    if starts:
        rows[::2, 0] = starts[0]
    cached = context * sum(layer.heads * (layer.qk + layer.vo) for layer in spec.layers)
    room = min(GPU_BYTES, torch.cuda.mem_get_info(device)[0] // 2) if device.type == "cuda" else CPU_BYTES
    at_once = max(1, room // (cached * copied.embedding.itemsize + 16 * spec.outputs))
    # cuDNN's attention would compile a plan for each length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        for part in torch.split(rows, at_once):
            _write(copied, part, known, generator)
    return rows.int()


def mixed(given: Tensor, generated: Tensor, share: float, most: int) -> Tensor:
    """Up to `most` rows, of which `share` are generated. The side that is short of rows is repeated."""
    total = min(most, round(max(len(given) / (1 - share), len(generated) / share)))
    counts = (max(1, round(total * part)) for part in (1 - share, share))
    return torch.cat([repeated(rows, n) for rows, n in zip((given, generated), counts, strict=True)])


def repeated(rows: Tensor, count: int) -> Tensor:
    return rows[torch.arange(count, device=rows.device) % len(rows)]
