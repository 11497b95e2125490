"""Shape rules for the ops on which onnx's own inference gives up."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_seam.graph.tensors import Dim, Shape, TensorSpec, filled_from
from onnx_seam.shapes.context import CANNOT_TELL, TO_THE_END, InferenceContext
from onnx_seam.shapes.symbols import public

_BROADCASTING = (
    "Add Sub Mul Div Pow Mod And Or Xor Equal Less LessOrEqual Greater GreaterOrEqual Where Max Min Sum PRelu"
)


def _rows(site: InferenceContext) -> Dim:
    """A vector is one row. Whatever the operand's rank, the result is a table."""
    shape = site.operands[0].spec.shape
    return None if shape is None else 1 if len(shape) < 2 else shape[0]


def _classified(site: InferenceContext) -> list[Dim]:
    """A label and some scores for each row. With two classes, runtimes give one score or two."""
    classes = site.attribute("classlabels_strings") or site.attribute("classlabels_int64s")
    classes = classes or site.attribute("classlabels_ints", ())
    # Without probabilities, support vectors give a score for each pair of classes.
    is_pairwise = site.attribute("vectors_per_class") and not site.attribute("prob_a")
    scores = len(classes) if len(classes) > 2 and not is_pairwise else None
    return [_rows(site), scores] if site.output else [_rows(site)]


def _extracted(site: InferenceContext) -> list[Dim]:
    *leading, _ = site.shape(0)
    indices = site.operands[1].spec.shape
    return [*(leading or [1]), None if indices is None else site.symbols.product(indices)]


def _vocabulary(site: InferenceContext) -> list[Dim]:
    return [1, len(site.attribute("string_vocabulary") or site.attribute("int64_vocabulary"))]


_ML_RULES: dict[str, Callable[[InferenceContext], Sequence[Dim]]] = {
    **dict.fromkeys(
        ("Scaler", "Normalizer", "Imputer", "Binarizer", "LabelEncoder", "CategoryMapper"),
        lambda site: site.shape(0),
    ),
    **dict.fromkeys(("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier"), _classified),
    **dict.fromkeys(
        ("TreeEnsembleRegressor", "TreeEnsemble"), lambda site: [_rows(site), site.attribute("n_targets")]
    ),
    "LinearRegressor": lambda site: [_rows(site), site.attribute("targets", 1)],
    "SVMRegressor": lambda site: [_rows(site), 1],
    "FeatureVectorizer": lambda site: [_rows(site), sum(site.attribute("inputdimensions"))],
    "ArrayFeatureExtractor": _extracted,
    "DictVectorizer": _vocabulary,
    "CastMap": lambda _: [1, None],
}
CLASSICAL_RULES = {f"ai.onnx.ml.{op}": rule for op, rule in _ML_RULES.items()}


def refine(site: InferenceContext, spec: TensorSpec) -> TensorSpec:
    """Fill in what is missing from the type of one of the node's outputs."""
    rule = _RULES.get(site.op)
    if rule is None or spec.inner is not None or (spec.shape is not None and None not in spec.shape):
        return spec
    try:
        found = [None if isinstance(size, int) and size < 0 else size for size in rule(site)]
    except CANNOT_TELL:
        return spec
    by_rule = spec._replace(shape=tuple(found))
    return by_rule if spec.shape is None else filled_from(spec, by_rule)


def _reshape(site: InferenceContext) -> list[Dim]:
    before = site.operands[0].spec.shape
    target: list[Dim] = site.setting(1, "shape")
    if not site.attribute("allowzero"):
        target = [
            (before[axis] if before else None) if size == 0 else size for axis, size in enumerate(target)
        ]
    if -1 in target and before is not None:
        target[target.index(-1)] = site.symbols.quotient(before, [size for size in target if size != -1])
    return target


def _slice(site: InferenceContext) -> list[Dim]:
    shape = list(site.shape(0))
    for axis, start, end, step in site.slices():
        size, shape[axis] = shape[axis], None
        if isinstance(size, int) and step and step > 0 and isinstance(start, int) and isinstance(end, int):
            shape[axis] = len(range(size)[start:end:step])
        elif (start, step) != (0, 1) or end is None:
            continue
        elif end == size or (isinstance(end, int) and end >= TO_THE_END):
            shape[axis] = size
        elif isinstance(end, str) and isinstance(size, int) and size > 0:
            shape[axis] = site.symbols.clamped(end)
    return shape


