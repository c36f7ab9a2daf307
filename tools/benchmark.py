"""Time the scripts through their command lines, beside Stable-Baselines3 and the simulator.

    python tools/benchmark.py --quick

Needs stable-baselines3, sb3-contrib, and a machine with nothing else to do.
"""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import tyro

import eapo_tools
from eapo_tools import scripts, tables
from eapo_tools.launch import usable_cores
from eapo_tools.run_folders import read_rows


class Case(NamedTuple):
    command: str  # a script and its flags
    thorough: bool = False  # time ppo_baseline.py and a resume too
    peers: bool = True


SLOW = "eapo_continuous --env-id eapo_tools.slow_task:SlowPendulum-v0 --eval-max-steps 5"
SLOW += " --num-steps 32 --num-minibatches 1"  # short rollouts, with the usual work per step
CASES = {
    "ant": Case("eapo_continuous --env-id Ant-v4"),
    "halfcheetah": Case("eapo_continuous --env-id HalfCheetah-v4", thorough=True),
    "starpilot": Case("eapo_procgen --env-id starpilot", thorough=True),
    "sac": Case("sac_baseline --env-id HalfCheetah-v4 --learning-starts 1"),
    "humanoid": Case("eapo_continuous --env-id Humanoid-v4"),
    "hopper": Case("eapo_continuous --env-id Hopper-v4"),
    "walker2d": Case("eapo_continuous --env-id Walker2d-v4"),
    "cartpole": Case("eapo_discrete --env-id CartPole-v1"),
    "lunarlander": Case("eapo_discrete --env-id LunarLander-v3"),
    "trpo": Case("eapo_trpo --env-id HalfCheetah-v4"),
    "trpo-hopper": Case("eapo_trpo --env-id Hopper-v4"),
    "coinrun": Case("eapo_procgen --env-id coinrun"),
    "8-envs": Case("eapo_continuous --num-envs 8"),
    "1024-envs": Case("eapo_continuous --num-envs 1024 --num-steps 8"),
    "gymnasium": Case("eapo_continuous --env-id gymnasium:Pendulum-v1"),
    "tuned": Case("eapo_continuous --preset tuned"),
    "checkpoints": Case("eapo_continuous --checkpoint-seconds 0", peers=False),
    "slow": Case(SLOW, peers=False),
    "slow-async": Case(f"{SLOW} --async-envs", peers=False),
}
HEADLINE = ["ant", "halfcheetah", "starpilot", "sac"]


@dataclasses.dataclass
class Args:
    quick: bool = False
    """only the four headline cases, with fewer rows and no baseline, evaluation or resume"""
    cases: tuple[str, ...] = ()
    """only these cases"""
    rows: int | None = None
    """timed rows (rollouts, or 500 SAC steps) in each run; by default 40, or 10 with --quick"""
    sb3_rows: int | None = None
    """the same for Stable-Baselines3, whose rows take longer; by default a tenth, or at least 2"""
    sb3_threads: tuple[int, ...] = ()
    """torch's threads in Stable-Baselines3, one run each; by default one, and every core"""
    short_rollouts: bool = False
    """for CPUs: Procgen rollouts of one minibatch, which keeps the work per step the same"""
    out: Path | None = None
    """also write the measurements here, as JSON"""


class Program(NamedTuple):
    command: list[str]
    threads: int | None = None  # torch's, where the command has no flag for them


