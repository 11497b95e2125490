"""Every fixed threshold behind a verdict, a warning or blame, each with its reason.

Users set tolerances; these are the numbers that they cannot set. Limits on time and memory are not here,
as they change no answer. A figure in decibels is an SQNR: 20 dB is an error of 10%, and 40 dB one of 1%.
"""

# Default tolerances, as (rtol, atol per unit of the tensor's magnitude)

DEFAULT_TOLERANCES = {
    "float64": (1e-7, 1e-9),
    "complex128": (1e-7, 1e-9),
    "float32": (1e-3, 1e-4),  # graph optimisation of well-conditioned models stays within it
    "complex64": (1e-3, 1e-4),
    "float16": (1e-2, 1e-2),  # about ten of its last places
    "bfloat16": (5e-2, 5e-2),  # about six of its last places
}
NARROW_FLOAT_TOLERANCE = (0.25, 0.05)  # for 8 bits and fewer: about one last place
EDGE_CASE_ALLOWANCE_DB = 6  # twice the noise, as rounding is worse at the edge of what a model is for
MIN_EDGE_CASE_COSINE = 0.5  # a loose limit, loosened further, must still fail an unrelated tensor

# One tensor

GROSS_ERROR_DB = 10  # no conversion that is worth shipping does worse
PROBABILITY_SUM_ERROR = 0.01  # values that add up to 1 within this, as in float16, are a Softmax's
SATURATED_BELOW = 0.1  # a Sigmoid this near 0, or a Tanh or a Softmax's peak this near 1, has lost its signal
SATURATED_SHARE_OF_RANGE = 0.1  # so it may be off by the allowed relative error of this much of its range
NOTABLE_GAIN_ERROR = 0.01  # a scale that is off by less is rounding, and not worth a warning
NOTABLE_GAIN_ERROR_FOR_TOP1 = 0.1  # top-1 users accept more noise, so only a larger one is

# A mask's filler, such as -1e9, which would excuse any error in the rest of its tensor

MIN_FILLER = 9e3  # just under the -1e4 of masks that are made for float16
FILLER_GAP = 100  # how many times larger filler is than every other value
FILLER_SPREAD = 1.1  # largest over smallest; positive values count as filler only if they are so alike
FILLER_RTOL = 0.01  # filler that is this near the source's has only been rounded, and is no noise
CLIPPED_FILLER_SPREAD = 1.01  # values that may be clipped must be this alike, as no activations are
CLIPPED_FILLER_GAP = 10  # clipped filler still masks if it is this many times the largest real value
CLIPPED_FILLER_ABOVE = 1e8  # or this large
ALWAYS_FILLER = 1e30  # whatever the other values are
MASKING_GAP = 20  # below the real values; a quantiser needs a small filler, and this leaves a weight of 2e-9
MASKED_PROBABILITY = 1e-9  # attention gives no more to padding, even with a filler as small as -30

# Channels with a scale of their own, such as scores beside boxes in pixels

CHANNEL_GAP = 8  # between the scales of two groups; less is the usual spread among channels
FEW_CHANNEL_VALUES = 8  # with fewer values, a channel's scale is partly chance
CHANNEL_GAP_IF_FEW = 100  # so the gap has to be wider
SHORT_AXIS = 16  # with no more channels, each may be a quantity of its own, and a gradual fall counts
SHORT_AXIS_SPAN = 100  # once the scale is down by this factor
NEGLIGIBLE_CHANNEL_BELOW = 0.01  # of 1 or the tensor's scale, if less; rounding may wipe out such a channel
MIN_CHANNEL_DENSITY = 0.25  # of the others' share of non-zero values; a rarer one is mostly chance too
COLLAPSED_NOISE_SHARE = 0.5  # of their power; scores that become one value and lose less were flat already

# Rows that a TopK selected

WIDEST_TIE = 0.1  # scores that differ by a larger share are never tied, however loose the limits
SAME_ROWS_DB = 40  # rows that were only computed in another order are this alike, even in float16

# What a pass proves