def _concat(site: InferenceContext) -> list[Dim]:
    """onnxruntime lets an empty operand, such as a new cache, have any sizes on the other axes."""
    shapes, axis = [fact.spec.shape for fact in site.operands], site.attribute("axis")
    ranked = [shape for shape in shapes if shape]
    filled = [shape for shape in ranked if isinstance(shape[axis], int) and 0 not in shape]
    if filled:
        shape = [_most_telling(sizes) for sizes in zip(*filled, strict=True)]
    else:
        columns = zip(*ranked, strict=True)
        shape = [sizes[0] if len(set(sizes)) == 1 and None not in shapes else None for sizes in columns]
    shape[axis] = site.symbols.total(each[axis] if each else None for each in shapes)
    return shape


def _most_telling(sizes: Shape) -> Dim:
    """Of sizes that are equal, prefer a number, and then a name that the user knows."""
    return max(sizes, key=lambda size: (isinstance(size, int), public(size) is not None, size is not None))


def _flatten(site: InferenceContext) -> list[Dim]:
    shape, axis = site.operands[0].spec.shape, site.attribute("axis", 1)
    return (
        [None, None]
        if shape is None
        else [site.symbols.product(half) for half in (shape[:axis], shape[axis:])]
    )


def _range(site: InferenceContext) -> list[Dim]:
    start, limit, step = (site.value(position).item() for position in range(3))
    return [limit if (start, step) == (0, 1) and isinstance(limit, str) else None]


def _conv(site: InferenceContext) -> list[Dim]:
    filters, _, *kernel = site.shape(1)
    batch, _, *sides = site.operands[0].spec.shape or [None] * (len(kernel) + 2)
    ones = [1] * len(kernel)
    pads = site.attribute("pads", [0] * 2 * len(kernel))
    is_same = site.attribute("auto_pad", b"").startswith(b"SAME")
    steps = zip(
        sides, kernel, site.attribute("strides", ones), site.attribute("dilations", ones), strict=True
    )
    shape = [batch, filters]
    for axis, (side, width, stride, dilation) in enumerate(steps):
        padded = isinstance(width, int) and pads[axis] + pads[axis + len(kernel)] == dilation * (width - 1)
        shape.append(side if stride == 1 and (is_same or padded) else None)
    return shape


def _conv_transpose(site: InferenceContext) -> list[Dim]:
    _, filters, *kernel = site.operands[1].spec.shape or [None] * len(site.shape(0))
    batch = (site.operands[0].spec.shape or [None])[0]
    sides = site.attribute("output_shape") or [None] * len(kernel)
    return [batch, site.symbols.product([filters, site.attribute("group", 1)]), *sides[-len(kernel) :]]


def _resize(site: InferenceContext) -> list[Dim]:
    shape = site.shape(0)
    if site.attribute("axes") or site.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        raise LookupError
    if site.has(3):
        return list(site.value(3))
    scales = site.value(2 if site.has(2) else 1)
    is_cropped = site.attribute("coordinate_transformation_mode") == b"tf_crop_and_resize"
    return [
        size if scale == 1 and not is_cropped else None for size, scale in zip(shape, scales, strict=True)
    ]


def _broadcast(site: InferenceContext) -> Sequence[Dim]:
    return site.symbols.broadcast([site.shape(position) for position in range(len(site.operands))])


_RULES: dict[str, Callable[[InferenceContext], Sequence[Dim]]] = {
    **dict.fromkeys(_BROADCASTING.split(), _broadcast),
    **CLASSICAL_RULES,
    "Reshape": _reshape,
    "Expand": lambda site: site.symbols.broadcast([site.shape(0), tuple(site.value(1))]),
    "ConstantOfShape": lambda site: list(site.value(0)),
    "Slice": _slice,
    "Concat": _concat,
    "Flatten": _flatten,
    "Range": _range,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    **dict.fromkeys(("MaxUnpool", "TopK"), lambda site: [None] * len(site.shape(0))),
    **dict.fromkeys(("Dropout", "MeanVarianceNormalization"), lambda site: site.shape(0)),
    "Resize": _resize,
    "STFT": lambda site: [(site.operands[0].spec.shape or [None])[0], None, None, 2],
    "Unsqueeze": lambda site: [None] * (len(site.shape(0)) + len(site.setting(1, "axes"))),
}
