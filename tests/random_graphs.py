"""Random small graphs with dynamic dims, subgraphs and old opsets."""

import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

INPUTS = {"x": ["B", "S", 4], "z": ["B", "S", 4]}


class RandomGraph:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.opset = self.chance.choice([10, 11, 12, 13, 15, 18])
        self.nodes, self.weights, self.count = [], [], 0
        self.pool = list(INPUTS.items())  # each tensor, with its dims

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def op(self, op_type, *inputs, outputs=1, **attributes):
        inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, value):
        array = np.asarray(value)
        tensor = numpy_helper.from_array(array.astype("f") if array.dtype == "d" else array, self.name())
        if self.chance.random() < 0.5:
            return self.op("Constant", value=tensor)
        self.weights.append(tensor)
        return tensor.name

    def floats(self, *shape):
        return np.random.default_rng(self.chance.randrange(4)).uniform(-1, 1, shape)

    def with_axes(self, op_type, x, axes, since=13, **attributes):
        if self.opset >= since:
            return self.op(op_type, x, axes, **attributes)
        return self.op(op_type, x, axes=axes, **attributes)

    def size(self, x, axis):
        """As a vector of one."""
        if self.chance.random() < 0.5:
            return self.op("Slice", self.op("Shape", x), [axis], [axis + 1])
        return self.with_axes("Unsqueeze", self.op("Gather", self.op("Shape", x), axis), [0])

    def reshape(self, x, sizes):
        return self.op("Reshape", x, self.op("Concat", *sizes, axis=0))

    def body(self, inputs, dims, make):
        outer, self.nodes = self.nodes, []
        results = make()
        nodes, self.nodes = self.nodes, outer
        kinds = [TensorProto.BOOL] * (len(results) - 1) + [TensorProto.FLOAT]
        return helper.make_graph(
            nodes, self.name(), inputs, [helper.make_tensor_value_info(*each, None) for each in zip(results, kinds)]
        )

    def keeping_dims(self, x, dims, depth):
        op, chance = self.op, self.chance
        alike = chance.choice([name for name, other in self.pool if other == dims])
        choices = [
            lambda: op(chance.choice(["Relu", "Tanh", "Neg", "Identity", "Dropout", "Sigmoid"]), x),
            lambda: op(chance.choice(["Add", "Sub", "Mul", "Max"]), x, alike),
            lambda: op(chance.choice(["Add", "Mul", "Sub"]), x, chance.choice([0.0, 1.0, -0.0, [1.0], 1e-3])),
            lambda: op("Mul", x, op("Sqrt", op("Add", 2.0, self.floats(1)))),
            lambda: op("Mul", x, op("Cast", self.size(alike, chance.randrange(len(dims))), to=TensorProto.FLOAT)),
            lambda: op("Softmax", x, axis=chance.randrange(len(dims))),
            lambda: op("Clip", x, -0.5) if self.opset > 10 else op("Clip", x, min=-0.5),
            lambda: op("Cast", op("Cast", x, to=chance.choice([TensorProto.FLOAT, TensorProto.DOUBLE])), to=1),
            lambda: op(chance.choice(["Expand", "Reshape"]), x, op("Shape", alike)),
            lambda: op("Reshape", op("Flatten", x, axis=chance.randrange(len(dims))), op("Shape", x)),
            lambda: op("Slice", x, [0], chance.choice([[2**63 - 1], self.size(alike, 0)]), [0]),
            lambda: op("Slice", x, [-1], [-(2**62)], [chance.randrange(len(dims))], [-1]),
        ]
        if depth < 2:
            choices += [lambda: self.branch(x, dims, depth), lambda: self.loop(x, dims, depth)]
        return chance.choice(choices)()

    def branch(self, x, dims, depth):
        def make():
            return [self.op("Identity", self.keeping_dims(self.keeping_dims(x, dims, depth + 1), dims, depth + 1))]

        branches = {name: self.body([], dims, make) for name in ("then_branch", "else_branch")}
        is_single = self.op("Less", self.op("Cast", self.size(x, 0), to=TensorProto.FLOAT), 1.5)
        return self.op("If", self.chance.choice(["flag", True, False, is_single]), **branches)

    def loop(self, x, dims, depth):
        index, go, carried = self.name(), self.name(), self.name()
        inputs = [
            (index, TensorProto.INT64, []),
            (go, TensorProto.BOOL, []),
            (carried, TensorProto.FLOAT, [None] * len(dims)),
        ]

        def make():
            return [self.op("Identity", go), self.op("Add", self.keeping_dims(carried, dims, depth + 1), x)]

        return self.op(
            "Loop", 2, True, x, body=self.body([helper.make_tensor_value_info(*each) for each in inputs], dims, make)
        )

    def changing_dims(self, x, dims):
        op, chance, rank = self.op, self.chance, len(dims)
        axis, other = chance.randrange(rank), self.name()
        leading = [self.size(x, each) for each in range(rank - 1)]
        match chance.randrange(9):
            case 0:
                perm = chance.sample(range(rank), rank)
                return op("Transpose", x, perm=perm), [dims[each] for each in perm]
            case 1 if rank < 5:
                return self.with_axes("Unsqueeze", x, [axis]), [*dims[:axis], 1, *dims[axis:]]
            case 2 if 1 in dims and rank > 1:
                return self.with_axes("Squeeze", x, [dims.index(1)]), dims[: dims.index(1)] + dims[dims.index(1) + 1 :]
            case 3:
                return op("Concat", x, x, axis=axis), [*dims[:axis], other, *dims[axis + 1 :]]
            case 4:
                return self.with_axes("ReduceSum", x, [axis], keepdims=1), [*dims[:axis], 1, *dims[axis + 1 :]]
            case 5 if dims[-1] == 4 and rank < 5:
                return self.reshape(x, [*leading, [2], [chance.choice([2, -1])]]), [*dims[:-1], 2, 2]
            case 6 if dims[-1] == 4:
                flat = op("Reshape", x, [-1, 4])
                product = op("Gemm", flat, self.floats(4, 4), self.floats(4), transB=chance.randrange(2))
                return self.reshape(product, [*leading, [4]]), dims
            case 7 if rank > 2:
                merged = chance.choice([[-1], op("Mul", self.size(x, 0), self.size(x, 1))])
                return self.reshape(x, [merged, *(self.size(x, each) for each in range(2, rank))]), [other, *dims[2:]]
        end = chance.choice([[3], [-1], self.size("z", 1)])
        return op("Slice", x, [chance.randrange(2)], end, [axis]), [*dims[:axis], other, *dims[axis + 1 :]]

    def model(self):
        for _ in range(self.chance.randrange(4, 14)):
            x, dims = self.chance.choice(self.pool[-3:])
            keep = self.chance.random() < 0.5
            self.pool.append((self.keeping_dims(x, dims, 0), dims) if keep else self.changing_dims(x, dims))
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, dims) for name, dims in INPUTS.items()]
        inputs.append(helper.make_tensor_value_info("flag", TensorProto.BOOL, []))
        results = dict([self.pool[-1], *self.chance.sample(self.pool[2:], 2)])
        outputs = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * len(dims)) for name, dims in results.items()
        ]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.weights)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", self.opset)])


