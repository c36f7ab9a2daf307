"""Run folders that released versions wrote open, score the same and resume."""

import shutil

import pytest
import torch

from eapo_tools.policy import load_policy
from support import EAPO, ROOT, checkpoint, config, rows, scores_only, scripts_by_name

FOLDERS = sorted(ROOT.glob("tests/format_*/*"))


@pytest.fixture(params=FOLDERS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def folder(request, tmp_path):
    copy = shutil.copytree if request.param.is_dir() else shutil.unpack_archive
    copy(request.param, tmp_path / "run")
    return tmp_path / "run"


def main(folder, *flags):
    script = scripts_by_name[config(folder)["script"]]
    return script.main(["--run-dir", str(folder), "--no-cuda", *map(str, flags)])


def test_it_scores_the_same(folder):
    assert main(folder, "--evaluate") == pytest.approx(scores_only(rows(folder)[-1]), rel=0.01)


def test_it_resumes_with_its_own_settings_and_history(folder):
    old, before = rows(folder), config(folder)
    assert main(folder, "--total-timesteps", 96)["global_step"] >= 96
    assert rows(folder)[: len(old)] == old
    after = config(folder)
    assert all(after["args"][name] == before["args"][name] for name in before["settings"])
    assert (after["format_version"], after["run_id"]) == (2, before["run_id"])
    assert not after["args"].get("scale_actions") or before["format_version"] > 1
    assert main(folder, "--evaluate") == pytest.approx(scores_only(rows(folder)[-1]))


def test_a_new_run_starts_from_it_with_the_same_policy(folder, tmp_path):
    saved = config(folder)
    flags = [f"--{name}={saved['args'][name]}" for name in saved["settings"] if name != "preset"]
    rates = ["q_lr", "policy_lr"] if "q_lr" in saved["args"] else ["learning_rate"]
    flags += [f"--{rate}=0" for rate in rates] + ["--total-timesteps=1", "--num-evals=0"]
    flags += ["--max-kl=1e-30"] if "max_kl" in saved["args"] else []
    script = scripts_by_name[saved["script"]]
    script.main([*flags, "--no-cuda", "--init-from", str(folder), "--run-dir", "new"])
    old, new = checkpoint(folder)["agent"], checkpoint(tmp_path / "new")["agent"]
    assert all((old[k] - new[k]).abs().max() < 1e-12 for k in old if k.startswith("actor"))
    old, new = load_policy(folder), load_policy("new")
    assert torch.equal(old.centre, new.centre) and torch.equal(old.radius, new.radius)
    space = old.observation_space
    action = old(torch.zeros(1, *space.shape))[0].numpy()
    assert old.action_space.contains(action)


def test_todays_preset_starts_from_a_tuned_run_whose_critic_has_no_norm(tmp_path):
    parent = ROOT / "tests" / "format_1" / "eapo_tuned"
    new = EAPO.train(tmp_path / "new", "--preset=tuned", "--learning-rate=0", "--init-from", parent)
    assert (config(new)["args"]["critic_norm"], config(new)["args"]["kl_limit"]) == (False, 0.05)
    name = "critic.2.weight"
    assert torch.equal(checkpoint(new)["agent"][name], checkpoint(parent)["agent"][name])
