"""Code that is not fedlight's own runs at a site only if the policy lists its hash. No TensorFlow."""

import hashlib
import logging
from collections.abc import Collection
from pathlib import Path

from program.outputs import durable
from program.site.policy import Policy, Refused

log = logging.getLogger("fedlight")

MOST_BYTES = 16 * 2**20
_MOST_WAITING = 20


def content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def keep_for_reading(folder: Path, digest: str, text: bytes) -> None:
    """Writes what awaits approval where the operator can read it. Only the newest few are kept."""
    durable.make_folder(folder, 0o700)
    durable.write_file(folder / f"{digest}.txt", text, 0o600)
    for old in sorted(folder.glob("*.txt"), key=lambda path: path.stat().st_mtime_ns)[:-_MOST_WAITING]:
        old.unlink(missing_ok=True)
    log.warning("To be read before it is approved: %s", folder / f"{digest}.txt")


def check_approved(policy: Policy, digests: Collection[str]) -> None:
    if missing := sorted(set(digests) - set(policy.approved)):
        raise Refused(
            "approved",
            "the job has code that is not fedlight's own. The site's operator can read it in"
            f" {' and '.join(f'{digest}.txt' for digest in missing)}, in the folder 'unapproved' beside the audit log,"
            f" and allow it with this line in the worker's --policy file: approved: [{', '.join(missing)}]",
        )
