"""Families of ops that are the layers of a network or a pipeline."""

import numpy as np

from tests.support.random_nodes.generator import Fed, family, fed, floats

_PADDINGS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _window(d, rank, dilated_since=7):
    padding = d.maybe(d.choice(_PADDINGS))
    return {
        "auto_pad": padding,
        "pads": d.maybe(d.ints(2 * rank, 0, 2), 0.5 if padding in (None, "NOTSET") else 0.1),
        "strides": d.maybe(d.ints(rank, 1, 3)),
        "dilations": d.since(dilated_since, d.ints(rank, 1, 2)),
    }


@family()
def conv(d):
    rank, group = d.randint(1, 2), d.randint(1, 2)
    kernel, x = d.ints(rank, 1, 4), [2, 2 * group, *d.ints(rank, 1, 9)]
    options = {"group": group, "kernel_shape": d.maybe(kernel), **_window(d, rank)}
    if d.opset >= 10 and d.random() < 0.2:
        return d.node("ConvInteger", fed(x, np.uint8), np.ones((4, 2, *kernel), np.uint8), **options)
    return d.node("Conv", fed(x), d.choice((floats(4, 2, *kernel), fed([4, 2, *kernel]))), **options)


@family()
def conv_transpose(d):
    rank, group = d.randint(1, 2), d.randint(1, 2)
    kernel, sides = d.ints(rank, 1, 4), d.ints(rank, 1, 8)
    wanted = [*d.choice(([], [], [2, 3 * group])), *(side + d.randint(-1, 4) for side in sides)]
    options = {"output_shape": d.maybe(wanted, 0.4), "output_padding": d.maybe(d.ints(rank, 0, 1), 0.3)}
    options |= {"group": group, "kernel_shape": d.maybe(kernel), **_window(d, rank)}
    return d.node("ConvTranspose", fed([2, 2, *sides]), floats(2, 3, *kernel), **options)


@family()
def pool(d):
    op, dilated, ceiled = d.choice((("MaxPool", 10, 10), ("AveragePool", 19, 10), ("LpPool", 18, 18)))
    rank, outputs = d.randint(1, 2), d.randint(1, 2) if op == "MaxPool" and d.opset > 7 else 1
    options = {
        "kernel_shape": d.ints(rank, 1, 5),
        "ceil_mode": d.since(ceiled, 1),
        **_window(d, rank, dilated),
    }
    return d.node(op, fed([1, 2, *d.ints(rank, 1, 9)]), outputs=outputs, **options)


@family(9)
def unpool(d):
    shape = [1, 2, *d.ints(2, 1, 4)]
    options = {
        "kernel_shape": d.ints(2, 2, 3),
        "strides": d.maybe(d.ints(2, 1, 3)),
        "pads": d.maybe(d.ints(4, 0, 1)),
    }
    return d.node("MaxUnpool", fed(shape), fed(shape, np.int64), d.maybe([1, 2, 13, 13]), **options)


@family()
def resize(d):
    shape = [1, 2, *(d.choice((1, 3, 4, 5, 10, 20)) for _ in range(2))]
    axes = d.since(18, [axis - d.choice((0, 4)) for axis in d.sample((2, 3), d.randint(1, 2))])
    count = len(axes or (2, 3))
    scales = [1.0, 1.0][: 0 if axes else 2] + [d.choice((0.3, 0.7, 1.0, 1.1, 1.5, 2.0)) for _ in range(count)]
    if d.opset < 10:
        factors = [max(scale, 1.0) for scale in scales]
        return d.node(
            "Upsample",
            fed(shape),
            scales=np.float32(factors) if d.opset == 9 else factors,
            moved=(9, "scales"),
        )
    if d.opset == 10:
        return d.node("Resize", fed(shape), np.float32(scales))
    absent = floats(0) if d.opset < 13 else d.maybe(floats(0), 0.2)
    if d.random() < 0.5:
        sizes = [1, 2][: 0 if axes else 2] + d.ints(count, 1, 12)
        policy = d.since(18, d.choice(("not_larger", "not_smaller")))
        return d.node("Resize", fed(shape), absent, absent, sizes, axes=axes, keep_aspect_ratio_policy=policy)
    mode = d.maybe("tf_crop_and_resize", 0.3)
    region = (
        np.float32([0, 0, 0.2, 0.2][-len(scales) :] + [1, 1, 0.7, 0.7][-len(scales) :]) if mode else absent
    )
    return d.node(
        "Resize", fed(shape), region, np.float32(scales), axes=axes, coordinate_transformation_mode=mode
    )


