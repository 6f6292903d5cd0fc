"""Asynchronous GRPO on a toy task, in processes of which any may be killed at any moment.

    python examples/grpo.py [--kill]

A prompt is a row of digits. The right answer adds one to each digit, and then stops. The model is a
table of logits, so that a run takes seconds; the tables and the loops are the parts to keep.

    learner --tickets--> generators --rollouts--> grader --scored--> learner --policy--> generators

- Each stage *claims* its work, and commits only once its result is in the next table. What a killed
  process had claimed is given out again. So work can come twice, and the learner drops the repeats.
- A *ticket* allows one group of completions for one prompt. The learner keeps only a few out, so
  the generators cannot run far ahead of it.
- A group carries the *version* of the policy that made it. The learner expires the groups that are
  too old, and gives their prompts new tickets.
- Completions differ in length, and are trained on *packed* end to end, with no padding.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import time

import numpy as np

from shmreplay import (
    DeadlineExceededError,
    Ragged,
    Server,
    Spec,
    Table,
    TableFinishedError,
    attach,
    rate_limiters,
    selectors,
)

DIGITS = 5
END = DIGITS  # the token that ends a prompt, and an answer
LONGEST_ANSWER = 8
PROMPTS = 320
GROUP = 8  # completions of one prompt
BATCH = 8  # groups in one step of training
MOST_TICKETS = 2 * BATCH
MOST_LAG = 3  # how many versions old a group may be
LEARNING_RATE, CLIP = 20.0, 0.2

TOKENS, LOG_PROBS, NUMBER = Spec((None,), "int32"), Spec((None,), "float32"), Spec((), "int64")


def make_tables():
    completion = {"tokens": TOKENS, "log_probs": LOG_PROBS}
    group = {"prompt": NUMBER, "version": NUMBER, "completions": [completion] * GROUP}
    scored = group | {"rewards": Spec((GROUP,), "float32")}
    # All that the learner knows is one item, so it changes whole, and outlives the learner.
    state = {
        "version": NUMBER,
        "logits": Spec((END + 1, END + 1), "float64"),
        "times_trained": Spec((PROMPTS,), "int64"),
        "largest_lag": NUMBER,
    }
    room = 4 * MOST_TICKETS
    return [
        Table.queue("tickets", room, signature={"prompt": NUMBER}),
        Table.queue("rollouts", room, signature=group),
        Table.queue("scored", room, signature=scored, version="version"),
        Table(
            "policy",
            selectors.Lifo(),
            selectors.Fifo(),
            1,
            rate_limiters.MinSize(1),
            signature=state,
        ),
    ]


# The task, and the model.


def prompt_of(number):
    random = np.random.default_rng(number)
    return random.integers(DIGITS, size=random.integers(1, LONGEST_ANSWER - 1))


def reward_of(prompt, tokens):
    """The part of the answer that is right."""
    answer = [*(prompt + 1) % DIGITS, END]
    right = sum(given == wanted for given, wanted in zip(tokens, answer, strict=False))
    return right / max(len(tokens), len(answer))


def contexts_of(prompt, length):
    """What the model sees as it writes each token: the prompt's token in the same place."""
    return np.append(prompt, [END] * LONGEST_ANSWER)[:length]


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def complete(logits, prompt, random):
    log_probs = log_softmax(logits[contexts_of(prompt, LONGEST_ANSWER)])
    tokens = (log_probs + random.gumbel(size=log_probs.shape)).argmax(1)
    length = np.append(tokens[:-1], END).tolist().index(END) + 1
    return {"tokens": tokens[:length], "log_probs": log_probs[range(length), tokens[:length]]}


def solved_share(logits):
    """How often the model is wholly right, on prompts that it was not trained on."""
    random = np.random.default_rng(0)
    prompts = map(prompt_of, range(PROMPTS, PROMPTS + 200))
    return np.mean([reward_of(p, complete(logits, p, random)["tokens"]) == 1 for p in prompts])


def gradient_of(logits, groups, chosen):
    """Of GRPO's clipped objective, over the chosen groups of a batch."""
    members = groups["completions"]
    completions = list(itertools.product(chosen, members))
    tokens, offsets = Ragged([one["tokens"][row] for row, one in completions], TOKENS).packed()
    behaviour, _ = Ragged([one["log_probs"][row] for row, one in completions], LOG_PROBS).packed()
    lengths = np.diff(offsets)
    prompts = map(prompt_of, groups["prompt"][chosen].repeat(GROUP))
    contexts = np.concatenate(list(map(contexts_of, prompts, lengths)))

    rewards = groups["rewards"][chosen]
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)
    advantages = advantages.ravel().repeat(lengths)
    log_probs = log_softmax(logits[contexts])
    ratios = np.exp(log_probs[range(len(tokens)), tokens] - behaviour)
    is_clipped = np.where(advantages > 0, ratios > 1 + CLIP, ratios < 1 - CLIP)
    weights = np.where(is_clipped, 0, ratios * advantages) / len(tokens)
    gradient = np.zeros_like(logits)
    np.add.at(gradient, contexts, weights[:, None] * (np.eye(END + 1)[tokens] - np.exp(log_probs)))
    return gradient


# The stages. Each runs until the tables are finished.


def newest(policy):
    return policy.borrow(1)[0].data


