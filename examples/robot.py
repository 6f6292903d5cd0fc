"""Learning on a robot, whose data outlives its learner.

    python examples/robot.py [--checkpoints FOLDER] [--rate HZ]

The arm and its camera are simulated, in robot_arm.py, and the policy is linear, so that a run takes
seconds on a CPU. The tables and the loops are the parts to keep.

    actor --every step--> online --half of a batch--> learner --policy--> actor
    actor --interventions--> demonstrations --the other half--> learner

- The *actor* steps at a fixed rate, and never waits for the learner.
- When the arm goes wrong, a person takes over. Those steps join the *demonstrations* too.
- The *learner* keeps all that it knows in a table. This run keeps killing and restarting it.
- Camera frames are stored as JPEG, and each *checkpoint* writes only the new ones. A later run with
  the same folder goes on from there.
"""

import argparse
import multiprocessing
import tempfile
import time

import numpy as np
from robot_arm import PIXELS, Arm

from shmreplay import Jpeg, Server, Spec, Table, Transitions, attach, checkpointers, mix

DEMONSTRATIONS = 10  # episodes
BATCH = 32
LEARNING_RATE, EXPLORATION = 1.0, 0.3
KILLS = 3
STEPS_OF_A_LIFE, UPDATES_OF_A_LIFE, STEPS_WITHOUT_A_LEARNER = 30, 100, 20

processes = multiprocessing.get_context("fork")


def make_tables():
    step = {
        "observation": {
            "camera": Spec((PIXELS, PIXELS, 3), "uint8"),
            "gripper": Spec((2,), "float32"),
        },
        "action": Spec((2,), "float32"),
        "extras": {"number": Spec((), "int64"), "by_person": Spec((), "bool")},
    }
    online = Table(
        "online",
        max_size=100_000,
        signature=step,
        items=Transitions(),
        compress={"observation.camera": Jpeg(90)},
    )
    policy = {"weights": Spec((4, 2), "float64"), "updates": Spec((), "int64")}
    return [
        online,
        online.replace(name="demonstrations"),
        Table("policy", max_size=1, signature=policy),
    ]


# The model.


def features_of(observation):
    """Where the camera sees the target, and where the gripper is, from the middle of the table."""
    is_red = observation["camera"][..., 0] > 140
    places = np.linspace(0, 1, PIXELS)
    sums = np.stack([is_red.sum(-2) @ places, is_red.sum(-1) @ places], -1)
    target = sums / is_red.sum((-2, -1))[..., None]
    return np.concatenate([target, observation["gripper"]], -1) - 0.5


def improved(weights, batch):
    """Takes a step of reward-weighted regression: it imitates the actions that earned most."""
    features = features_of(batch["observation"])
    importance = np.exp(batch["reward"])
    errors = (batch["action"] - features @ weights) * importance[:, None]
    return weights + LEARNING_RATE * features.T @ errors / importance.sum()


def successes(weights, episodes=20):
    """Counts the episodes in which the policy reaches the target without help."""
    arm, count = Arm(seed=0), 0
    for _ in range(episodes):
        observation, terminated, truncated = arm.reset(), False, False
        while not (terminated or truncated):
            observation, _, terminated, truncated = arm.step(features_of(observation) @ weights)
        count += terminated
    return f"{count} of {episodes}"


def newest(policy):
    return policy.borrow(1)[0].data


# The processes.


def demonstrate():
    arm, extras = Arm(seed=1), {"number": -1, "by_person": True}
    with attach("demonstrations").stream() as stream:
        for _ in range(DEMONSTRATIONS):
            stream.start(arm.reset())
            terminated = truncated = False
            while not (terminated or truncated):
                action = arm.persons_action()
                observation, reward, terminated, truncated = arm.step(action)
                stream.step(action, reward, observation, terminated, truncated, extras=extras)


def act(rate, stop):
    online, demonstrations, policy = map(attach, ("online", "demonstrations", "policy"))
    arm, random = Arm(), np.random.default_rng()
    first = number = online.info.num_inserted
    interventions, longest_write = 0, 0.0
    observation, due = arm.reset(), time.monotonic()
    with online.stream() as every_step, demonstrations.stream() as corrections:
        while not stop.wait(max(0, due - time.monotonic())):
            due = max(due + 1 / rate, time.monotonic())  # a late step is not made up for
            by_person = arm.person_takes_over()
            if by_person:
                action = arm.persons_action()
            else:
                action = features_of(observation) @ newest(policy)["weights"]
                action = np.clip(random.normal(action, EXPLORATION), -1, 1)
            after, reward, terminated, truncated = arm.step(action)

            began = time.monotonic()
            # Given the observation, a stream starts a new episode wherever steps do not follow.
            known = {
                "observation": observation,
                "extras": {"number": number, "by_person": by_person},
            }
            for stream in [every_step, corrections] if by_person else [every_step]:
                stream.step(action, reward, after, terminated, truncated, **known)
            longest_write = max(longest_write, time.monotonic() - began)

            number, interventions = number + 1, interventions + by_person
            observation = arm.reset() if terminated or truncated else after
    print(f"acted: {number - first} steps, of which {interventions} were interventions")
    print(f"longest write: {1000 * longest_write:.1f} ms", flush=True)


def learn():
    policy = attach("policy")
    weights, updates = newest(policy)["weights"], newest(policy)["updates"]
    print(f"learner starts: from update {updates}", flush=True)
    for _, batch in mix({"demonstrations": 1, "online": 1}).batches(BATCH):
        weights, updates = improved(weights, batch), updates + 1
        policy.insert({"weights": weights, "updates": updates})


# The run.


def start(work, *arguments):
    process = processes.Process(target=work, args=arguments, daemon=True)
    process.start()
    return process


def let_grow(table, items, *working):
    """Waits until the table has had so many more items."""
    goal = table.info.num_inserted + items
    while table.info.num_inserted < goal:
        if not all(process.is_alive() for process in working):
            raise SystemExit("a process has failed")
        time.sleep(0.01)


def supervise(online, policy, rate):
    stop = processes.Event()
    actor = start(act, rate, stop)
    for _ in range(KILLS):
        let_grow(online, STEPS_WITHOUT_A_LEARNER, actor)
        learner = start(learn)
        let_grow(online, STEPS_OF_A_LIFE, actor, learner)
        let_grow(policy, UPDATES_OF_A_LIFE, actor, learner)
        learner.kill()  # as the kernel does when memory runs out: at any instruction
        learner.join()
        print(f"learner killed: at update {newest(policy)['updates']}", flush=True)
    stop.set()
    actor.join()


def run(folder, rate):
    checkpointer = checkpointers.DefaultCheckpointer(folder, every=1, incremental=True)
    with Server(make_tables(), checkpointer=checkpointer) as server:
        online, policy = server.attach("online"), server.attach("policy")
        if len(policy) == 0:
            demonstrate()
            policy.insert({"weights": np.zeros((4, 2)), "updates": 0})
        print(f"restored: {len(online)} steps")
        print(f"reached before: {successes(newest(policy)['weights'])}", flush=True)
        supervise(online, policy, rate)
        print(f"reached after: {successes(newest(policy)['weights'])}")
        print(f"stored: {len(online)} steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--checkpoints", metavar="FOLDER", help="keep them here, and go on from them"
    )
    parser.add_argument("--rate", type=float, default=30, metavar="HZ", help="steps a second")
    options = parser.parse_args()
    if not options.rate > 0:
        parser.error("--rate must be above 0")
    with tempfile.TemporaryDirectory() as temporary:
        run(options.checkpoints or temporary, options.rate)


if __name__ == "__main__":
    main()
