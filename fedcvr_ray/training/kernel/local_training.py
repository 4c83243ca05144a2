"""One round of local training for many clients, in a single compiled call."""

from typing import Any, NamedTuple

import numpy as np

from fedcvr_ray.arrays import Doubles, Floats, Integers
from fedcvr_ray.compiled import jit
from fedcvr_ray.simd.flow import either, loop, when, zeros
from fedcvr_ray.simd.memory import Array
from fedcvr_ray.simd.target import LANES
from fedcvr_ray.simd.tracing import call_apart, traced
from fedcvr_ray.simd.values import FLOAT, Value, constant, lane_numbers, sum_lanes, where
from fedcvr_ray.splitmix import mix
from fedcvr_ray.training.batches import shuffled_batch
from fedcvr_ray.training.kernel.banks import load_bank, write_update
from fedcvr_ray.training.kernel.clipping import add_patient_gradient, clip_row_gradients
from fedcvr_ray.training.kernel.descent import NO_BANK, Descent, adam_constants, descend
from fedcvr_ray.training.kernel.layers import row_key
from fedcvr_ray.training.kernel.losses import (
    OTHER_LOSSES,
    cross_entropy,
    sum_intercepts,
    tabulated_classes,
    tabulated_loss,
)
from fedcvr_ray.training.kernel.passes import backward, copy_row, forward
from fedcvr_ray.training.kernel.workspace import (
    DELTAS,
    LABELS,
    LINEAR,
    LOSSES,
    PATIENT,
    PENDING,
    ROW_KEYS,
    ROW_SCALES,
    START,
    WEIGHTS,
    Workspace,
)
from fedcvr_ray.training.noise import Moment, add_gaussian, poisson_batch
from fedcvr_ray.training.objective import Loss
from fedcvr_ray.training.plan import BETA1, BETA2


class KernelPlan(NamedTuple):
    """A `LocalPlan`, in the types that compiled code takes. The arrays go by run."""

    adam: bool
    momentum: float
    drops_out: bool
    lrs: Doubles
    positive_weight: float
    batch_size: int
    order_keys: Integers
    dropout_keys: Integers
    loss_table: Floats
    """It has no rows unless a strategy has a loss of its own."""


class Learners(NamedTuple):
    """The clients of a call and their rows. The last three are empty if unused."""

    features: Floats
    labels: Floats
    members: Integers
    """The first row of each patient. It means nothing for one who has no rows."""
    starts: Integers
    sizes: Integers
    clients: Integers
    runs: Integers
    origins: Integers
    """The row of the weights from which each client starts."""
    steps: Integers
    linear: Floats
    pulls: Any
    row_weights: Floats


class Visits(NamedTuple):
    """Patient `p` has the rows `rows[bounds[p] : bounds[p + 1]]`. Empty where each has one row."""

    rows: Integers
    bounds: Integers
    counting: Integers
    """0, 1, 2 and so on, as far as anyone's visits go."""


class Privacy(NamedTuple):
    """DP-SGD's numbers, and room for its draws. `rates` is empty when it is off."""

    clip: float
    sigmas: Any
    rates: Any
    batch_keys: Any
    noise_keys: Any
    words: Any
    noise: Floats


class Block(NamedTuple):
    """Rows of a batch, by their `positions` among the client's `members`."""

    members: Any
    positions: Any
    dropout_key: Any
    private: Any
    clip: Any
    scale: Any


def _losses(space: Workspace, plan: Any, learners: Any, block: Block, bank: Value) -> None:
    """Each row's loss, and its weighted gradient at the outputs."""
    rows, scale = block.positions.size, where(block.private, 1, block.scale)

    def weigh(name: int) -> None:
        with when(learners.row_weights.size > 0):
            for row in loop(rows):
                weight = learners.row_weights[block.members[block.positions[row]]]
                space.per_row(name)[row] *= weight

    with either(space.loss.equals(Loss.BINARY)) as (binary, other):
        with binary:
            with either(plan.loss_table.array.size > 0) as (own, usual):
                with own:
                    tabulated_loss(space, rows, plan.loss_table, scale)
                with usual:
                    cross_entropy(space, rows, plan.positive_weight, scale)
            weigh(DELTAS)
        with other:
            for at in loop(rows, step=LANES):
                space.per_row(ROW_SCALES)[at] = constant(1, FLOAT, LANES) * scale
            weigh(ROW_SCALES)
            for loss, function in OTHER_LOSSES.items():
                with when(space.loss.equals(loss)):
                    call_apart(function, space, bank, rows)
            with when(plan.loss_table.array.size > 0):
                call_apart(tabulated_classes, space, rows, plan.loss_table)


@traced
def _train_block(
    space: Workspace, plan: Any, learners: Any, block: Block, descent: Descent, tally: Array
) -> None:
    """Leaves the block's summed loss and its number of clipped rows in `tally`."""
    rows, inputs = block.positions.size, space.matrix(space.layer(0).values)
    for row in loop(rows):
        member = block.members[block.positions[row]]
        copy_row(learners.features.row(member), inputs.row(row))
        space.per_row(LABELS)[row] = learners.labels[member]
    with when(plan.drops_out):
        for row in loop(rows):
            space.per_row(ROW_KEYS)[row] = row_key(block.dropout_key, block.positions[row])
    forward(space, descent.source, rows, training=True)
    _losses(space, plan, learners, block, descent.source)
    backward(space, descent.source, rows)
    with when(block.private):
        tally[1] = clip_row_gradients(space, rows, block.clip, block.scale)
    with when(space.heads_end < space.layers):
        call_apart(sum_intercepts, space, rows, block.private)
    loss = zeros()
    for at in loop(rows, step=LANES):
        used = lane_numbers(LANES) < (rows - at).to_word()
        loss.value += where(used, space.per_row(LOSSES).vector(at, LANES), 0)
    tally[0] = sum_lanes(loss.value)
    call_apart(descend, space, rows, descent)


