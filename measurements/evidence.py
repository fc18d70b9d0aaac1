"""Measure cascade beside its rivals on one model, and add the runs to results/evidence.

python measurements/evidence.py --model net.py:build --dataset cifar10 --eps 8/255 --name NAME --source OWNER/REPOSITORY

Each run is stored as it ends, so the same command goes on where it stopped. pages.py then writes the tables.
"""

import argparse
import json
import logging
import re
import sys
import time
from datetime import date
from pathlib import Path

import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

import rvbench
from evidence_parts.runs import ABLATIONS, RUNS, SEEDS
from page_parts.evidence import RECORDS, Record
from rvbench.attacks import Attack
from rvbench.catalogue.inputs import Inputs
from rvbench.core.devices import keep_freed_memory, pick_device
from rvbench.core.fingerprint import tensor_digest
from rvbench.core.precision import true_float32
from rvbench.core.radius import format_eps, parse_eps
from rvbench.core.target import Target
from rvbench.evaluation.shards import hardware
from rvbench.models.loading import load_model
from rvbench.models.named import NamedModel, tensors_of
from rvbench.models.robustbench_zoo import PREFIX, load_robustbench


def seconds(device: torch.device) -> float:
    """CPU time on a CPU, so that other work on the machine does not count."""
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize(device)
    return time.perf_counter()


@torch.no_grad()
def correct(model: nn.Module, x: Tensor, y: Tensor, batch_size: int) -> Tensor:
    with true_float32(x.device):
        return torch.cat([model(part).argmax(1) for part in x.split(batch_size)]) == y


def bits(flags: Tensor) -> str:
    return "".join(str(int(flag)) for flag in flags.tolist())


def library_run(model: nn.Module, x: Tensor, y: Tensor, norm: str, eps: float, batch_size: int) -> Record:
    """pyautoattack's standard version, as its users call it."""
    counted, started = Target(model), seconds(x.device)
    attack = AutoAttack(counted, norm=norm.capitalize(), eps=eps, seed=0, device=x.device)
    points, _ = attack.run_standard_evaluation(x, y, batch_size=batch_size)
    spent = seconds(x.device) - started
    robust = correct(model, points, y, batch_size) & correct(model, x, y, batch_size)
    return {"robust": bits(robust), "passes": counted.ledger.passes, "seconds": spent}


def own_run(
    model: nn.Module, x: Tensor, y: Tensor, norm: str, eps: float, batch_size: int | None, attack: Attack, seed: int
) -> Record:
    """The whole call: inspection, clean scores, attack and judge."""
    started = seconds(x.device)
    result = rvbench.evaluate(model, (x, y), attack, eps, norm=norm, seed=seed, batch_size=batch_size)
    if result.robust.is_floating_point():
        sys.exit("This model is randomised, and the page compares single images.")
    return {
        "robust": bits(result.robust),
        "passes": result.forward_passes + result.backward_passes,
        "seconds": seconds(x.device) - started,
        "warnings": [warning.code for warning in result.warnings],
    }


def open_record(
    arguments: argparse.Namespace, model: nn.Module, x: Tensor, y: Tensor, eps: float
) -> tuple[Path, Record]:
    own = arguments.defense and f"{arguments.defense}, {arguments.profile}"
    name = arguments.name or own or arguments.model.rpartition(":")[2]
    file = arguments.records / (re.sub(r"[^\w.]+", "-", f"{name} {arguments.norm} {format_eps(eps)}") + ".json")
    subject = {"name": name, "norm": arguments.norm, "eps": format_eps(eps), "n": len(x)}
    subject |= {"weights_sha256": tensor_digest(tensors_of(model)), "images_sha256": tensor_digest([x, y])}
    record = json.loads(file.read_text()) if file.exists() else subject | {"runs": {}}
    if different := [key for key in subject if record[key] != subject[key]]:
        sys.exit(f"{file} was measured with another {different[0]}. Give another --name, or delete that file.")
    record["clean"] = bits(correct(model, x, y, arguments.batch_size or 250))
    for key in ("source", "developed_on", "proven"):
        record[key] = record.get(key) if getattr(arguments, key) is None else getattr(arguments, key)
    return file, record | {"chosen_images": arguments.images} | ({"own": True} if own else {})


