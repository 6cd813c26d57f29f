import argparse
import json

from tests.benchmarks import axial, data, ebm, gqn, inpaint, metrics, recipes, runs, sparse

WORKLOADS = (
    ebm.WORKLOADS
    | axial.WORKLOADS
    | gqn.WORKLOADS
    | inpaint.WORKLOADS
    | sparse.WORKLOADS
    | metrics.WORKLOADS
    | runs.WORKLOADS
    | recipes.WORKLOADS
    | data.WORKLOADS
)

parser = argparse.ArgumentParser(
    prog="python -m tests.benchmarks",
    description="Times one workload on the backend in KERAS_BACKEND.",
)
parser.add_argument("name", choices=WORKLOADS, metavar="NAME", help=", ".join(WORKLOADS))
parser.add_argument("--json", action="store_true", help="print one JSON object")
args = parser.parse_args()
result = WORKLOADS[args.name]()
print(json.dumps(result) if args.json else "\n".join(f"{k}: {v:.4g}" for k, v in result.items()))
