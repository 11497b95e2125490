"""Shape rules for the ops on which onnx's own inference gives up.

A rule returns the shape of one output, with None for an unknown size. It raises one of
UNKNOWN_OPERAND_ERRORS if it cannot tell even the rank.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_seam.graph.tensors import Dim, Shape, TensorSpec, fill_unknown_dims
from onnx_seam.shapes.context import MIN_OPEN_END, UNKNOWN_OPERAND_ERRORS, InferenceContext
from onnx_seam.shapes.symbols import hide_anonymous

_BROADCASTING = (
    "Add Sub Mul Div Pow Mod And Or Xor Equal Less LessOrEqual Greater GreaterOrEqual Where Max Min Sum PRelu"
)


def refine(ctx: InferenceContext, spec: TensorSpec) -> TensorSpec:
    """Fill in what is missing from the type of one of the node's outputs."""
    rule = _RULES.get(ctx.op)
    if rule is None or spec.inner is not None or (spec.shape is not None and None not in spec.shape):
        return spec
    try:
        found = [None if isinstance(size, int) and size < 0 else size for size in rule(ctx)]
    except UNKNOWN_OPERAND_ERRORS:
        return spec
    by_rule = spec._replace(shape=tuple(found))
    return by_rule if spec.shape is None else fill_unknown_dims(spec, by_rule)


def _reshape(ctx: InferenceContext) -> list[Dim]:
    """Return a Reshape's target, with each 0 and -1 resolved."""
    before = ctx.operands[0].spec.shape
    target: list[Dim] = ctx.setting(1, "shape")
    if not ctx.attribute("allowzero"):
        target = [
            (before[axis] if before else None) if size == 0 else size for axis, size in enumerate(target)
        ]
    if -1 in target and before is not None:
        target[target.index(-1)] = ctx.symbols.quotient(before, [size for size in target if size != -1])
    return target


def _slice(ctx: InferenceContext) -> list[Dim]:
    """Return a Slice's shape. A cut axis keeps a symbol only if the slice starts at 0 with a step of 1."""
    shape = list(ctx.shape(0))
    for axis, start, end, step in ctx.slices():
        size, shape[axis] = shape[axis], None
        if isinstance(size, int) and step and step > 0 and isinstance(start, int) and isinstance(end, int):
            shape[axis] = len(range(size)[start:end:step])
        elif (start, step) != (0, 1) or end is None:
            continue
        elif end == size or (isinstance(end, int) and end >= MIN_OPEN_END):
            shape[axis] = size
        elif isinstance(end, str) and isinstance(size, int) and size > 0:
            shape[axis] = ctx.symbols.clamped(end)
    return shape


def _concat(ctx: InferenceContext) -> list[Dim]:
    """Return a Concat's shape.

    onnxruntime lets an empty operand, such as a new cache, have any sizes on the other axes.
    """
    shapes, axis = [info.spec.shape for info in ctx.operands], ctx.attribute("axis")
    ranked = [shape for shape in shapes if shape]
    non_empty = [shape for shape in ranked if isinstance(shape[axis], int) and 0 not in shape]
    if non_empty:
        shape = [_most_informative(sizes) for sizes in zip(*non_empty, strict=True)]
    else:
        columns = zip(*ranked, strict=True)
        shape = [sizes[0] if len(set(sizes)) == 1 and None not in shapes else None for sizes in columns]
    shape[axis] = ctx.symbols.total(each[axis] if each else None for each in shapes)
    return shape


def _most_informative(sizes: Shape) -> Dim:
    """Of sizes that are equal, prefer a number, and then a name that the user knows."""
    return max(
        sizes, key=lambda size: (isinstance(size, int), hide_anonymous(size) is not None, size is not None)
    )


def _flatten(ctx: InferenceContext) -> list[Dim]:
    shape, axis = ctx.operands[0].spec.shape, ctx.attribute("axis", 1)
    return (
        [None, None]
        if shape is None
        else [ctx.symbols.product(half) for half in (shape[:axis], shape[axis:])]
    )


def _range(ctx: InferenceContext) -> list[Dim]:
    """Return a Range's shape, which is symbolic if it counts from 0 to a symbol."""
    start, limit, step = (ctx.value(position).item() for position in range(3))
    return [limit if (start, step) == (0, 1) and isinstance(limit, str) else None]


def _conv(ctx: InferenceContext) -> list[Dim]:
    """Return a Conv's shape. A spatial size is known only where the padding preserves it."""
    filters, _, *kernel = ctx.shape(1)
    batch, _, *sides = ctx.operands[0].spec.shape or [None] * (len(kernel) + 2)
    ones = [1] * len(kernel)
    pads = ctx.attribute("pads", [0] * 2 * len(kernel))
    is_same = ctx.attribute("auto_pad", b"").startswith(b"SAME")
    steps = zip(sides, kernel, ctx.attribute("strides", ones), ctx.attribute("dilations", ones), strict=True)
    shape = [batch, filters]
    for axis, (side, width, stride, dilation) in enumerate(steps):
        padded = isinstance(width, int) and pads[axis] + pads[axis + len(kernel)] == dilation * (width - 1)
        shape.append(side if stride == 1 and (is_same or padded) else None)
    return shape


