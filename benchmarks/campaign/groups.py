"""The models and kinds of fault that `verify`'s rules were tuned on, and those that are held out.

One that leads to a change in the rules is no longer held out: move it to the tuned group.
"""

from benchmarks.campaign.convention_faults import CONVENTION_FAULTS
from benchmarks.campaign.dataflow_faults import DATAFLOW_FAULTS
from benchmarks.campaign.export_faults import EXPORT_FAULTS
from benchmarks.campaign.faults import FAULTS
from benchmarks.campaign.fusion_faults import FUSION_FAULTS
from benchmarks.campaign.kernel_faults import KERNEL_FAULTS
from benchmarks.campaign.lowering_faults import LOWERING_FAULTS

TUNED, HELD_OUT = "tuned", "held-out"
PLANTERS = FAULTS | CONVENTION_FAULTS | DATAFLOW_FAULTS | LOWERING_FAULTS | EXPORT_FAULTS | KERNEL_FAULTS
PLANTERS |= FUSION_FAULTS
HELD_OUT_FAULTS = list(FUSION_FAULTS)
GROUPS = {
    "model": {
        TUNED: [
            *("minilm", "t5_encoder", "resnet50", "ocr_det", "ocr_rec", "ocr_cls", "yolo"),
            *("gtcrn", "dtln", "moonshine", "magika", "silero_sequence"),
            *("basic_pitch", "wake_embedding", "nakdimon", "orientation", "aecmos", "swift_f0"),
            *("captcha", "pyannote", "dtln_waveform"),
        ],
        HELD_OUT: ["plcmos", "watermark", "tagger"],
    },
    "fault": {TUNED: [name for name in PLANTERS if name not in HELD_OUT_FAULTS], HELD_OUT: HELD_OUT_FAULTS},
}


def members(field, names):
    """Replace each group's name with its models or its kinds of fault."""
    return [member for name in names for member in GROUPS[field].get(name, [name])]


def group_of(record, field):
    return HELD_OUT if record[field] in GROUPS[field][HELD_OUT] else TUNED