def save(file: Path, record: Record) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    (partial := file.with_suffix(".partial")).write_text(json.dumps(record, separators=(",", ":")) + "\n")
    partial.replace(file)


def measure(arguments: argparse.Namespace) -> None:
    device, eps = pick_device(arguments.device), parse_eps(arguments.eps, arguments.norm)
    if arguments.defense:
        scale = {"dataset": arguments.dataset, "data_dir": arguments.data_dir, "profile": arguments.profile}
        named = NamedModel(arguments.defense, rvbench.load_defense(arguments.defense, **scale))
    elif arguments.model.startswith(PREFIX):
        named = load_robustbench(arguments.model.removeprefix(PREFIX), {}, arguments.dataset, arguments.norm)
    else:
        named = load_model(arguments.model, weights=arguments.weights, mean=arguments.mean, std=arguments.std)
    inputs = Inputs(source=arguments.dataset, data_dir=arguments.data_dir, resize=arguments.resize)
    model, images = named.model.to(device).eval(), inputs.suited_to(named, device)[1].test
    x, y = (
        tensor.to(device)
        for tensor in images[torch.tensor(arguments.images) if arguments.images else slice(arguments.n)]
    )
    file, record = open_record(arguments, model, x, y, eps)
    rvbench.evaluate(model, (x[:2], y[:2]), "fgsm", eps, norm=arguments.norm)  # imports are not timed
    machine = f"{hardware(device)}, {torch.get_num_threads()} thread(s), torch {torch.__version__}"
    for name in arguments.runs:
        attack = RUNS.get(name)
        for seed in SEEDS[: arguments.seeds if name == "cascade" else 1]:
            key, version = f"{name}/{seed}", attack.version if attack else None
            if key in record["runs"] and record["runs"][key]["version"] == version:
                continue
            if attack:
                run = own_run(model, x, y, arguments.norm, eps, arguments.batch_size, attack, seed)
            else:
                run = library_run(model, x, y, arguments.norm, eps, arguments.batch_size or 250)
            record["runs"][key] = run | {"version": version, "machine": machine, "date": str(date.today())}
            save(file, record)
            print(f"{file.stem} {key}: {run['robust'].count('1')} left, {run['passes']} passes, {run['seconds']:.1f} s")
    save(file, record)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--model", help="as for `rvbench run`, and so are the next eleven flags")
    subject.add_argument("--defense")
    parser.add_argument("--profile", default="medium")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--mean", type=float, nargs="+")
    parser.add_argument("--std", type=float, nargs="+")
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--resize")
    parser.add_argument("--norm", default="linf", choices=["linf", "l2", "l1"])
    parser.add_argument("--eps", default="8/255")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--n", type=int, default=250, help="the first n test images")
    parser.add_argument("--images", type=int, nargs="+", help="the indices of test images, in place of --n")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--name", help="what the page calls the model")
    parser.add_argument("--source", help="where the model was published")
    parser.add_argument("--proven", help="what a solver or a certificate says of these images, in a few words")
    parser.add_argument("--developed-on", action="store_const", const=True, help="cascade was tuned on this model")
    parser.add_argument("--runs", nargs="+", default=["autoattack", "cascade"], choices=["autoattack", *RUNS])
    parser.add_argument("--ablation", action="store_true", help="also run cascade without each of its parts")
    parser.add_argument("--seeds", type=int, default=len(SEEDS), help="for cascade")
    parser.add_argument("--records", type=Path, default=RECORDS)
    arguments = parser.parse_args(words)
    arguments.runs = [*arguments.runs, *(ABLATIONS if arguments.ablation else ())]
    measure(arguments)


if __name__ == "__main__":
    keep_freed_memory()  # both sides gain from it
    logging.disable(logging.WARNING)
    main()