def launch(program: Program, folder: Path, steps: int) -> tuple[float, float]:
    """Run to the end. Returns the seconds and the peak resident memory in GB."""
    command = [
        sys.executable,
        *program.command,
        f"--run-dir={folder}",
        f"--total-timesteps={steps}",
    ]
    paths = [str(Path(eapo_tools.__file__).parents[1]), os.getenv("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    environment |= {"OMP_NUM_THREADS": str(program.threads)} if program.threads else {}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            raise SystemExit(f"error: {' '.join(command)} failed:\n{log.read()[-2000:]}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def summarise(rows: list[dict[str, float]], seconds: float) -> dict[str, Any]:
    """The first row, which holds compilation and graph capture, counts as start-up."""
    training = [row for row in rows if "charts/SPS" in row]
    first, last, timed = training[0], training[-1], training[1:]
    span = last["time/elapsed"] - first["time/elapsed"]
    rate = (last["global_step"] - first["global_step"]) / span
    simulator, rollout = (
        sum(r[f"time/{part}"] for r in timed) for part in ("simulator", "rollout")
    )
    evaluation = rows[-1]["time/elapsed"] - last["time/elapsed"]
    return {
        "rows": len(timed),
        "steps/s": rate,
        "± sd": statistics.stdev(row["charts/SPS"] for row in timed),
        "simulator %": round(100 * simulator / span),
        "acting %": round(100 * (rollout - simulator) / span),
        "updating %": round(100 * (span - rollout) / span),
        "start-up s": seconds - evaluation - last["global_step"] / rate,
        "evaluation s": evaluation or "",
        "GPU GB": last.get("charts/gpu_memory_gb", ""),
    }


def measure(program: Program, steps: int, folder: Path, resume: bool) -> dict[str, Any]:
    seconds, memory = launch(program, folder, steps)
    result: dict[str, Any] = summarise(rows := read_rows(folder), seconds) | {
        "RAM GB": memory,
        "resume s": "",
    }
    if resume:  # to the end of the next row, less that row's steps at the steady rate
        seconds, _ = launch(Program([*program.command, "--num-evals", "0"]), folder, steps + 1)
        added = read_rows(folder)[-1]["global_step"] - rows[-1]["global_step"]
        result["resume s"] = seconds - added / result["steps/s"]
    return result


def programs(case: Case, args: Args) -> dict[str, Program]:
    script, *flags = case.command.split()
    evals = ["--num-evals", "0" if args.quick else "1"]
    found = {script: Program([str(scripts.FOLDER / f"{script}.py"), *flags, *evals])}
    if case.thorough and not args.quick:
        baseline = str(scripts.FOLDER / "ppo_baseline.py")
        found["ppo_baseline"] = Program([baseline, *flags, "--num-evals=0"])
    if case.peers:
        peer = ["-m", "eapo_tools.peers"]
        for threads in args.sb3_threads or sorted({1, usable_cores()}):
            found[f"sb3 on {threads}"] = Program([*peer, "sb3", script, *flags], threads)
        found["simulator"] = Program([*peer, "simulator", script, *flags])
    return found


def main(argv: list[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    names = [name.lower() for name in args.cases] or (HEADLINE if args.quick else list(CASES))
    rows = (10 if args.quick else 40) if args.rows is None else args.rows
    sb3_rows = max(rows // 10, 2) if args.sb3_rows is None else args.sb3_rows
    if unknown := set(names) - CASES.keys():
        raise SystemExit(f"error: --cases: {', '.join(unknown)} is not one of {', '.join(CASES)}")
    if min(rows, sb3_rows) < 2:
        raise SystemExit("error: --rows and --sb3-rows must be 2 or more, to give a spread")
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
    results: list[dict[str, Any]] = []
    for name in names:
        case, rates = CASES[name], list[float]()
        if args.short_rollouts and "procgen" in case.command:
            shorter = f"{case.command} --num-steps 32 --num-minibatches 1"
            case = case._replace(command=shorter)
        row = scripts.steps_per_row(*case.command.split())
        with tempfile.TemporaryDirectory() as scratch:
            for program, command in programs(case, args).items():
                print(f"{name}: {program}", file=sys.stderr)
                resume = not rates and not args.quick and case.thorough
                timed = sb3_rows if program.startswith("sb3") else rows
                result = measure(command, (1 + timed) * row, Path(scratch, program), resume)
                rates.append(result["steps/s"])
                results.append(
                    {"case": name, "program": program, "ours ÷ this": rates[0] / rates[-1]} | result
                )
            config = json.loads(Path(scratch, case.command.split()[0], "config.json").read_text())
        machine = config["hardware"] | config["versions"]
        if args.out:  # after each case, so that an interruption loses little
            measured = {"machine": machine, "results": results}
            args.out.write_text(json.dumps(measured, indent=1) + "\n")
    print(", ".join(f"{key} {value}" for key, value in machine.items()), end="\n\n")
    print(tables.markdown([list(results[0]), *(list(result.values()) for result in results)]))


if __name__ == "__main__":
    main()