@family()
def products(d):
    m, k, n = d.shape(3, 3)
    batches = [[d.choice((1, 2)) for _ in range(d.randint(0, 2))] for _ in range(2)]
    left, right = d.choice(([k], [*batches[0], m, k])), d.choice(([k], [*batches[1], k, n]))
    equation = d.choice(
        ("...ij,...jk->...ik", "...ij,...jk", "...ji,...ik->...kj", "...ij,...jk->...", "...Ba,...aA")
    )
    return d.choice(
        [
            d.node("MatMul", fed(left), fed(right)),
            d.node("Gemm", fed([k, m]), fed([n, k]), floats(n), transA=1, transB=1),
            d.node("Einsum", fed([*batches[0], m, k]), fed([*batches[1], k, n]), equation=equation),
            d.node(
                "com.microsoft.FusedMatMul",
                fed(left),
                fed(right),
                transA=d.maybe(1, 0.2),
                transB=d.maybe(1, 0.2),
            ),
        ]
    )


@family()
def normalization(d):
    shape = d.shape(2, 4)
    axis, x, scale = d.axis(len(shape)), fed(shape), floats(shape[-1])
    skip = d.choice(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
    return d.choice(
        [
            d.node("LayerNormalization", x, floats(*shape[axis:]), outputs=d.randint(1, 3), axis=axis),
            d.node(
                "SimplifiedLayerNormalization", x, floats(*shape[axis:]), outputs=d.randint(1, 2), axis=axis
            ),
            d.node(f"com.microsoft.{skip}", x, x, scale, outputs=d.choice((1, 4, (0, 3)))),
            d.node("BatchNormalization", x, *[floats(shape[1])] * 4),
            d.node("Dropout", x, outputs=2),
            d.node(d.choice(("GlobalAveragePool", "GlobalMaxPool")), x),
        ]
    )


@family()
def recurrent(d):
    (op, gates), ways = d.choice((("RNN", 1), ("GRU", 3), ("LSTM", 4))), d.randint(1, 2)
    weights = floats(ways, 3 * gates, 2), floats(ways, 3 * gates, 3)
    direction = "bidirectional" if ways == 2 else d.maybe("reverse")
    outputs = d.randint(1, 3 if op == "LSTM" else 2)
    return d.node(
        op, fed([*d.ints(2, 1, 5), 2]), *weights, outputs=outputs, hidden_size=3, direction=direction
    )


@family(17)
def signals(d):
    shape, length = [2, d.randint(4, 12), d.randint(1, 2)], d.randint(2, 8)
    options = {"onesided": d.maybe(d.randint(0, 1), 0.7)}
    axis = d.maybe(d.choice((1, -2, 2, -3)))
    return d.choice(
        [
            d.node("STFT", fed(shape), d.randint(1, 3), d.maybe(floats(length)), d.maybe(length), **options),
            d.node(
                "DFT",
                fed([2, 3, *shape[1:]]),
                d.maybe(length),
                axis=axis,
                inverse=d.maybe(1),
                **options,
                moved=(20, "axis"),
            ),
            d.node("HannWindow", length, periodic=d.maybe(0)),
        ]
    )


@family(18)
def images(d):
    shape, axes = [1, 2, *d.ints(2, 2, 6)], d.axes(4)
    boxes = d.randint(0, 3)
    return d.choice(
        [
            d.node("CenterCropPad", fed(shape), d.ints(len(axes), 1, 7), axes=axes),
            d.node("GridSample", fed(shape), fed([1, *d.ints(2, 1, 4), 2])),
            d.node(
                "RoiAlign", fed(shape), fed([boxes, 4]), np.zeros(boxes, np.int64), output_height=d.maybe(2)
            ),
            d.node("Col2Im", fed([1, 8, 4]), [3, 3], [2, 2]),
            d.node("NonMaxSuppression", fed([1, 3, 4]), fed([1, 2, 3]), d.maybe([2])),
        ]
    )


@family(23)
def attention(d):
    batch, length, past, width = d.randint(1, 2), d.randint(1, 3), d.randint(0, 3), 8
    heads, shared = d.choice(((2, 2), (2, 1)))
    q, k, cache = (
        fed([batch, length, heads * width]),
        fed([batch, length, shared * width]),
        fed([batch, shared, past, width]),
    )
    caches = d.choice(((None, None), (cache, cache)))
    total = length + (past if caches[0] else 0)
    lengths = (
        Fed(np.full(batch, total - 1, np.int32)),
        d.choice((np.int32(total), Fed(np.array(total, np.int32)))),
    )
    stacked = d.maybe(fed([2, batch, heads, past, width]))
    packed = floats(heads * width, 3 * heads * width), floats(3 * heads * width)
    return d.choice(
        [
            d.node(
                "Attention",
                q,
                k,
                k,
                None,
                *caches,
                outputs=d.choice((1, 3, 4)),
                q_num_heads=heads,
                kv_num_heads=shared,
            ),
            d.node(
                "com.microsoft.Attention", q, *packed, None, stacked, outputs=d.randint(1, 2), num_heads=heads
            ),
            d.node(
                "com.microsoft.MultiHeadAttention",
                q,
                q,
                q,
                None,
                None,
                None,
                *caches,
                outputs=3 if caches[0] else 1,
                num_heads=heads,
            ),
            d.node(
                "com.microsoft.GroupQueryAttention",
                q,
                k,
                k,
                *caches,
                *lengths,
                outputs=3,
                num_heads=heads,
                kv_num_heads=shared,
            ),
        ]
    )


@family(13)
def fused(d):
    shape, kernel, scaled = [1, 2, *d.ints(2, 4, 9)], d.ints(2, 1, 4), (np.float32(0.1), np.uint8(0))
    x, q, last = fed(shape), fed(shape, np.uint8), fed([1, *shape[2:], 2], np.uint8)
    window, is_last = _window(d, 2), d.maybe(1)
    pooling = window | {"kernel_shape": kernel, "ceil_mode": d.maybe(1), "dilations": None}
    steps = (np.float32(value) for value in (d.choice((0, 0.3)), d.randint(1, 12) + 0.3, d.choice((1, 0.1))))
    op, *rest = d.choice(
        [
            d.node("FusedConv", x, floats(4, 2, *kernel), activation="Relu", **window),
            d.node(
                "QLinearAveragePool",
                last if is_last else q,
                *scaled,
                *scaled,
                channels_last=is_last,
                **pooling,
            ),
            d.node("NhwcMaxPool", last, **pooling),
            d.node("QLinearGlobalAveragePool", q, *scaled, *scaled, channels_last=is_last),
            d.node("QLinearAdd", fed(shape[d.randint(0, 3) :], np.uint8), *scaled, q, *scaled, *scaled),
            d.node("QLinearConcat", *scaled, q, *scaled, q, *scaled, axis=d.axis(4)),
            d.node("Range", *steps),
            d.node("ExpandDims", x, np.int32(d.axis(5))),
        ]
    )
    return f"com.microsoft.{op}", *rest


def _stumps(kind, count):
    """One tree of one leaf, which votes for each of `count` classes or targets."""
    votes = {
        "treeids": [0] * count,
        "nodeids": [0] * count,
        "ids": list(range(count)),
        "weights": [0.5] * count,
    }
    nodes = dict.fromkeys(("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids"), (0,))
    nodes |= {"values": [0.0], "modes": ["LEAF"]}
    return {f"nodes_{k}": v for k, v in nodes.items()} | {f"{kind}_{k}": v for k, v in votes.items()}


@family(13)
def classical(d):
    width, classes, targets = d.randint(1, 4), d.randint(2, 4), d.randint(1, 3)
    shape = d.choice(([width], *[[d.randint(1, 5), width]] * 4, [2, 3, width]))
    x, ids, ones = fed(shape), fed(shape, np.int64), [1.0] * width
    kind, labels = d.choice((("ints", list(range(classes))), ("strings", list("abcd"[:classes]))))
    rows, pairs = d.choice((classes, classes - 1)), classes * (classes - 1) // 2
    named = {f"classlabels_{kind}": labels, "outputs": 2, "post_transform": d.maybe("LOGISTIC")}
    tree_named = {key.replace("ints", "int64s"): value for key, value in named.items()}
    vectors = {"support_vectors": ones * classes, "vectors_per_class": [1] * classes, "rho": [0.0] * pairs}
    vectors |= {"coefficients": [1.0] * classes * (classes - 1), "kernel_params": [1.0, 0.0, 1.0]}
    vectors |= d.choice(({}, {"prob_a": [1.0] * pairs, "prob_b": [0.0] * pairs}))
    op, operands, outputs, attributes = d.choice(
        [
            d.node("Scaler", d.choice((x, ids)), offset=ones, scale=ones),
            d.node("Normalizer", x, norm="L2"),
            d.node("Binarizer", x),
            d.node("Imputer", x, imputed_value_floats=ones),
            d.node("LabelEncoder", ids, keys_int64s=[0, 1], values_floats=[1.0, 2.0]),
            d.node("CategoryMapper", ids, cats_int64s=[0, 1], cats_strings=["a", "b"]),
            d.node("OneHotEncoder", ids, cats_int64s=list(range(classes))),
            d.node(
                "ArrayFeatureExtractor", x, d.choice((0, [0], [0, 0], [[0], [0], [0]], fed([2, 2], np.int64)))
            ),
            d.node("FeatureVectorizer", x, x, inputdimensions=[width, d.randint(1, 4)]),
            d.node("LinearRegressor", x, coefficients=ones * targets, targets=targets),
            d.node("LinearClassifier", x, coefficients=ones * rows, intercepts=[0.0] * rows, **named),
            d.node("SVMRegressor", x, coefficients=ones, rho=[0.0], kernel_params=[1.0, 0.0, 1.0]),
            d.node("SVMClassifier", x, **vectors, **named),
            d.node(
                "SVMClassifier",
                x,
                coefficients=ones * classes,
                rho=[0.0],
                kernel_params=[1.0, 0.0, 1.0],
                **named,
            ),
            d.node("TreeEnsembleRegressor", x, n_targets=targets, **_stumps("target", targets)),
            d.node("TreeEnsembleClassifier", x, **_stumps("class", rows), **tree_named),
        ]
    )
    return f"ai.onnx.ml.{op}", operands, outputs, attributes
