"""The meaning of each term on the pages. They are listed at the foot, and shown over the headings."""

TERMS = {
    "source": "The whole model, whose results count as right.",
    "part": "One model in the chain, on one device.",
    "backend": "The runtime that ran a part here.",
    "boundary": "A tensor that one part makes and a later one reads.",
    "crossing": "The boundaries that are on their way at one place in the chain.",
    "sample": "One set of inputs. Each tensor is shown for the sample that did worst against its limit.",
    "structure": "Identical if every node and weight of the parts is the source's, and otherwise modified.",
    "exact": "Every bit is the source's.",
    "pass": "It differs from the source's, within its limit.",
    "fail": "It is outside its limit, or the part is missing or will not run.",
    "inconclusive": "Nothing was found wrong, but the run cannot show that the parts are right.",
    "inherited": "A part that fails only because of the error in what it was fed.",
    "accumulated error": "The largest difference from the source in the real chain, with all that came "
    "before it. The CSV and JSON files call this chained.",
    "own error": "The same when the part is fed the source's values, so that it is the part's alone. The "
    "CSV and JSON files call this isolated.",
    "mean error": "The mean size of the differences.",
    "noise floor": "The error of the unsplit source on the same backend, which is not the split's fault.",
    "limit": "What the tensor was held to. Each value may be off by atol + rtol \u00d7 the source's value. "
    "By default, atol follows the tensor's magnitude.",
    "limit used": "The larger of the two errors, as a multiple of what the limit allows. Over 1 is a "
    "failure, unless the reason excuses it.",
    "mismatches": "The values that are outside atol and rtol, whether or not those are the limit.",
    "SQNR": "Signal over error, in decibels. Higher is better: 20 dB is an error of 10%, and 40 dB of 1%.",
    "cosine": "How nearly two tensors point the same way, whatever their scale. 1 is best.",
    "MSE": "The mean of the squared differences.",
    "top-1": "The share of rows whose highest score is in the same place as the source's.",
    "NaN, Inf, unlike": "An error that no number measures: a value is finite on one side only, or the "
    "shapes or types differ. Charts draw it as infinite.",
    "running": "The mean time that a part takes for a sample or a step, once it is loaded.",
    "loading": "The longest that a sample waited for a part to be loaded and compiled.",
}
TASK_TERMS = {
    "agreement": "How well the parts do the task, with the source's results as the truth. 1 is best.",
    "F1": "Twice the matched detections, over those of both sides together.",
    "IoU": "The area that two boxes or masks share, over that which they cover together.",
}
LAYER_TERMS = {
    "layer": "An op with its weights and its quantisers.",
    "depth": "A layer's place in run order.",
    "effect": "The SQNR of the model's outputs if only this layer differed from the source's.",
    "own SQNR": "That of the layer's result, when it is fed the source's values.",
    "accumulated SQNR": "That of the layer's result in the real chain.",
    "clipped": "The share of the layer's values that its quantiser cuts off.",
    "float16 headroom": "How many times larger the layer's values could be before they overflow float16.",
    "restored": "Put back as the source has it, which for a quantised model means kept in float.",
}
STEP_TERMS = {
    "step": "One turn of the loop, counted from 0. A decoder's step 0 takes the prompt.",
    "state": "An output that is fed back as an input of the next step, such as a cache.",
}
SUITE_TERMS = {
    "outcome": "What pytest made of the case: its comparison, its expectations and its baseline together.",
    "comparison": "Whether the parts match the source: exact in every bit, pass within limits, or fail. "
    "It is inconclusive if the run cannot tell.",
    "accumulated error": "The largest difference from the source in any compared tensor.",
    "baseline": "The figures that were last accepted. They were checked or stored; or the case uses none; "
    "or they are missing; or the case failed first, so they were not checked or not stored.",
}
_MEANINGS = {
    term.lower(): meaning
    for term, meaning in (SUITE_TERMS | TERMS | TASK_TERMS | LAYER_TERMS | STEP_TERMS).items()
}


def meaning_of(heading: str) -> str:
    """Return the explanation of a column's heading, or nothing if it needs none."""
    return _MEANINGS.get(heading.lower(), "")
