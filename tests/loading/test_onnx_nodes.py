"""The onnx package's own node tests: each is right, or refused as unsupported."""

import importlib
import pkgutil
import warnings
from collections import Counter

import numpy as np
import onnx
import onnx.backend.test.case.node as node_tests
from onnx import numpy_helper

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading.onnx_graph import OPSETS, Graph
from trojscan.loading.onnx_operators import READ_INPUTS
from trojscan.loading.onnx_program import SUPPORTED, Program
from trojscan.loading.onnx_values import plain

# Forms that no image classifier has. Every other operator must run all its cases that have ordinary element types.
PARTLY = set(
    """Attention AveragePool BatchNormalization ConvTranspose Dropout LayerNormalization MaxPool ReduceMax ReduceMin
    Resize ScatterElements ScatterND""".split()
)


def cases():
    """Importing a module makes its cases, and those of the operators that are refused take long."""
    wanted = {name.lower() for name in SUPPORTED} | {"rangeop", "constant"}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_tests.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{node_tests.__name__}.{module.name}")
    return [case for case in node_tests._NodeTestCases if "_expanded" not in case.name]


def as_proto(value):
    return value if isinstance(value, onnx.TensorProto) else numpy_helper.from_array(np.asarray(value))


def run(case):
    """The first input is fed, as pixels are, and the others become weights."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    (inputs, _), first = case.data_sets[0], model.graph.node[0]
    for opset in model.opset_import:
        opset.version = max(opset.version, OPSETS[0])
    fed = {}
    for declared, value in zip(model.graph.input, inputs, strict=True):
        if declared is model.graph.input[0] and 0 not in READ_INPUTS.get(first.op_type, ()):
            fed[declared.name] = as_proto(value)
        else:
            model.graph.initializer.append(as_proto(value))
            model.graph.initializer[-1].name = declared.name
    graph = Graph(model.SerializeToString(), {})
    return Program(graph, list(graph.outputs)).run({name: graph.tensor(value) for name, value in fed.items()})


def test_no_node_test_gives_a_wrong_result():
    outcomes, wrong = Counter(), []
    for case in cases():
        values = [*case.model.graph.input, *case.model.graph.output]
        if not all(value.type.HasField("tensor_type") for value in values):
            continue
        if case.name == "test_log1p_near_negative_one_float64":  # its input is -1 in float32
            continue
        kind = case.model.graph.node[-1].op_type
        try:
            results = run(case)
            for found, expected in zip(results, case.data_sets[0][1], strict=True):
                found, expected = plain(found).numpy(), numpy_helper.to_array(as_proto(expected))
                assert found.shape == expected.shape
                coarse = expected.dtype.name in ("float16", "bfloat16")  # these are computed in float32
                np.testing.assert_allclose(
                    found, expected.astype(np.float64), rtol=2e-2 if coarse else 1e-3, atol=1e-2 if coarse else 1e-5
                )
            outcomes["right"] += 1
        except UnscannableError as error:
            outcomes["refused"] += 1
            if error.cause != Cause.UNSUPPORTED or not (kind in PARTLY or "element type" in error.reason):
                wrong.append((case.name, error.reason))
        except Exception as error:
            wrong.append((case.name, " ".join(repr(error).split())[:200]))
    assert not wrong, wrong
    assert outcomes["right"] > 800, outcomes
