"""tools/board.py, through TensorBoard's own HTTP interface."""

import json
import subprocess
import sys
from urllib.parse import urlencode
from urllib.request import urlopen

from fake_runs import write_run
from support import ROOT, contents


def test_tensorboard_follows_runs_as_they_start_grow_and_resume(tmp_path):
    log = write_run(tmp_path / "runs", "a", "Ant-v4", 1, 10) / "metrics.jsonl"
    lines, before = log.read_text().splitlines(True), contents(tmp_path)
    command = [sys.executable, ROOT / "tools" / "board.py", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[0]

            def get(path, **query):
                with urlopen(f"{url}data/{path}?{urlencode(query)}") as response:
                    return json.load(response)

            def returns():
                points = get("plugin/scalars/scalars", run="a/Ant-v4/1", tag="eval/episodic_return")
                return [point[1:] for point in points]

            assert url.startswith("http://localhost:")
            assert returns() == [[200 * i, 2 * i] for i in range(1, 6)]
            assert (
                "losses/approx_kl"
                in get("plugin/timeseries/tags")["scalars"]["runTagInfo"]["a/Ant-v4/1"]
            )
            assert get("plugins_listing")["timeseries"]["enabled"] and contents(tmp_path) == before
            request = json.dumps({"experimentName": "eapo"})
            assert not get("plugin/hparams/experiment", request=request)["hparamInfos"]
            log.write_text("".join(lines[:3]) + lines[3][:9])  # a resume, caught in mid-row
            assert returns() == [[200, 2]]
            log.write_text("".join(lines[:6]))
            assert returns() == [[200, 2], [400, 4]]
            (write_run(tmp_path / "runs", "b", "Ant-v4", 1, 1) / "metrics.jsonl").write_text("x\ny")
            assert get("runs") == ["a/Ant-v4/1", "b/Ant-v4/1"]
            assert list(get("plugin/scalars/tags")) == ["a/Ant-v4/1"]
        finally:
            process.terminate()
