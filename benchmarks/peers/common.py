"""Shared harness: CLI, cohort schedule, clock, test accuracy and the JSON line.

All peers follow one cohort schedule, so they must all reach the same model.
A model is float32[D + 1], bias last.
"""

import argparse
import json
import os
import sys
import time

BATCH = 32


def since_start():
    """Seconds since the kernel started this process (origin known to 10 ms)."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - _START


with open("/proc/self/stat") as _f:
    _START = int(_f.read().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")


def parser(doc):
    p = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    p.add_argument("--data", required=True, type=os.path.abspath, help="holds train/ and test/")
    p.add_argument("--num_features", type=int, required=True)
    p.add_argument("--clients_per_round", type=int, required=True)
    p.add_argument("--rounds", type=int, required=True)
    p.add_argument("--lr", type=float, default=0.5)
    p.add_argument("--seed", type=int, default=0)
    p.add_argument(
        "--load",
        choices=["eager", "lazy"],
        default="eager",
        help="parse all clients up front (best per round) or on first use (best first round)",
    )
    p.add_argument("--save", help="write the final model here (.npy)")
    return p


def files(args, split="train"):
    d = os.path.join(args.data, split)
    return [os.path.join(d, n) for n in sorted(os.listdir(d)) if n.endswith(".svm")]


def schedule(args):
    import numpy as np

    rng, n = np.random.RandomState(args.seed), len(files(args))
    return [rng.choice(n, args.clients_per_round, replace=False).tolist() for _ in range(args.rounds)]


def read(path, dim):
    """(CSR float32 matrix, float32 labels in {0, 1})."""
    import numpy as np
    from sklearn.datasets import load_svmlight_file

    x, y = load_svmlight_file(path, n_features=dim, dtype=np.float32, zero_based=False)
    return x, (y > 0).astype(np.float32)


def private_network():
    """Re-exec this script (same pid) in a new network namespace with only loopback up."""
    os.environ["RES_OPTIONS"] = "attempts:0"  # no DNS queries: torch.distributed makes some
    if os.environ.get("PEERS_NETNS") != "1":
        os.environ["PEERS_NETNS"] = "1"
        os.execvp(
            "unshare",
            [
                "unshare",
                "-rn" if os.geteuid() else "-n",
                "sh",
                "-c",
                'ip link set lo up && exec "$@"',
                "sh",
                sys.executable,
                *sys.argv,
            ],
        )
    with open("/proc/net/route") as f:
        if len(f.readlines()) > 1:
            sys.exit("refusing to run: this network namespace has a route out")


def per_round(ends):
    half = len(ends) // 2
    return (ends[-1] - ends[half - 1]) / (len(ends) - half) if half else None


def report(args, peer, version, ends, model, total=None, **extra):
    """ends[r] is since_start() at the end of round r. total_s excludes the test pass."""
    total = total or since_start()
    import numpy as np

    model = np.asarray(model, np.float32)
    assert len(ends) == args.rounds and model.shape == (args.num_features + 1,)
    right = n = loss = 0
    for path in files(args, "test"):
        x, y = read(path, args.num_features)
        z = (x @ model[:-1] + model[-1]).astype(np.float64)
        right += int(((z > 0) == y).sum())
        loss += float((np.logaddexp(0, z) - y * z).sum())
        n += len(y)
    if args.save:
        np.save(args.save, model)
    print(
        json.dumps(
            {
                "peer": peer,
                "version": version,
                "seconds_per_round": per_round(ends),
                "first_round_s": round(ends[0], 3),
                "total_s": round(total, 3),
                "test_accuracy": right / n,
                "test_loss": round(loss / n, 6),
                "load": args.load,
                **extra,
            }
        ),
        flush=True,
    )
