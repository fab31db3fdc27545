"""Verifies a site's audit log, and sums it up by job, as JSON.

    python -m program.audit --log=FILE

It exits with 0 only if no line was removed or changed. Keep "newest_hash" somewhere else now and then: whoever can
write the log can also write a whole new chain, and that would lack the hash.
"""

import json
from pathlib import Path

import attrs

from program import cli, flags
from program.site import audit_log
from program_logic import errors


@attrs.frozen
class Options:
    log: str | None = flags.path("A worker's --audit_log. The worker names it when it starts.")


def _audit(options: Options) -> None:
    if not options.log:
        raise errors.UserError("name the log with --log.")
    print(json.dumps(audit_log.summarise(Path(options.log)), indent=2))


def main() -> None:
    cli.run(Options, _audit, __doc__)


if __name__ == "__main__":
    main()
