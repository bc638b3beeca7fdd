"""Learning from the original model."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from gaugelasso import ranks
from gaugelasso.devices import triton_runs_on
from gaugelasso.method.sensitivity import Sensitivity
from gaugelasso.method.training import mixed_precision
from gaugelasso.model.spec import Classifier, Spec
from gaugelasso.model.transformer import Transformer

TOKEN_WEIGHT = 0.1
"""The weight of an encoder's per-token error beside that of the pooled embedding, or of the labels."""
TEMPERATURE = 2.0
"""Of a classifier's logits. Most are so sure that their plain probabilities hardly show a change."""


def outputs(model: Transformer, batch: Tensor) -> Tensor:
    """Logits for `decoder_rows`, or hidden states for `encoder_rows` or `image_rows`."""
    if model.spec.outputs:
        return model.forward(batch.long())
    if model.spec.patch:
        return model.hidden(batch)
    tokens, positions, *types = batch.long().unbind(1)
    mask = _same_text(positions)
    return model.hidden(tokens, mask, positions=positions.clamp(min=0), types=types[0] if types else None)


def positions_in(batch: Tensor, spec: Spec) -> Tensor:
    """[rows, tokens]: 0 where a text or an image starts, and -1 for padding."""
    if spec.patch:
        return torch.arange(spec.positions, device=batch.device).expand(len(batch), -1)
    return batch[:, 1]


def classified(model: Transformer, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Logits at every token, and where they are answers."""
    head = model.spec.classifier
    assert head is not None
    if head.reads == "mean":
        hidden = pooled(hidden, positions, "mean") / _same_text(positions).sum(-1, keepdim=True)
    return model.classifier(hidden).float(), positions >= 0 if head.reads == "token" else positions == 0


def log_probabilities(logits: Tensor, head: Classifier) -> Tensor:
    """[..., choices, options]: one choice among all labels, or a no and a yes for each."""
    options = logits[..., None, :] if head.exclusive else torch.stack((torch.zeros_like(logits), logits), -1)
    return options.log_softmax(-1)


def divergence(got: Tensor, wanted: Tensor) -> Tensor:
    """KL, in nats, of each answer's `log_probabilities`."""
    return (wanted.exp() * (wanted - got)).sum((-2, -1))


def _mean(values: Tensor, where: Tensor) -> Tensor:
    return (values * where).sum() / where.sum()


def _score_scale(scores: Tensor, where: Tensor) -> Tensor:
    return 1 + _mean(scores[..., 0].detach().square(), where)


def _label_loss(teacher: Transformer, got: Tensor, wanted: Tensor, where: Tensor) -> Tensor:
    head = teacher.spec.classifier
    assert head is not None
    if head.scores:
        return _mean((got - wanted)[..., 0].square(), where) / _score_scale(wanted, where)
    got, wanted = (log_probabilities(logits / TEMPERATURE, head) for logits in (got, wanted))
    return TEMPERATURE**2 * _mean(divergence(got, wanted), where)


def _same_text(positions: Tensor) -> Tensor:
    text = (positions <= 0).cumsum(1)  # Each padding token is a text of its own.
    return text[:, :, None] == text[:, None, :]


def pooled(hidden: Tensor, positions: Tensor, pooling: str | None) -> Tensor:
    """Each text's embedding, not normalised, at its first token."""
    if pooling == "cls":
        return hidden
    with torch.autocast(hidden.device.type, enabled=False):
        return _same_text(positions).float() @ hidden.float()


def _cosines(student: Tensor, teacher: Tensor, positions: Tensor, pooling: str | None) -> Tensor:
    """Of each text's two embeddings, at its first token; zero elsewhere."""
    student, teacher = pooled(student, positions, pooling), pooled(teacher, positions, pooling)
    return F.cosine_similarity(student.float(), teacher.float(), dim=-1) * (positions == 0)


def token_divergence(got: Tensor, wanted: Tensor) -> Tensor:
    """The mean KL divergence, in nats, of [tokens, vocabulary] logits."""
    if triton_runs_on(got.device):
        kernels = importlib.import_module("gaugelasso.method.token_kernels")
        mean: Tensor = kernels.MeanDivergence.apply(got.contiguous(), wanted.contiguous())
        return mean
    got, wanted = (logits.float().log_softmax(-1) for logits in (got, wanted))
    return F.kl_div(got, wanted, reduction="batchmean", log_target=True)


def distillation_loss(teacher: Transformer) -> Callable[[Transformer, Tensor], Tensor]:
    """KL divergence in nats a token, or an encoder's error in its answers plus a little in its tokens."""

    def loss(student: Transformer, batch: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = outputs(teacher, batch)
        got = outputs(student, batch)
        if teacher.spec.outputs:
            return token_divergence(got.flatten(0, 1), wanted.flatten(0, 1))
        got, wanted, positions = got.float(), wanted.float(), positions_in(batch, teacher.spec)
        if teacher.spec.classifier:
            logits, where = classified(student, got, positions)
            answers = _label_loss(teacher, logits, classified(teacher, wanted, positions)[0], where)
        else:
            answers = (
                1 - _cosines(got, wanted, positions, teacher.spec.pooling).sum() / (positions == 0).sum()
            )
        error, energy = (((x.square().sum(-1)) * (positions >= 0)).sum() for x in (got - wanted, wanted))
        return torch.add(answers, error / energy, alpha=TOKEN_WEIGHT)

    return loss


def distillation_sensitivity(batches: Callable[[int], Tensor]) -> Sensitivity:
    """The loss has no gradient where student and teacher agree, so the outputs are moved at random."""

    def draw(model: Transformer, seed: int) -> Tensor:
        batch = batches(seed)
        generator = torch.Generator(batch.device).manual_seed(seed * ranks.count() + ranks.rank())
        with mixed_precision(batch.device):
            got = outputs(model, batch).float()

        def along_noise(values: Tensor) -> Tensor:
            return (values * torch.randn(values.shape, generator=generator, device=values.device)).sum()

        if model.spec.outputs:
            logits = got.flatten(0, 1)
            labels = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)
            return F.cross_entropy(logits, labels[:, 0])
        positions = positions_in(batch, model.spec)
        firsts, tokens = (positions == 0)[..., None], got * (positions >= 0)[..., None]
        if head := model.spec.classifier:
            logits, where = classified(model, got, positions)
            if head.scores:
                scaled = logits / _score_scale(logits, where).sqrt()
            else:
                logs = log_probabilities(logits / TEMPERATURE, head)
                scaled = TEMPERATURE * (logs * (logs.detach().exp() / 2).sqrt()).flatten(-2)
            answers = along_noise(scaled * where[..., None]) / where.sum().sqrt()
        else:
            vectors = F.normalize(pooled(got, positions, model.spec.pooling), dim=-1)
            answers = along_noise(vectors * firsts) / (2 * firsts.sum()).sqrt()
        return answers + along_noise(tokens) * (TOKEN_WEIGHT / tokens.detach().square().sum()).sqrt()

    return draw
