"""Writes run folders with chosen scores, in the scripts' format."""

import json

import eapo_continuous
import eapo_procgen
import ppo_baseline
from eapo_tools import methods, paper, run_folders


def write_run(root, name, task, seed, score, total=1000, rows=10, folder=None, **flags):
    """Every curve rises in a straight line to `score`; the training levels score one more."""
    procgen = paper.is_procgen(task)
    script = ppo_baseline if "ent_coef" in flags else eapo_procgen if procgen else eapo_continuous
    env_id = f"{task.title()}Easy-v0" if task in paper.GAMES else task
    flags |= {"env_id": env_id, "seed": seed, "exp_name": name, "total_timesteps": total}
    config = script.describe_run(
        script.make_args(flags | {"cuda": False, "run_dir": str(root)})
    ) | {"finished": True}
    folder = root / (folder or f"{name}/{task}/{seed}")
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "metrics.jsonl").open("w") as file:
        for i in range(1, rows + 1):
            when, value = (
                {"global_step": total * i // rows, "time/elapsed": 6.0 * i},
                score * i / rows,
            )
            print(
                json.dumps(
                    when
                    | {"charts/episodes": 1, "charts/episodic_return": value, "losses/approx_kl": i}
                ),
                file=file,
            )
            if i % (rows // 5) == 0:
                row = {"eval/episodic_return": value, "eval/trajectory_entropy": 100 - value}
                row |= {"eval_train/episodic_return": value + 1} if procgen else {}
                print(json.dumps(when | row), file=file)
    return folder


def families_in(roots, **options):
    runs, notes = run_folders.read_runs(roots, **options)
    return methods.by_family(runs, notes), notes
