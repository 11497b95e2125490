"""python -m benchmarks.chain [MODEL ...]: a token's time in `Chain`, beside one default session's.

Both decode greedily, taking turns every few tokens, so that they meet the same noise from the machine.
"""

import itertools
import os
import sys
import tempfile
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

from partitioner import partition
from tests.support.real_models import real_model
from verifier import Chain

PARTS, TOKENS, TURN, HEAD_SIZE = 4, 64, 8, 64
PROMPT = np.arange(100, 116)[np.newaxis]


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def decode(session):
    """Yield each token, with the seconds that the session took for it: on the clock, and of the processor."""
    caches = [item for item in session.get_inputs() if item.name.startswith("past_key_values")]
    state = {item.name: np.zeros((1, item.shape[1], 0, HEAD_SIZE), np.float32) for item in caches}
    names = ["logits", *(name.replace("past_key_values", "present") for name in state)]
    ids, total = PROMPT, PROMPT.size
    while True:
        feeds = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64), **state}
        started = clocks()
        logits, *presents = session.run(names, feeds)
        seconds = clocks() - started
        ids, total, state = logits[:, -1:].argmax(-1), total + 1, dict(zip(state, presents, strict=True))
        yield ids.item(), seconds


def compare(name, parts, threads):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    sides = decode(ort.InferenceSession(real_model(name), options)), decode(Chain(parts, threads=threads))
    plain, chain = [], []
    for _ in range(TOKENS // TURN):
        for side, results in zip(sides, (plain, chain), strict=True):
            results += itertools.islice(side, TURN)
            time.sleep(0.1)  # a default session's threads spin for a while after its run
    same = sum(ours == theirs for (ours, _), (theirs, _) in zip(chain, plain, strict=True))
    theirs, ours = (1000 * np.median([seconds for _, seconds in side[1:]], axis=0) for side in (plain, chain))
    times = (f"{a:.1f} | {b:.1f} | {b / a:.2f}" for a, b in zip(theirs, ours, strict=True))
    print(f"| {name} | {threads} | {' | '.join(times)} | {same} of {TOKENS} |", flush=True)


def main():
    times = "Session ms | `Chain` ms | Ratio | Session CPU ms | `Chain` CPU ms | Ratio"
    print(f"| Model | Threads | {times} | Same tokens |\n|---|{'--:|' * 8}")
    for name in sys.argv[1:] or ["smol_q4", "smol_fp32"]:
        with tempfile.TemporaryDirectory() as parts:
            partition(real_model(name), parts, parts=PARTS)
            for threads in (1, 2):
                compare(name, parts, threads)


if __name__ == "__main__":
    main()
