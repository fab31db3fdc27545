"""FedAvg with no framework: one process, NumPy/SciPy, O(nnz) updates, clients cached."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
import common
import numpy as np
import scipy
from sparse_client import aggregate, load, train

args = common.parser(__doc__).parse_args()
paths, dim = common.files(args), args.num_features
if args.load == "eager":
    for path in paths:
        load(path, dim)
model, ends = np.zeros(dim + 1, np.float32), []
for cohort in common.schedule(args):
    aggregate(model, [train(load(paths[c], dim), model, args.lr) for c in cohort])
    ends.append(common.since_start())
common.report(args, "numpy_loop", f"numpy {np.__version__}, scipy {scipy.__version__}", ends, model)
