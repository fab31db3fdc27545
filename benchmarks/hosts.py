"""Times a round of textbook FedAvg across three sites, for fedlight, Flower and NVIDIA FLARE in turn.

Each site has a network namespace of its own, inside one with no way out, and every link has TLS. fedlight also has
secure aggregation on and writes its checkpoints and metrics; the peers do none of that. A round's time is the mean over
the second half of a run. Every model is checked against that of one process on the same cohorts: the NumPy loop for a
peer, and the embedded runtime for fedlight. The exit status is 1 if one differs.
"""

import argparse
import contextlib
import functools
import json
import os
import pathlib
import sys
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks import compare, environments, measure, namespaces, network, script, workloads

_PROGRAMS = environments.PEERS / "hosts"
_SITES = ("site0", "site1", "site2")
_LINKS = {"direct": "directly", "relay": f"with {1000 * network.RELAY_SECONDS:.0f} ms added to a round trip"}


class Deployment(NamedTuple):
    rounds: int
    environment: str = ""  # Empty for fedlight itself.
    command: tuple[str, ...] = ()
    runners: int = 1  # How many of `TITLES` it times.


DEPLOYMENTS = {
    "fedlight": Deployment(140),
    "flare": Deployment(20, "flare", ("flare_deployment.py",), runners=2),
    "flower": Deployment(3, "flower", ("flower_deployment.py", "superlink")),
    "flower_stream": Deployment(40, "flower", ("flower_deployment.py", "stream")),
}
TITLES = {
    "fedlight": "fedlight",
    "flare": "FLARE, rounds as tasks",
    "flower": "Flower, SuperLink and SuperNodes",
    "flare_messages": "FLARE, rounds as auxiliary messages",
    "flower_stream": "Flower, deprecated `start_server`",
}
_USUAL = ("flare", "flower")  # How each framework runs its own FedAvg today.


class Result(NamedTuple):
    runner: str
    workload: str
    rounds: int
    round_ms: float
    accuracy: float
    loss: float


def _link(link: str, address: str) -> contextlib.AbstractContextManager[str]:
    return network.relay(address, namespaces.COORDINATOR) if link == "relay" else contextlib.nullcontext(address)


def _run_fedlight(link: str, hosts: list[namespaces.Host], args: argparse.Namespace) -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        measure.command("certificates", output_dir=folder, sites=",".join(_SITES))
        addresses = []
        for site, host in zip(_SITES, hosts, strict=True):
            where = args.cache / "workloads", folder / "sites" / site, host.address, host.prefix
            worker = network.Worker(*where)
            stack.callback(worker.close)
            addresses.append(f"{site}={stack.enter_context(_link(link, worker.address))}")
        flags = {"runtime": "remote", "workers": ",".join(addresses), "tls_dir": folder / "coordinator"}
        flags |= {"secure_aggregation": "on", "evaluate_every_n_rounds": 0, **measure.PLAIN_FED_AVG}
        for name in args.workloads:
            flags |= network.manifests(args.workload(name), _SITES, folder, under=name)
            done = measure.train(**(job := args.job(name, DEPLOYMENTS["fedlight"].rounds, **flags)))
            assert done.summary["secure_aggregation"]
            test = done.summary["test"]
            yield Result("fedlight", name, job["total_rounds"], done.round_ms, test["accuracy"], test["loss"])


def _run_peer(peer: Deployment, link: str, hosts: list[namespaces.Host], args: argparse.Namespace) -> Iterator[Result]:
    def workload(name: str) -> dict[str, object]:
        shape = workloads.SHAPES[name]
        folders = {"data": str(args.workload(name)), "packed": str(args.cache / "packed" / name)}
        return {**folders, "num_features": shape.features, "clients_per_round": shape.clients_per_round}

    python, listen = environments.python(peer.environment, args.cache), f"{namespaces.COORDINATOR}:8002"
    rounds = max(2, round(peer.rounds * args.effort))
    with tempfile.TemporaryDirectory() as folder, _link(link, listen) as dial:
        plan = {"folder": folder, "listen": listen, "dial": dial, "sites": [host.prefix for host in hosts]}
        plan |= {"rounds": rounds, "workloads": {name: workload(name) for name in args.workloads}}
        environment = {"PEER_PLAN": json.dumps(plan), "PYTHONPATH": f"{environments.PEERS}:{_PROGRAMS}"}
        environment |= {"PATH": f"{python.parent}:{os.environ['PATH']}", "OPENBLAS_NUM_THREADS": "1"}
        (results := pathlib.Path(folder, "results.jsonl")).touch()
        measure.run([python, _PROGRAMS / "site_job.py"], environment)
        output = measure.run([python, _PROGRAMS / peer.command[0], *peer.command[1:]], environment).output
        reports = list(map(json.loads, results.read_text().splitlines()))
    if len(reports) != len(args.workloads) * peer.runners:
        sys.exit(f"{peer.command[0]} did not finish its jobs:\n{output[-4000:]}")
    for each in reports:
        scores = each["test_accuracy"], each["test_loss"]
        yield Result(each["peer"], each["workload"], rounds, 1000 * each["seconds_per_round"], *scores)