NEAR_ZERO = 1e-4  # an output that stays below it shows little of what the model computes
IDLE_OUTPUT_BELOW = 0.01  # a detector's scores when it finds nothing, so an edge-case sample is added
SAME_RUN_DB = 20  # the source, run again on another processor, is at least this near its exported values
TOP1_ALONE_DB = 30  # one of several outputs that only top-1 checks may hold no scores; warn below it
NOISE_FLOOR_MARGIN = 4  # an error within this many times the unsplit source's own is the backend's
HARMLESS_DB = 30  # an output above it is good, however much better another kernel makes it
POOR_INT8_DB = 20  # below it, saturating 8-bit products may be part of the cause
CHANGED_ROW_FACTOR = 4  # times the median row's error, since rounding moves every row of a table a little
MIN_CHANGED_ROW_ERROR = 1e-4  # relative; less is float32's rounding

# Changing float32's last bits, to see how much of an error is only rounding

CHECK_PERTURBATION = 2.0**-21  # four of its last places, on the inputs of a rewritten or optimised graph
MAX_NOISE_ON_ZEROS = 0.01  # a norm with the usual epsilon amplifies that noise to 2e-4; a step, to about 1
SEARCH_PERTURBATION = 5e-7  # about as much, on what the CPU's parts give a device
PROBE_PERTURBATION = 1e-6  # about eight last places, on the inputs of a probed layer
PROBE_HALF_PERTURBATION = 1e-3  # one last place of float16, if the layer computes in half precision

# The accuracy search

TOP1_NOMINAL_DB = 10  # a top-1 limit allows no definite noise, so errors are ranked against this much
UNMEASURED_FAILURE_RATIO = 2  # for a failure that no figure shows: clearly over 1, but not the worst
NEAR_LIMIT_RATIO = 0.1  # within 10 dB of its limit, a plan is also run with the CPU's last bits changed
MAX_HEADROOM = 4  # 6 dB: the most room that the spread of those runs can demand
SEARCH_MARGIN = 0.9  # of the allowed error, that a round aims at; layers' errors only roughly add up
OUTLIER_FACTOR = 4  # a sample with so many times the median one's noise has a cause of its own
STALE_RANKING_FACTOR = 4  # an error this many times what a ranking accounts for has another cause
FUSION_ERROR_FACTOR = 10  # if a segment errs this many times more than its pieces, they err only together
NOTABLE_MOVED_SHARE = 0.1  # of the compute; a sample whose moves cost more than this is named

# Choosing precisions

MIN_STEPS_IN_CONCAT = 8  # an input with fewer steps of the joint quantiser has under 3 bits left
CLIPPING_GAIN = 1.25  # that a percentile must bring, as it clips more of other samples than of its own
MARGIN_STANDARD_ERRORS = 2  # under a task's figure on held-out samples
MARGIN_DEVIATIONS = 2  # of the samples' errors in dB, above their median; and more for few samples
MARGIN_EVENTS = 6  # changed decisions that the limit should allow, for a count of them to mean much
MAGNIFIED_EVENTS = 12  # the same, once magnified; with fewer, two scores on a threshold decide the figure
MAX_MAGNIFIED_SHARE = 0.25  # of all decisions; beyond it they no longer change in proportion to the error
MAX_GAIN = 20  # of a magnified error, which a limit of 1 would make endless
LEAST_PROBABILITY = 0.01  # nearer to 0 or 1, one step of a quantiser is a large but harmless error in a logit
OWN_ROUNDING_FACTOR = 2  # 3 dB; a device that only rounds in its own way is within 2 dB of the CPU
WORSE_ON_DEVICE_FACTOR = 10  # in all samples together; chance makes single ones differ several times over

# Pairing a part's layers with the source's

SAME_NAME_DB = 60  # a pairing by name that is this good is not questioned
SAME_NAME_LOW_PRECISION_DB = 25  # the same for a layer in 8 or 16 bits
RESEMBLES_DB = 10  # the least for a pairing without a name, as unrelated tensors give about 0
BETTER_MATCH_DB = 6  # how much better another tensor must match, to overrule the name
NAME_STEM_BONUS_DB = 2  # a small bias hides in the rounding, so a near tie goes to the name's stem
BEYOND_ROUNDING_DB = 40  # a layer with a lower SQNR of its own has done more than round
COMPENSATED_BY_DB = 12  # a layer that is this much better in the chain than alone undoes an earlier change

