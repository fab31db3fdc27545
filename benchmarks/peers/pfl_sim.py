"""FedAvg on Apple's pfl: its own FederatedAveraging and SimulatedBackend, PyTorch model."""

import functools
import os
import subprocess
import sys
from importlib.metadata import version

import common

p = common.parser(__doc__)
p.add_argument(
    "--model", choices=["auto", "bag_sparse", "bag_dense", "spmm", "gather", "gather_sparse"], default="auto"
)
p.add_argument("--workers", type=int, choices=[1, 2], default=2, help="pfl worker processes (gloo, loopback)")
p.add_argument("--threads", type=int, default=1, help="torch threads per worker")
args = p.parse_args()
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS=str(args.threads))
rank, second = int(os.environ.get("PFL_WORKER_RANK", 0)), None
if args.workers == 2 and rank == 0:
    common.private_network()
    os.environ.update(
        PFL_WORKER_ADDRESSES="127.0.0.1:29500,127.0.0.1:29501", PFL_WORKER_RANK="0", GLOO_SOCKET_IFNAME="lo"
    )
    second = subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "PFL_WORKER_RANK": "1"})

import numpy as np
import torch
import torch.nn.functional as F
from pfl.aggregate.base import SumAggregator
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel

paths, dim = common.files(args), args.num_features
kind = args.model if args.model != "auto" else "gather" if dim < 200_000 else "bag_sparse"  # fastest measured


class Linear(torch.nn.Module):
    def __init__(self):
        super().__init__()  # the bias is the last weight, fed by a constant feature
        self.w = torch.nn.Parameter(torch.zeros((dim + 1, 1) if kind.startswith("bag") else dim + 1))

    def loss(self, y, *x):
        if kind == "spmm":
            z = torch.mv(x[0], self.w)
        elif kind.startswith("gather"):
            idx, rows, val = x
            z = torch.zeros_like(y).index_add_(
                0, rows, self.w.gather(0, idx, sparse_grad=kind == "gather_sparse") * val
            )
        else:
            idx, offsets, val = x
            z = F.embedding_bag(
                idx, self.w, offsets, mode="sum", per_sample_weights=val, sparse=kind == "bag_sparse"
            ).view(-1)
        return F.binary_cross_entropy_with_logits(z, y)

    def metrics(self, *batch):
        return {}  # pfl always evaluates in round 1; keep that free


class Ragged(Dataset):
    """pfl slices every array by row, which CSR data cannot take: batch it once, here."""

    def __init__(self, c):
        x, y = common.read(paths[c], dim)
        super().__init__((y,), user_id=str(c))
        ptr = torch.from_numpy(x.indptr + np.arange(len(y) + 1))
        idx = torch.from_numpy(np.insert(x.indices, x.indptr[1:], dim).astype(np.int64))
        val, self.batches = torch.from_numpy(np.insert(x.data, x.indptr[1:], 1)), []
        for s in range(0, len(y), common.BATCH):
            at = ptr[s : s + common.BATCH + 1]
            i, v, at = idx[at[0] : at[-1]], val[at[0] : at[-1]], at - at[0]
            if kind == "spmm":
                x = [torch.sparse_csr_tensor(at, i, v, (len(at) - 1, dim + 1), check_invariants=False)]
            else:
                x = [i, torch.repeat_interleave(at.diff()) if kind.startswith("gather") else at[:-1], v]
            self.batches.append([torch.from_numpy(y[s : s + common.BATCH]), *x])

    def iter(self, batch_size):
        return iter(self.batches)


load = functools.cache(Ragged)


class Cohorts(FederatedDataset):
    """pfl's samplers draw with replacement or cycle; this follows the shared schedule."""

    rounds = iter(common.schedule(args))

    def get_cohort(self, cohort_size):
        largest_first = sorted(next(self.rounds), key=lambda c: -os.path.getsize(paths[c]))
        return ((load(c), 0) for c in largest_first[rank :: args.workers])


class InPlaceSum(SumAggregator):
    """The stock aggregator allocates a new dense vector per client."""

    def accumulate(self, *, accumulated, user_stats):
        if accumulated is None:
            return user_stats
        accumulated["w"].add_(user_stats["w"])
        accumulated.weight += user_stats.weight
        return accumulated


class Clock(TrainingProcessCallback):
    ends = []

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.ends.append(common.since_start())
        return False, Metrics()


if args.load == "eager":
    for c in range(len(paths)):
        load(c)
net = Linear()
FederatedAveraging().run(
    NNAlgorithmParams(
        central_num_iterations=args.rounds,
        evaluation_frequency=10**9,
        train_cohort_size=args.clients_per_round,
        val_cohort_size=0,
    ),
    SimulatedBackend(Cohorts(load, None), None, postprocessors=[WeightByDatapoints()], aggregator=InPlaceSum()),
    PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), lr=1.0)),
    NNTrainHyperParams(local_num_epochs=1, local_learning_rate=args.lr, local_batch_size=common.BATCH),
    NNEvalHyperParams(local_batch_size=None),
    callbacks=[Clock()],
    send_metrics_to_platform=False,
)
total = common.since_start()
if args.workers == 2:
    torch.distributed.barrier()
if second and second.wait():
    sys.exit("the second worker failed")
if rank == 0:
    common.report(
        args,
        "pfl",
        f"{version('pfl')} (torch {torch.__version__})",
        Clock.ends,
        net.w.detach().numpy().ravel(),
        total,
        kind=kind,
        workers=args.workers,
        threads=args.threads,
    )
if args.workers == 2:
    os._exit(0)  # after gloo, interpreter teardown sometimes aborts ("terminate called ...")
