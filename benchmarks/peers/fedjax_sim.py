"""FedAvg on FedJAX.

--mode tuned: a custom algorithm on fedjax.for_each_client, with scatter updates on only the
              client's own columns and padded batches kept on the device.
--mode stock: fedjax.algorithms.fed_avg with jax.grad (dense gradients and deltas).
"""

import functools
import os
from importlib.metadata import version

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_thunk_runtime=false")
import common
import fedjax
import jax
import jax.numpy as jnp
import numpy as np
from common import BATCH
from sparse_client import compact

jax.config.update("jax_cpu_enable_async_dispatch", False)
p = common.parser(__doc__)
p.add_argument("--mode", choices=["tuned", "stock"], default="tuned")
args = p.parse_args()
paths, dim, MASK = common.files(args), args.num_features, fedjax.EXAMPLE_MASK_KEY


def padded(ptr, idx, val, y):
    """Rows as [n, width] index and value arrays; few distinct widths, to limit recompiles."""
    lengths = np.diff(ptr)
    used = np.arange(-(-lengths.max() // 16) * 16) < lengths[:, None]
    i, v = np.zeros(used.shape, np.int32), np.zeros(used.shape, np.float32)
    i[used], v[used] = idx, val
    return {"i": i, "v": v, "y": y}


def logits(w, batch):
    return (w.at[batch["i"]].get(mode="promise_in_bounds") * batch["v"]).sum(1)


if args.mode == "tuned":

    @functools.cache
    def load(c):
        cols, *rows = compact(paths[c], dim)
        size = min(dim + 1, max(1024, 1 << (len(cols) - 1).bit_length()))
        cols = np.pad(cols, (0, size - len(cols))).astype(np.int32)  # padding's delta stays 0
        data = fedjax.ClientDataset(padded(*rows))
        return *jax.device_put((list(data.padded_batch(batch_size=BATCH)), cols)), len(data)

    def client_init(model, cols):
        return model[cols], cols

    def client_step(state, batch):
        w, cols = state
        g = (batch["y"] - jax.nn.sigmoid(logits(w, batch))) * batch[MASK] * (args.lr / batch[MASK].sum())
        return w.at[batch["i"]].add(g[:, None] * batch["v"], mode="promise_in_bounds"), cols

    def client_final(model, state):
        w, cols = state
        return w - model[cols], cols

    train = fedjax.for_each_client(client_init, client_step, client_final)
    add = jax.jit(
        lambda new, cols, delta, share: new.at[cols].add(delta * share, mode="promise_in_bounds"), donate_argnums=0
    )

    def apply(model, cohort):
        new, total = jnp.copy(model), sum(load(c)[2] for c in cohort)
        for c, (delta, cols) in train(model, [(c, *load(c)[:2]) for c in cohort]):
            new = add(new, cols, delta, load(c)[2] / total)
        return new

    state, params = jnp.zeros(dim + 1), lambda s: s
    shape = lambda c: (load(c)[0][0]["i"].shape, load(c)[1].shape)
else:
    from fedjax.algorithms import fed_avg

    class InOrder(fedjax.ClientDataset):
        """fed_avg refills the last batch from the first rows; this job wants it partial."""

        def shuffle_repeat_batch(self, hparams):
            return self.padded_batch(batch_size=hparams.batch_size)

    @functools.cache
    def load(c):
        cols, ptr, idx, val, y = compact(paths[c], dim)
        return InOrder(padded(ptr, cols[idx], val, y))

    def loss(w, batch, rng):
        z = logits(w, batch)
        return jnp.logaddexp(0, z) - batch["y"] * z

    algorithm = fed_avg.federated_averaging(
        fedjax.grad(loss),
        fedjax.optimizers.sgd(args.lr),
        fedjax.optimizers.sgd(1.0),
        fedjax.ShuffleRepeatBatchHParams(batch_size=BATCH),
    )
    key = jax.random.PRNGKey(0)
    apply = lambda s, cohort: algorithm.apply(s, [(c, load(c), key) for c in cohort])[0]
    state, params = algorithm.init(jnp.zeros(dim + 1)), lambda s: s.params
    shape = lambda c: load(c).raw_examples["i"].shape[1]

if args.load == "eager":  # parse everything, and compile every shape before round 1
    apply(state, list({shape(c): c for c in range(len(paths))}.values()))
ends = []
for cohort in common.schedule(args):
    state = apply(state, cohort)
    params(state).block_until_ready()
    ends.append(common.since_start())
common.report(args, "fedjax", f"{version('fedjax')} (jax {jax.__version__})", ends, params(state), mode=args.mode)