def _conv_transpose(ctx: InferenceContext) -> list[Dim]:
    """Return a ConvTranspose's shape. Spatial sizes are known only from `output_shape`."""
    _, filters, *kernel = ctx.operands[1].spec.shape or [None] * len(ctx.shape(0))
    batch = (ctx.operands[0].spec.shape or [None])[0]
    sides = ctx.attribute("output_shape") or [None] * len(kernel)
    return [batch, ctx.symbols.product([filters, ctx.attribute("group", 1)]), *sides[-len(kernel) :]]


def _resize(ctx: InferenceContext) -> list[Dim]:
    """Return a Resize's shape: its given sizes, or the operand's wherever the scale is 1."""
    shape = ctx.shape(0)
    if ctx.attribute("axes") or ctx.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        raise LookupError
    if ctx.has(3):
        return list(ctx.value(3))
    scales = ctx.value(2 if ctx.has(2) else 1)
    is_cropped = ctx.attribute("coordinate_transformation_mode") == b"tf_crop_and_resize"
    return [
        size if scale == 1 and not is_cropped else None for size, scale in zip(shape, scales, strict=True)
    ]


def _broadcast(ctx: InferenceContext) -> Sequence[Dim]:
    return ctx.symbols.broadcast([ctx.shape(position) for position in range(len(ctx.operands))])


def _row_count(ctx: InferenceContext) -> Dim:
    """Return the rows of an ai.onnx.ml op's result, which is a table. A vector is one row."""
    shape = ctx.operands[0].spec.shape
    return None if shape is None else 1 if len(shape) < 2 else shape[0]


def _classifier(ctx: InferenceContext) -> list[Dim]:
    """Return the shape of a classifier's labels or scores. Of two classes, runtimes score one or both."""
    classes = ctx.attribute("classlabels_strings") or ctx.attribute("classlabels_int64s")
    classes = classes or ctx.attribute("classlabels_ints", ())
    # Without probabilities, support vectors give a score for each pair of classes.
    is_pairwise = ctx.attribute("vectors_per_class") and not ctx.attribute("prob_a")
    scores = len(classes) if len(classes) > 2 and not is_pairwise else None
    return [_row_count(ctx), scores] if ctx.output else [_row_count(ctx)]


def _array_feature_extractor(ctx: InferenceContext) -> list[Dim]:
    """Return the operand's shape, with one column for each index."""
    *leading, _ = ctx.shape(0)
    indices = ctx.operands[1].spec.shape
    return [*(leading or [1]), None if indices is None else ctx.symbols.product(indices)]


def _dict_vectorizer(ctx: InferenceContext) -> list[Dim]:
    return [1, len(ctx.attribute("string_vocabulary") or ctx.attribute("int64_vocabulary"))]


_ML_RULES: dict[str, Callable[[InferenceContext], Sequence[Dim]]] = {
    **dict.fromkeys(
        ("Scaler", "Normalizer", "Imputer", "Binarizer", "LabelEncoder", "CategoryMapper"),
        lambda ctx: ctx.shape(0),
    ),
    **dict.fromkeys(("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier"), _classifier),
    **dict.fromkeys(
        ("TreeEnsembleRegressor", "TreeEnsemble"), lambda ctx: [_row_count(ctx), ctx.attribute("n_targets")]
    ),
    "LinearRegressor": lambda ctx: [_row_count(ctx), ctx.attribute("targets", 1)],
    "SVMRegressor": lambda ctx: [_row_count(ctx), 1],
    "FeatureVectorizer": lambda ctx: [_row_count(ctx), sum(ctx.attribute("inputdimensions"))],
    "ArrayFeatureExtractor": _array_feature_extractor,
    "DictVectorizer": _dict_vectorizer,
    "CastMap": lambda _: [1, None],
}


_RULES: dict[str, Callable[[InferenceContext], Sequence[Dim]]] = {
    **dict.fromkeys(_BROADCASTING.split(), _broadcast),
    **{f"ai.onnx.ml.{op}": rule for op, rule in _ML_RULES.items()},
    "Reshape": _reshape,
    "Expand": lambda ctx: ctx.symbols.broadcast([ctx.shape(0), tuple(ctx.value(1))]),
    "ConstantOfShape": lambda ctx: list(ctx.value(0)),
    "Slice": _slice,
    "Concat": _concat,
    "Flatten": _flatten,
    "Range": _range,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    **dict.fromkeys(("MaxUnpool", "TopK"), lambda ctx: [None] * len(ctx.shape(0))),
    **dict.fromkeys(("Dropout", "MeanVarianceNormalization"), lambda ctx: ctx.shape(0)),
    "Resize": _resize,
    "STFT": lambda ctx: [(ctx.operands[0].spec.shape or [None])[0], None, None, 2],
    "Unsqueeze": lambda ctx: [None] * (len(ctx.shape(0)) + len(ctx.setting(1, "axes"))),
}