def _measure(args: argparse.Namespace) -> Iterator[tuple[str, Result]]:
    with namespaces.hosts(len(_SITES)) as hosts:
        for link in args.links:
            for name in args.runners:
                run = _run_fedlight if name == "fedlight" else functools.partial(_run_peer, DEPLOYMENTS[name])
                for result in run(link, hosts, args):
                    print(f"{link}, {result.workload}, {result.runner}: {result.round_ms:.1f} ms", file=sys.stderr)
                    yield link, result


def _time_rows(results: list[Result], names: list[str]) -> Iterator[script.Row]:
    times = {(each.runner, each.workload): each.round_ms for each in results}
    runners = [runner for runner in TITLES if (runner, names[0]) in times]
    for runner in runners:
        yield TITLES[runner], *(times[runner, name] for name in names)
    groups = {"The faster of FLARE's tasks and Flower's SuperLink": _USUAL, "The fastest peer": TITLES}
    for title, group in groups.items():
        if "fedlight" in runners and (peers := set(group) & set(runners) - {"fedlight"}):
            ratios = (min(times[peer, name] for peer in peers) / times["fedlight", name] for name in names)
            yield f"{title} / fedlight", *ratios


def _quality_rows(results: list[Result], args: argparse.Namespace) -> Iterator[script.Row]:
    @functools.cache
    def reference(ours: bool, workload: str, rounds: int) -> tuple[float, float]:
        if not ours:
            return compare.run_peer("numpy", workload, rounds, args.cache, load="lazy")[-2:]
        job = args.job(workload, 0, total_rounds=rounds, evaluate_every_n_rounds=0, **measure.PLAIN_FED_AVG)
        test = measure.train(**job).summary["test"]
        return test["accuracy"], test["loss"]

    for runner in TITLES:
        if own := [each for each in results if each.runner == runner]:
            pairs = [(each, reference(runner == "fedlight", each.workload, each.rounds)) for each in own]
            gap = max(max(abs(each.accuracy - accuracy), abs(each.loss - loss)) for each, (accuracy, loss) in pairs)
            yield TITLES[runner], own[0].rounds, f"{gap:.4f}", "yes" if gap <= compare.PEER_TOLERANCE else "NO"


def main() -> None:
    parser = script.parser(__doc__)
    script.add_subset(parser, "--runners", DEPLOYMENTS)
    script.add_subset(parser, "--workloads", workloads.MAIN)
    script.add_subset(parser, "--links", _LINKS)
    parser.add_argument("--effort", type=float, default=1.0, help="multiplies the rounds")
    args = parser.parse_args(namespace=script.Setting())
    for name in args.workloads:
        args.workload(name)
    for environment in {"numpy", *(DEPLOYMENTS[name].environment for name in args.runners)} - {""}:
        environments.python(environment, args.cache)  # While the package index is in reach.
    namespaces.isolate()
    results = list(_measure(args))
    for link in args.links:
        rows = _time_rows([result for used, result in results if used == link], args.workloads)
        script.print_table((f"ms a round, {_LINKS[link]}", *args.workloads), rows)
    rows = list(_quality_rows([result for _, result in results], args))
    script.print_table(("Runner", "Rounds", "Largest gap to one process, in accuracy or loss", "Same quality"), rows)
    if any(row[-1] != "yes" for row in rows):
        sys.exit("Not every runner reached the quality of one process, so these timings do not compare.")


if __name__ == "__main__":
    main()