class EdgyGraph(RandomGraph):
    """Also inner tensors that run empty, pools whose pads depend on the length, int8 pairs and masked attention."""

    def __init__(self, seed):
        super().__init__(seed)
        self.opset = self.chance.choice([13, 17, 19, 21, 22, 23])
        # The optimiser aborts the process on a subgraph that captures a reshaped quantised tensor, so never both.
        self.quantises = self.chance.random() < 0.5
        # One for all, since the optimiser merges neighbouring pairs inexactly if theirs differ.
        self.zero_point = self.chance.choice([np.int8(0), np.int8(-3), np.uint8(9)])

    def keeping_dims(self, x, dims, depth):
        match self.chance.randrange(8) if not depth else None:
            case 0 if self.quantises:
                return self.quantised(x)
            case 1 | 2 if len(dims) == 3 and dims[-1] == 4:
                return self.attention(x)
        return super().keeping_dims(x, dims, 2 if self.quantises else depth)

    def changing_dims(self, x, dims):
        op, chance, rank = self.op, self.chance, len(dims)
        axis, other = chance.randrange(max(1, rank - 1)), self.name()
        shortened = [*dims[:axis], other, *dims[axis + 1 :]]
        match chance.randrange(12):
            case 0:
                return op("Slice", x, [chance.choice([1, 2, -1])], [2**63 - 1], [axis]), shortened
            case 1:
                others = [each for each in range(rank) if each != axis]
                sums = op("ReduceSum", op("Sign", x), others, keepdims=0) if others else x
                return op("Compress", x, op("Greater", sums, 0.5), axis=axis), shortened
            case 2:
                return op("Slice", x, [0], op("Div", self.size(x, axis), [2]), [axis]), shortened
            case 3 if rank > 1 and dims[-1] == 4:
                start = self.size("z", chance.randrange(2))
                rows = op(
                    "Slice", self.floats(chance.choice([2, 9]), 4), start, op("Add", start, self.size(x, rank - 2))
                )
                return op("Add", x, rows), [*dims[:-2], other, 4]
            case 4 if rank > 2:
                kept = [chance.choice([[0], self.size(x, each)]) for each in range(rank - 2)]
                return self.reshape(x, [*kept, op("Mul", self.size(x, rank - 2), self.size(x, rank - 1))]), [
                    *dims[:-2],
                    other,
                ]
            case 5 | 6 if rank == 3:
                pooled = self.pooled(op("Transpose", x, perm=[0, 2, 1]))
                return op("Transpose", pooled, perm=[0, 2, 1]), [dims[0], other, dims[2]]
            case 7 if self.quantises:
                x = self.quantised(x)
        return super().changing_dims(x, dims)

    def quantised(self, x):
        steps = self.constant(np.float32(0.0371)), self.constant(self.zero_point)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *steps), *steps)

    def pooled(self, x):
        chance, kernel = self.chance, self.chance.randint(1, 3)
        mode = chance.choice(["SAME_UPPER", "SAME_LOWER", "VALID", None])
        options = {"auto_pad": mode} if mode else {"pads": [chance.randrange(kernel), chance.randrange(kernel)]}
        options |= {"kernel_shape": [kernel], "strides": [chance.randint(1, 4)], "ceil_mode": chance.randrange(2)}
        if chance.random() < 0.3:
            return self.op("MaxPool", x, **options)
        if counts_pads := chance.randrange(2):  # the standard has no window that is longer than its input
            x = self.op("Pad", x, [0, 0, 0, 0, 0, kernel - 1])
        return self.op("AveragePool", x, count_include_pad=counts_pads, **options)

    def attention(self, x):
        """Its scores are multiples of 1/16, so that adding -10000 rounds none of them."""
        op, chance = self.op, self.chance
        heads = op("Reshape", x, [0, 0, 2, 2])
        coarse = op("Mul", op("Sign", op("Sub", heads, 0.123)), 0.5)
        scores = op("MatMul", op("Transpose", coarse, perm=[0, 2, 1, 3]), op("Transpose", coarse, perm=[0, 2, 3, 1]))
        length = self.size(x, 1)
        causal = op("Slice", np.tri(16, dtype=bool), [0, 0], op("Concat", length, length, axis=0))
        real = op("Unsqueeze", op("Greater", op("Gather", x, 0, axis=2), 0.123), [1, 2])
        fills = [-1e4, -1e4, float(np.finfo("f").min), -np.inf]
        steps = [
            lambda s: op("Mul", s, 0.5),
            lambda s: op("Where", causal, s, chance.choice(fills)),
            lambda s: op("Where", real, s, chance.choice(fills)),
            lambda s: op("Add", s, op("Where", real, 0.0, chance.choice(fills))),
        ]
        for step in chance.sample(steps, chance.randrange(4)):
            scores = step(scores)
        mixed = op("MatMul", op("Softmax", scores, axis=-1), op("Transpose", heads, perm=[0, 2, 1, 3]))
        return op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, 4])


def feeds():
    """The last three give z other sizes than x, although their dims have the same names."""
    values = np.random.default_rng(0)
    sizes = [(each, each) for each in [(2, 3), (1, 1), (3, 5), (1, 4), (2, 8), (2, 1), (1, 7)]] + [
        ((2, 3), (1, 3)),
        ((3, 1), (3, 2)),
        ((2, 3), (3, 2)),
    ]
    for index, pair in enumerate(sizes):
        x, z = (values.standard_normal((*size, 4), np.float32) for size in pair)
        yield {"x": x, "z": z, "flag": np.array(index % 2 == 0)}