# Probing one changed layer

PROBE_SAME_DB = 100  # float32's own rounding
PROBE_FLOAT_DB = 40  # what a right float32 layer keeps on values far from the samples'
FLOAT_OVER_PRESET_DB = 26  # and how far above a preset: with fp16, the default rtol of float32
PROBE_HALF_DB = 20  # what a right layer in half precision keeps
PROBE_WORSE_DB = 10  # how much worse than on the sample, so that known rounding is not reported again
PROBE_STABLE_DB = 20  # the source must move this much less than the error when its last bits change
PROBE_NEGLIGIBLE = 1e-4  # of the result's magnitude on a real sample; a smaller error is no fault

# What rounding explains

ROUNDING_MARGIN = 16  # times the power of rounding to the nearest; cleverer methods move weights further
CHANNEL_ROUNDING_MARGIN = 64  # in one channel, whose error may be a single draw, among thousands
PROBE_CHANNEL_DB = 20  # of its own signal or the tensor's; a channel that is this good is never in doubt
WRONG_CHANNEL_RATIO = 10  # a channel with this many times the allowed power is wrong, and not retrained
UNDOING_COSINE = 0.4  # against the error that reaches a layer; -1 undoes just that, and chance gives about 0
RETRAINED_DB = 20  # a layer with the same ops, and no more left unexplained, may only have been retrained
ROUNDED_STEPS = 0.7  # RMS; rounding to the nearest is off by 0.3 of a step, and either way by up to 0.6
MISROUNDED_STEPS = 2  # in one row; methods that correct earlier rows' errors move the last ones further
WRONG_GAIN = 0.04  # of a whole weight; 4-bit quantisers that clip each block's largest value lose less
CHANCE_GAIN_POWER = 25  # five standard deviations, for the gain that rounding gives a small weight
SLIGHT_CHANGE_DB = 60  # with its weight put back, a right layer is far above this
NOTABLE_EFFECT_DB = 6  # a change whose effect is this near the chain's error makes a quarter of it
OFFSET_SHARE = 0.8  # of its power; an error that is this constant in each channel is a change of bias
SHIFTED_WEIGHT = 2.0**-8  # of a weight's size: even if its values are all equal, bfloat16 moves them less
SMALL_WEIGHT_ERROR = 0.01  # of the typical row; it stands for the step of a weight that is stored in floats
COARSEST_FLOAT_STEP = 1 / 63  # of the largest value: seven bits, the fewest that 8-bit quantisers use
WRONG_ROW_SHARE = 0.25  # of its size; a row or column that is off by less is left to the layer's result
CLIPPED_LAYER_DB = 25  # a layer that clips notably and is no better has a wrong range, or wrong inputs
UNPREDICTED_LAYER_DB = 30  # a quantised op whose rounding cannot be predicted is in doubt below this
UNRELATED_DB = 3  # and wrong below this, since an unrelated result gives about 0

# Blame

SAME_IN_OTHER_FORM_DB = 80  # a decoder's tensor with and without a cache: only the order of sums differs
EXPLAINS_MOST_DB = 3  # a layer whose effect is this near the whole error explains half of it
EXPLAINS_LITTLE_DB = 20  # one that is this far from it explains a hundredth
FUSION_SUSPECTED_DB = 6  # all layers' effects together are this far from the error: they explain a quarter
SUSPECT_BLOCK_DB = 10  # a block of layers with a tenth of the worst one's error may hold the culprit
NEGLIGIBLE_LAYER_DB = 60  # a layer whose error is this far under the worst's shares no blame
EQUAL_EFFECT_DB = 1  # two effects this close are one quantiser, counted for the layers on both its sides
NOTABLY_CLIPPED = 0.01  # the share of values that a quantiser must clip for that to be mentioned
UNEXPLAINED_BY_LAYERS_DB = 20  # if all layers together are this much better than the chain, say so
