"""FedAvg on Flower's simulation runtime (Message API, Ray backend, 2 CPUs).

--mode tuned: K SuperNodes, each told which client to play; only that client's columns travel,
              both ways; faster polling.
--mode stock: one SuperNode per client, dense replies, Flower's own FedAvg aggregation.
Always re-executes itself in a network namespace that has only loopback.
"""

import os
import tempfile
import time

import common

p = common.parser(__doc__)
p.add_argument("--mode", choices=["tuned", "stock"], default="tuned")
p.add_argument("--actors", type=int, choices=[1, 2], default=2)
p.add_argument("--pull", type=float, default=0.01, help="tuned mode: seconds between polls for replies")
args = p.parse_args()
common.private_network()
home = tempfile.TemporaryDirectory(prefix="fl", ignore_cleanup_errors=True)
# Without this file Ray asks cloud metadata addresses where it is, even with usage stats off.
with open(f"{home.name}/ray_bootstrap_config.yaml", "w") as f:
    f.write("{}\n")
os.environ.update(
    HOME=home.name,
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # use 127.0.0.1; do not look for an outward address
    RAY_task_events_report_interval_ms="0",
    RAY_enable_metrics_collection="0",
    OPENBLAS_NUM_THREADS="1",
)
os.environ.setdefault("FLWR_LOG_LEVEL", "WARNING")

from importlib.metadata import version

import flower_client
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from sparse_client import aggregate

tuned, ends = args.mode == "tuned", []
cohorts, paths = common.schedule(args), common.files(args)
num_nodes = args.clients_per_round if tuned else len(paths)
model = np.zeros(args.num_features + 1, np.float32)
nodes, playing, columns = [], {}, {}  # node ids; node -> client this round; client -> its columns


class Scheduled(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        messages = []
        for i, c in enumerate(cohorts[server_round - 1]):
            node, sliced = nodes[i if tuned else c], c in columns
            playing[node] = c
            content = RecordDict(
                {
                    "arrays": ArrayRecord([model[columns[c]]]) if sliced else arrays,
                    "config": ConfigRecord({**config, "path": paths[c], "sliced": sliced}),
                }
            )
            messages.append(Message(content, dst_node_id=node, message_type="train"))
        return messages

    def aggregate_train(self, server_round, replies):
        # Flower would carry on without the failed clients; a benchmark must not.
        assert sum(not r.has_error() for r in replies) == args.clients_per_round
        if tuned:
            updates = []
            for r in replies:
                c, (delta, *cols) = playing[r.metadata.src_node_id], r.content["arrays"].to_numpy_ndarrays()
                if cols:
                    columns[c] = cols[0]
                updates.append((columns[c], delta, r.content["metrics"]["num-examples"]))
            aggregate(model, updates)
            result = ArrayRecord([model]), None
        else:
            result = super().aggregate_train(server_round, replies)
        ends.append(common.since_start())
        return result


server = ServerApp()


@server.main()
def main(grid, context):
    while len(nodes) < num_nodes:
        time.sleep(0.01)
        nodes[:] = sorted(grid.get_node_ids())
    config = {"lr": args.lr, "dim": args.num_features, "sparse": tuned, "eager": args.load == "eager"}
    if tuned:
        grid.pull_interval = args.pull
    if tuned and config["eager"]:  # learn every client's columns now, not from its first reply
        shares = {node: range(i, len(paths), len(nodes[:2])) for i, node in enumerate(nodes[:2])}
        for r in grid.send_and_receive(
            [
                Message(
                    RecordDict({"config": ConfigRecord({**config, "paths": [paths[c] for c in share]})}),
                    dst_node_id=node,
                    message_type="query",
                )
                for node, share in shares.items()
            ]
        ):
            columns.update(zip(shares[r.metadata.src_node_id], r.content["arrays"].to_numpy_ndarrays(), strict=True))
    result = Scheduled(fraction_evaluate=0.0).start(
        grid, ArrayRecord([model]), args.rounds, train_config=ConfigRecord(config)
    )
    model[:] = result.arrays.to_numpy_ndarrays()[0]


run_simulation(
    server,
    flower_client.app,
    num_nodes,
    backend_config={
        "client_resources": {"num_cpus": 2 // args.actors, "num_gpus": 0.0},
        "init_args": {
            "address": "local",
            "num_cpus": 2,
            "num_gpus": 0,
            "include_dashboard": False,
            "_node_ip_address": "127.0.0.1",
            "_temp_dir": home.name,
            "log_to_driver": False,
        },
    },
)
common.report(
    args, "flower", f"{version('flwr')} (ray {version('ray')})", ends, model, mode=args.mode, actors=args.actors
)
home.cleanup()
