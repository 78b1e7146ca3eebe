"""Ranks on the GPUs of one machine. Where they outnumber the GPUs, they share them and talk over gloo."""

import argparse
import os

import torch
import torch.distributed as dist


def start_on_device(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    if parser.parse_args().device == "cpu":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(index := int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("cpu:gloo,cuda:nccl" if int(os.environ["WORLD_SIZE"]) <= gpus else "gloo")
    return torch.device("cuda", index)
