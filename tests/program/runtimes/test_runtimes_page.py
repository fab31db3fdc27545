import json
import pathlib
import subprocess


def test_the_commands_shown_train_across_two_sites(bubblewrap, shown_commands, request):
    certify, serve, train = shown_commands("docs/runtimes.md")
    subprocess.run(certify, check=True)
    for site, text in ("north", "1 1:1\n"), ("south", "-1 2:1\n"):
        for part in "train", "test":
            pathlib.Path(site, part).mkdir(parents=True)
            pathlib.Path(site, part, f"{site}.svm").write_text(text)
        command = serve
        for shown, here in ("/srv/clients", site), ("0.0.0.0:7443", "127.0.0.1:0"), ("sites/north", f"sites/{site}"):
            command = [word.replace(shown, here) for word in command]
        worker = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        request.addfinalizer(worker.communicate)
        request.addfinalizer(worker.terminate)
        address = worker.stdout.readline().split()[-1]
        train = [word.replace(f"{site}.example.org:7443", address) for word in train]
    subprocess.run([*train, "--total_rounds=5"], check=True)
    assert json.loads(pathlib.Path("run/summary.json").read_text())["test"]["accuracy"] == 1
