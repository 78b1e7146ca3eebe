"""The steps of each mixer, in words and as JSON."""

from typing import Any

import numpy as np
from rich.text import Text

from planner.binding.mixers import MixerStep, mixer_pieces, mixer_steps
from planner.compiled import Compiled
from planner.cost.machine import machine_of
from planner.cost.mixers import price_mixer
from planner.explain.formatting import counted, format_bytes, format_seconds, line, spans, table

_WHAT = {
    "halo": "the tokens before each piece, for the convolution",
    "state": "how each earlier piece changes the state",
    "index key": "of all earlier tokens of the documents",
    "latent": "of all earlier tokens of the documents",
    "window": "the tokens in the window before each piece",
    "group halo": "the earlier tokens of the groups that end in a piece",
    "pooled token": "one for each earlier group of the documents",
    "x": "the whole sequence, for a share of the channels",
}


def mixer_lines(compiled: Compiled, rank: int | None = None) -> list[Text]:
    lines = []
    for name in compiled.spec.mixers:
        rows = mixer_rows(compiled, name)
        if rank is not None:
            rows = [
                [step.transfer.name, text] for step in mixer_steps(compiled, name) for text in _messages(step, rank)
            ]
        lines += [Text(), mixer_title(compiled, name), *table(rows, "llr"[: len(rows[0])], header=rank is None)]
        lines += [line(f"  {mixer_summary(compiled, name)}")] * (rank is None)
    return lines


def mixer_title(compiled: Compiled, name: str) -> Text:
    mixer = compiled.spec.mixers[name]
    most = int(np.bincount(mixer_pieces(compiled, name).rank).max())
    facts = f"{counted(mixer.layers or 1, 'layer')}, {mixer.kind}, up to {counted(most, 'piece')} on a rank"
    return line((f"Mixer {name}", "bold"), f": {facts}")


def mixer_rows(compiled: Compiled, name: str) -> list[list[str]]:
    rows = [["step", "what, on the busiest rank", "sends"]]
    for step in mixer_steps(compiled, name):
        rows.append([step.transfer.name, _WHAT[step.transfer.tensors[0]], format_bytes(step.sent_bytes().max())])
    return rows


def mixer_summary(compiled: Compiled, name: str) -> str:
    price = price_mixer(compiled, machine_of(compiled), name)
    seconds, balance = format_seconds(price.seconds), price.flops.max() / price.flops.mean()
    return f"Work is {balance:.2f} max / mean. A layer is predicted to take {seconds}, without its projections."


def mixers_json(compiled: Compiled) -> dict[str, Any]:
    """Nothing for a spec without mixers."""
    found = {}
    for name, mixer in compiled.spec.mixers.items():
        steps = mixer_steps(compiled, name)
        found[name] = {
            "kind": mixer.kind,
            "sent_bytes": np.sum([step.sent_bytes() for step in steps], axis=0).tolist(),
            "backward_sent_bytes": np.sum([step.sent_bytes(backward=True) for step in steps], axis=0).tolist(),
            "forward": [{"name": step.transfer.name, "sent_bytes": step.sent_bytes().tolist()} for step in steps],
            "predicted": {"seconds": price_mixer(compiled, machine_of(compiled), name).seconds},
        }
    return {"mixers": found} if found else {}


def _messages(step: MixerStep, rank: int) -> list[str]:
    sends, receives = step.transfer.messages(rank)
    noun = {"state": "pieces", "pooled token": "groups"}.get(step.transfer.tensors[0], "tokens")
    return [
        f"{word} rank {peer}: {noun} {spans(messages.tokens.ranges(index), 3)}, {format_bytes(size)}"
        for word, messages, peers in (("to", sends, sends.receiver), ("from", receives, receives.sender))
        for index, (peer, size) in enumerate(zip(peers.tolist(), step.message_bytes(messages).tolist(), strict=True))
        if peer != rank
    ] or ["nothing"]
