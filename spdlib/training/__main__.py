"""Train one run without a notebook, alone or under torchrun."""

import argparse
from pathlib import Path

import torch.distributed as dist

from spdlib.inference.device import choose_device
from spdlib.training import RunConfig, train


def main() -> None:
    parser = argparse.ArgumentParser("python -m spdlib.training", description=__doc__)
    parser.add_argument("config", type=Path, help="a JSON file of 06_train's parameters")
    config = RunConfig.model_validate_json(parser.parse_args().config.read_bytes())
    if not dist.is_torchelastic_launched():
        print(train(config))
        return
    dist.init_process_group("nccl" if choose_device(config.device).type == "cuda" else "gloo")
    folder = train(config)
    dist.barrier()  # the first process writes the results
    if dist.get_rank() == 0:
        print(folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