def generate():
    tickets, rollouts, policy = map(attach, ("tickets", "rollouts", "policy"))
    random = np.random.default_rng()
    while True:
        with tickets.claim(1) as ticket:
            (number,) = ticket.data["prompt"]
            state, prompt = newest(policy), prompt_of(number)
            completions = [complete(state["logits"], prompt, random) for _ in range(GROUP)]
            time.sleep(0.3 if random.random() < 0.005 else 0.003)  # inference has stragglers
            group = {"prompt": number, "version": state["version"], "completions": completions}
            rollouts.insert(group)


def grade():
    rollouts, scored = attach("rollouts"), attach("scored")
    while True:
        with rollouts.claim(1) as claim:
            prompt = prompt_of(claim.data["prompt"][0])
            members = claim.data["completions"]
            rewards = [reward_of(prompt, member["tokens"][0]) for member in members]
            scored.extend(claim.data | {"rewards": [rewards]})


def issue_tickets(queues, untrained):
    """Gives tickets to untrained prompts that are in no queue, up to MOST_TICKETS."""
    # Work is in the next queue before it leaves the last, so reading them in order misses none.
    under_way = np.concatenate([queue.get(queue.keys()).data["prompt"] for queue in queues])
    waiting = np.setdiff1d(untrained, under_way)
    room = MOST_TICKETS - (len(untrained) - len(waiting))
    queues[0].extend({"prompt": waiting[:room]})


def train(state, groups):
    """Returns the learner's next state."""
    prompts, first_rows = np.unique(groups["prompt"], return_index=True)
    chosen = first_rows[state["times_trained"][prompts] == 0]
    if len(chosen) == 0:
        return state
    lag = state["version"] - groups["version"][chosen].min()
    trained_now = np.bincount(groups["prompt"][chosen], minlength=PROMPTS)
    return {
        "version": state["version"] + 1,
        "logits": state["logits"] + LEARNING_RATE * gradient_of(state["logits"], groups, chosen),
        "times_trained": state["times_trained"] + trained_now,
        "largest_lag": max(state["largest_lag"], lag),
    }


def learn():
    tickets, rollouts, scored, policy = map(attach, ("tickets", "rollouts", "scored", "policy"))
    while True:
        state = newest(policy)
        untrained = np.flatnonzero(state["times_trained"] == 0)
        if len(untrained) == 0:
            return
        scored.expire(state["version"] - MOST_LAG)
        issue_tickets([tickets, rollouts, scored], untrained)
        try:
            claim = scored.claim(min(BATCH, len(untrained)), timeout=0.1)
        except DeadlineExceededError:
            continue  # groups may have expired on arrival, and need new tickets
        with claim:
            policy.insert(train(state, claim.data))


# The run.


def run_stage(stage):
    with contextlib.suppress(TableFinishedError, KeyboardInterrupt):
        stage()


def start(stage):
    process = multiprocessing.get_context("fork").Process(
        target=run_stage, args=[stage], daemon=True
    )
    process.start()
    return process


def supervise(server, kill):
    """Runs the stages until the learner is done. Returns the names of those that were killed."""
    stages = [learn, grade, generate, generate, generate]
    processes = [start(stage) for stage in stages]
    policy, random, killed = server.attach("policy"), np.random.default_rng(), []
    while processes[0].exitcode != 0:
        time.sleep(random.uniform(0, 0.02))
        # One kill for every two steps of training, so that a slow machine gets ahead too.
        if kill and newest(policy)["version"] > 2 * len(killed):
            victim = processes[random.integers(len(stages))]
            victim.kill()
            victim.join()
        for place, stage in enumerate(stages):
            if (processes[place].exitcode or 0) < 0:  # a signal ended it
                processes[place] = start(stage)
                killed.append(stage.__name__)
        if any((process.exitcode or 0) > 0 for process in processes):
            raise SystemExit("a stage has failed")
    for name in ("tickets", "rollouts", "scored"):
        server.attach(name).finish()
    for process in processes:
        process.join()
    return killed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kill", action="store_true", help="kill the stages at random")
    kill = parser.parse_args().kill

    logits = np.zeros((END + 1, END + 1))
    with Server(make_tables()) as server:
        policy = server.attach("policy")
        untrained = np.zeros(PROMPTS, int)
        policy.insert(
            {"version": 0, "logits": logits, "times_trained": untrained, "largest_lag": 0}
        )
        killed = supervise(server, kill)
        state = newest(policy)
        infos = [server.attach(name).info for name in ("tickets", "rollouts", "scored")]

    trained = np.count_nonzero(state["times_trained"] == 1)
    reissued, expired = infos[0].num_inserted - PROMPTS, infos[2].num_expired
    print(f"solved: {solved_share(logits):.0%} before, {solved_share(state['logits']):.0%} after")
    print(f"trained exactly once: {trained} of {PROMPTS} prompts, in {state['version']} steps")
    print(f"largest lag: {state['largest_lag']} versions, of {MOST_LAG} allowed")
    print(f"expired: {expired} groups, for which {reissued} tickets were issued anew")
    print(f"killed: {len(killed)} processes", {name: killed.count(name) for name in sorted(killed)})
    print(f"given out again: {sum(info.num_abandoned for info in infos)} claimed items")
    # Had a kill lost a group, its prompt would have needed a ticket that no expiry accounts for.
    if trained < PROMPTS or reissued > expired or state["largest_lag"] > MOST_LAG:
        raise SystemExit("work was lost, repeated or too old")


if __name__ == "__main__":
    main()
