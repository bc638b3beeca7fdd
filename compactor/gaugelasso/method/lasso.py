"""The optimizer that compacts: learn, press, recover."""

import math
import statistics
import time

import numpy as np
import torch
from torch import Tensor

from gaugelasso import ranks
from gaugelasso.errors import DivergedError, NoiseFloorError, require
from gaugelasso.method import depth
from gaugelasso.method.axes import Scores
from gaugelasso.method.controller import DEAD_SHARE, Controller
from gaugelasso.method.prices import fit_prices
from gaugelasso.method.rounding import fit_budget, round_up, strongest
from gaugelasso.method.shrinking import Probe, Shrinking
from gaugelasso.method.state import Progress
from gaugelasso.model.transformer import Transformer

# A cut rebuilds the optimizer and the CUDA graph, so it waits for this share of the FMA.
WORTH_CUTTING = 0.04
# The penalty's gradient when pressure begins, as a share of the task's.
FIRST_PULL = 0.005
# Of the remaining steps. Survivors level off, so a full extrapolation promises too much.
FORECAST_SHARE = 0.5


class GaugeLasso(Shrinking):
    """Takes the place of the optimizer, and shrinks `model` in place.

    Parameters are replaced whenever channels are removed, so keep no references to them. Those with
    `requires_grad` off are cut with the rest but neither trained nor penalised. Under `torch.distributed`,
    gradients are averaged here: do not wrap the model in DistributedDataParallel. A focused schedule
    ranks channels by `sensitivity`, or without it by Adam's moments, which is rougher.
    """

    @property
    def done(self) -> bool:
        return self.state.phase == "done"

    def step(self, loss: Tensor, probe: Probe | None = None) -> Progress | None:
        """Call after `loss.backward()`. With `probe`, a removal is tried on a copy first."""
        parameters = list(self.adam.parameters.values())
        self.update(loss, [parameter.grad for parameter in parameters])
        for parameter in parameters:
            parameter.grad = None
        return self.advance(probe)

    @torch.no_grad()
    def advance(self, probe: Probe | None = None) -> Progress | None:
        """The host's half of a step. Returns progress at each inspection."""
        state, schedule = self.state, self.schedule
        require(not self.done, "the schedule has ended")
        state.step += 1
        ends = schedule.learn_steps, schedule.learn_steps + schedule.pressure_steps, schedule.steps
        due = state.step % schedule.interval == 0 or state.step in ends
        progress = self._inspect(probe) if due else None
        self._set_learning_rate()
        return progress

    def _inspect(self, probe: Probe | None) -> Progress:
        state, schedule = self.state, self.schedule
        steps = state.step - (state.history[-1].step if state.history else 0)
        ranks.broadcast(self.adam.weights)  # Atomic sums round differently on each GPU.
        loss, size = torch.stack([ranks.average(self._loss_sum) / steps, self.adam.weights.sum()]).tolist()
        self._loss_sum.zero_()
        if not math.isfinite(loss + size):
            raise DivergedError(
                f"the loss stopped being finite between steps {state.step - steps} and {state.step}; "
                f"try a learning rate below {schedule.learning_rate:g}"
            )
        phase, fma = state.phase, self.fma
        rho = self.controller.rho if self.controller and phase == "pressure" else 0.0
        learning = schedule.learn_steps + (0 if self.target.compacts else schedule.pressure_steps)
        if phase == "learn" and state.step >= learning:
            self._end_learning(loss, probe)
        elif phase == "pressure":
            self._press(loss, steps, probe)
        if state.step >= schedule.steps:
            state.phase = "done"
        self.revision += state.phase != phase
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        state.history.append(
            Progress(
                step=state.step,
                steps=schedule.steps,
                phase=phase,
                loss=loss,
                fma=fma,
                rho=rho,
                seconds=seconds,
            )
        )
        return state.history[-1]

    def _end_learning(self, loss: float, probe: Probe | None) -> None:
        state, schedule, target = self.state, self.schedule, self.target
        if not target.compacts:
            self._recover()
            return
        recent = [entry.loss for entry in state.history[-4:] if entry.step > 0.75 * state.step]
        floor = statistics.median([*recent, loss])
        if target.loss is not None and target.loss <= floor:
            raise NoiseFloorError(
                f"the loss target {target.loss:g} is below the training noise: with no pressure the loss is "
                f"{floor:.3g}. Raise the target, lower the learning rate or use larger batches"
            )
        self._prepare_channels()
        self._set_budget(probe)
        scores = self.scores()
        kinds = {axis.kind for axis in scores}
        pooled = {kind: np.concatenate([s for a, s in scores.items() if a.kind == kind]) for kind in kinds}
        inspections = max(1, schedule.pressure_steps / schedule.interval / (self._stages or 1))
        self.controller = Controller(
            rho=FIRST_PULL * self._matching_rho(),
            gain=min(0.7, max(0.15, 15 / inspections)),
            noise_floor=floor,
            dead_below={kind: DEAD_SHARE * float(np.median(values)) for kind, values in pooled.items()},
            last=scores,
        )
        self._rho.fill_(self.controller.rho)
        state.phase = "pressure"
        if not (schedule.pressure_steps or target.speedup):
            self._end_pressure(self.controller, scores, None)
        elif schedule.focus and state.budget:
            self._focus(self.controller, 1 / (self._stages or 1))
            if not schedule.pressure_steps:
                self._end_stage(self.controller, scores, self._stages)

    def _set_budget(self, probe: Probe | None) -> None:
        """Also drops the layers and blocks that are better gone, so that they have the whole run to mend."""
        state, target = self.state, self.target
        state.budget = (target.fma or 0) * state.start_fma
        if self._timer and target.speedup:
            state.prices = fit_prices(self.model.spec, target.context, self._sizes, self._timer)
            state.budget = 1 / target.speedup
        if target.drop and state.budget:
            require(probe, "dropping layers or blocks needs a `probe`")

            def loss(model: Transformer) -> float:
                assert probe
                return float(ranks.average(probe(model).float()).nan_to_num(math.inf))

            removals = depth.choose(self.model, self._planner, self._saliences(), state.budget, loss)
            if blocks := depth.emptied(removals):
                self.cut(blocks)
            if layers := depth.layers_of(removals):
                self.drop_layers(layers)
        state.first_cost = self._planner.cost(self.model.spec)

    @property
    def _stages(self) -> int:
        """0 without focus, and for a loss target, which sets its own pace."""
        return self.schedule.stages if self.schedule.focus and self.target.loss is None else 0

    def _stages_done(self, step: int) -> int:
        return (step - self.schedule.learn_steps) * self._stages // max(1, self.schedule.pressure_steps)

    def _focus(self, controller: Controller, progress: float) -> None:
        """Marks what must be gone at this share of the way. Most goes early, while there is much to spare."""
        state, spec, planner, saliences = self.state, self.model.spec, self._planner, self._saliences()
        if self.target.speedup:
            state.budget = planner.calibrated(spec, saliences, state.budget)
            state.planned_fma = self._fma_with(planner.widths(spec, saliences, state.budget))
        # A checkpoint of version 1 may have neither figure.
        last = state.budget or (self.target.fma or 0) * state.start_fma
        first = max(last, state.first_cost or state.start_fma)
        counts = planner.widths(spec, saliences, last * (first / last) ** ((1 - progress) ** 2))
        controller.pressed = {axis: np.ones(len(values)) for axis, values in saliences.items()}
        for axis, spared in strongest(saliences, counts).items():
            controller.pressed[axis][spared] = 0
        self.refocus()

    def _end_stage(self, controller: Controller, scores: Scores, done: int) -> None:
        kept = {axis: np.flatnonzero(controller.pressed[axis] == 0).tolist() for axis in scores}
        counts, alive = {axis: len(channels) for axis, channels in kept.items()}, controller.alive(scores)
        self.state.forced_fma += max(0, self._fma_with(alive) - self._fma_with(counts))
        self.cut(kept)
        controller.slopes = {}
        if done < self._stages:
            self._focus(controller, (done + 1) / self._stages)
        else:
            self._begin_recovery(controller)

    def _press(self, loss: float, steps: int, probe: Probe | None) -> None:
        state, schedule, target, controller = self.state, self.schedule, self.target, self.controller
        assert controller is not None
        scores = self.scores()
        controller.observe(scores, steps)
        left = schedule.learn_steps + schedule.pressure_steps - state.step
        budget = (target.fma or 0) * state.start_fma or min(state.planned_fma, 0.99 * state.start_fma)
        if self._stages:
            if (done := self._stages_done(state.step)) > self._stages_done(state.step - steps):
                self._end_stage(controller, scores, done)
                controller.last = self.scores() if left else {}
                return
        elif not left or self._fma_with(controller.alive(scores)) <= budget:
            self._end_pressure(controller, scores, probe)
            return
        if target.loss is not None:
            controller.adjust(controller.loss_error(loss, target.loss))
        else:
            forecast = self._fma_with(controller.alive(scores, steps_ahead=FORECAST_SHARE * left))
            controller.adjust(controller.budget_error(forecast, budget, state.start_fma))
            # Beyond this, useful weights cannot resist either, and a short run would only wreck the model.
            controller.rho = min(controller.rho, self._matching_rho())
        self._rho.fill_(controller.rho)
        if not self._stages:
            self._cut_dead(controller, scores, probe, worth=WORTH_CUTTING)
        if schedule.penalty == "symmetric":
            self.penalty.rebalance()
        if not (self.model.frozen() or self.model.spec.tied):
            # The norms hide the stream's scale, so the penalty would shrink all its writers for free.
            self.penalty.scale_stream(state.embedding_rms / self._embedding_rms())
        controller.last = self.scores()

    def _cut_dead(self, controller: Controller, scores: Scores, probe: Probe | None, *, worth: float) -> None:
        for caution in (1, 10):
            counts = round_up(controller.alive(scores, caution=caution), self._sizes)
            if self._fma_with(counts) >= (1 - worth) * self.fma:
                return
            kept = strongest(scores, counts)
            if self.cut(kept, probe):
                controller.follow_cut(kept)
                self.refocus()
                return

    def _end_pressure(self, controller: Controller, scores: Scores, probe: Probe | None) -> None:
        state, target = self.state, self.target
        alive, budget = controller.alive(scores), (target.fma or 0) * state.start_fma
        if budget and (target.loss is None or self._fma_with(alive) <= budget):
            if controller.pressed or self._fma_with(alive) > 1.1 * budget:
                # Pressure has not settled it. By strength alone, one cut would take whole attention blocks.
                scores = self._saliences()
            counts = fit_budget(self.model.spec, target.context, scores, self._sizes, budget)
            survivors = {axis: min(alive[axis], count) for axis, count in counts.items()}
            state.forced_fma = self._fma_with(alive) - self._fma_with(survivors)
            self.cut(strongest(scores, counts))
        else:
            self._cut_dead(controller, scores, probe, worth=0)
        self._begin_recovery(controller)

    def _begin_recovery(self, controller: Controller) -> None:
        state = self.state
        # Rounding has kept some dead channels. They cost their FMA anyway, so recovery may as well use them.
        dead = {
            number: np.flatnonzero(values < controller.dead_below[axis.kind])
            for number, (axis, values) in enumerate(self.scores().items())
        }
        typical = min(controller.dead_below.values()) / DEAD_SHARE
        self.penalty.revive({n: c for n, c in dead.items() if len(c)}, typical / 2, seed=state.step)
        controller.last, controller.slopes, controller.pressed = {}, {}, {}
        self._recover()