@jit(_nrt=False)
def dropout_key(key: int, moment: Moment) -> Any:
    return mix(mix(mix(key, moment.client), moment.round_number), moment.step)


@jit(_nrt=False)
def _with_rows(batch: Integers, bounds: Integers) -> int:
    """Closes up the batch over the patients who have no rows, and counts the others."""
    if not len(bounds):
        return len(batch)
    count = 0
    for at in range(len(batch)):
        if bounds[batch[at] + 1] > bounds[batch[at]]:
            batch[count] = batch[at]
            count += 1
    return count


@jit(_nrt=False)
def _returning_first(batch: Integers, bounds: Integers) -> int:
    """Moves the patients who have several rows to the front of the batch, and counts them."""
    count = 0
    for at in range(len(batch) if len(bounds) else 0):
        if bounds[batch[at] + 1] - bounds[batch[at]] > 1:
            batch[count], batch[at] = batch[at], batch[count]
            count += 1
    return count


@jit(_nrt=False)
def train_clients(
    space: Workspace,
    plan: KernelPlan,
    weights: Floats,
    learners: Learners,
    visits: Visits,
    privacy: Privacy,
    round_number: int,
    order: Integers,
    tally: Floats,
    results: tuple[Any, Any, Any, Any],
) -> None:
    """Fill `results`: each client's update, mean loss, and the patients clipped and seen."""
    updates, losses, clipped, seen = results
    private, has_linear = len(privacy.rates) > 0, len(learners.linear) > 0
    for k in range(len(learners.clients)):
        if k == 0 or learners.origins[k] != learners.origins[k - 1]:
            load_bank(space, START, weights[learners.origins[k]])
        run = learners.runs[k]
        pull = learners.pulls[k] if len(learners.pulls) else 0.0
        size, steps = learners.sizes[k], learners.steps[k]
        members = learners.members[learners.starts[k] : learners.starts[k] + size]
        bounds = visits.bounds[learners.starts[k] :]
        if has_linear and not private:
            load_bank(space, LINEAR, learners.linear[k])
        source, beta1_power, beta2_power = START, 1.0, 1.0
        loss, rows_clipped, rows_seen = 0.0, 0, 0
        for step in range(steps if size or not private else 0):
            moment = Moment(round_number, learners.clients[k], step)
            if private:
                rate, noise = privacy.rates[k], privacy.noise
                first, scale, addend = 0, 1 / (rate * size), PENDING
                batch_key = privacy.batch_keys[run]
                count = poisson_batch(order, size, rate, batch_key, moment, privacy.words)
                count = _with_rows(order[:count], bounds)
                for at in range(len(noise)):
                    noise[at] = learners.linear[k, at] if has_linear else np.float32(0)
                deviation = privacy.sigmas[k] * privacy.clip * scale
                add_gaussian(noise, deviation, privacy.noise_keys[run], moment)
                load_bank(space, PENDING, noise)
            else:
                first, count = shuffled_batch(
                    order, size, plan.batch_size, steps, plan.order_keys[run], moment
                )
                scale, addend = 1 / max(count, 1), LINEAR if has_linear else NO_BANK
            beta1_power, beta2_power = beta1_power * BETA1, beta2_power * BETA2
            lr, epsilon = plan.lrs[run], 0.0
            if plan.adam:
                lr, epsilon = adam_constants(lr, beta1_power, beta2_power)
            key, end = dropout_key(plan.dropout_keys[run], moment), first + count
            returning, visit = first + _returning_first(order[first:end], bounds), 0
            while True:  # an empty batch is one empty block, so that its noise is still applied
                if first < returning:
                    # One patient's rows are summed in a bank of their own, and clipped together.
                    rows = visits.rows[bounds[order[first]] : bounds[order[first] + 1]]
                    stop = min(visit + space.block_rows, len(rows))
                    positions, own_key = visits.counting[visit:stop], mix(key, order[first])
                    block = Block(rows, positions, own_key, False, privacy.clip, 1.0)
                    kept, ends, target = PATIENT if visit else NO_BANK, False, PATIENT
                else:
                    stop = min(first + space.block_rows, end)
                    block = Block(members, order[first:stop], key, private, privacy.clip, scale)
                    kept, ends, target = addend, stop == end, PENDING
                descent = Descent(
                    source, kept, ends, target, plan.adam, plan.momentum, pull, lr, epsilon
                )
                _train_block(space, plan, learners, block, descent, tally)
                if first < returning:
                    loss, visit = loss + tally[0] / len(block.members), stop
                    if visit == len(block.members):
                        add_patient_gradient(space, privacy.clip, scale, tally)
                        first, visit, rows_clipped = first + 1, 0, rows_clipped + int(tally[1])
                    continue
                loss += tally[0]
                rows_clipped += int(tally[1]) if private else 0
                if ends:
                    break
                first, addend = stop, PENDING
            source, rows_seen = WEIGHTS, rows_seen + count
        write_update(space, source, updates[k])
        losses[k], clipped[k], seen[k] = loss / max(rows_seen, 1), rows_clipped, rows_seen
