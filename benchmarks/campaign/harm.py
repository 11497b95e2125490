"""Judge a chain of parts with plain onnxruntime, on every output of the model."""

import numpy as np
import onnxruntime as ort

from tests.support.judge import run_session, session, sqnr

HARMFUL_BELOW_DB, WORSE_BY_DB = 30, 3
SHIPPABLE_DB = 15
# Channels that share an output with much larger ones, whose SQNR would hide theirs.
CHANNELS = {"yolo": {"boxes": np.s_[:, :4], "scores": np.s_[:, 4:]}}


def default_session(file):
    """With the graph optimisations on, so that Q/DQ groups run as integer kernels."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(file, options)


def stepped(file, samples, load=session):
    loaded = load(file)
    return [sample | run_session(loaded, sample) for sample in samples]


class Judge:
    def __init__(self, model, outputs, expected):
        self.expected, groups = expected, CHANNELS.get(model, {}).items()
        self.views = {view: (outputs[0], channels) for view, channels in groups}
        self.views = self.views or {output: (output, ...) for output in outputs}

    def worst(self, files, samples, load=session):
        """Return the SQNR of the worst sample for each output, or for each group of its channels."""
        try:
            for file in files:
                samples = stepped(file, samples, load)
        except Exception:
            return dict.fromkeys(self.views, -np.inf)
        pairs = list(zip(samples, self.expected, strict=True))
        return {
            view: min(_level(got[output], ref[output], channels) for got, ref in pairs)
            for view, (output, channels) in self.views.items()
        }


def _level(got, expected, channels):
    if got.shape != expected.shape or not np.isfinite(got).all():
        return -np.inf
    return float(sqnr(got[channels], expected[channels]))


def is_harmful(levels, correct):
    return any(level < min(HARMFUL_BELOW_DB, correct[view] - WORSE_BY_DB) for view, level in levels.items())
