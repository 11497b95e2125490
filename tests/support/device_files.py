"""One file of each kind that `--devices` takes, for THREE_LAYERS."""

import json

SAMSUNG = {
    "NPU_supported_ops": ["MatMul", "Tanh", "Sub", "Vendor"],
    "CPU_supported_ops": ["Sub"],
    "performance_data": [
        {"name": "Tanh", "CPU_time": 0.1, "NPU_time": 0.5},
        {"name": "MatMul", "CPU_time": 1, "NPU_time": 0.1},
    ],
    "hardware_limits": {"max_subgraph_size": 10240.0, "max_subgraphs": 2},
}
SUBGRAPHS = """NPUsubgraph0: order0--input-name x;--output-name b;
NPUsubgraph1: order2--input-name d;--output-name y;
CPUsubgraph0: order1--input-name b;--output-name d;
"""
FILES = {
    "p.toml": '[devices.npu]\nops = ["MatMul", "Tanh"]\n',
    "config.json": json.dumps(SAMSUNG, indent=1),
    "subgraphs_ios.txt": SUBGRAPHS,
}
