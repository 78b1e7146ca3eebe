"""A sequence classifier gives one score for each document of a pack, row after row."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from runtime.adapters.hf.inputs import document_starts, read_unknown
from runtime.adapters.hf.masks import marks_only_padding
from runtime.base.patching import Kwargs
from runtime.wrapper.batch_metadata import PACKING_KWARGS, TextInputs, host_batch

_BY_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")


def last_tokens(inputs: TextInputs, ids: Tensor | None, pad: int | None) -> Tensor:
    """[2, documents]: the row of each, and its last token that is not `pad`, or else its first."""
    picks = []
    for tokens in inputs.documents():
        words = tokens if ids is None or pad is None else tokens[ids.cpu().numpy().flat[tokens] != pad]
        picks.append(divmod(int(words[-1] if len(words) else tokens[0]), inputs.real.shape[1]))
    return torch.tensor(picks).T


def unpacked(model: PreTrainedModel, arguments: Kwargs) -> Kwargs | None:
    """With a padded row for each document, for any head but a known decoder's. None where nothing is packed."""
    host = host_batch(arguments)
    try:
        packed = marks_only_padding(arguments.get("attention_mask")) and document_starts(host) is not None
    except ValueError:  # The forward raises it again, on every rank.
        return None
    if not packed:
        return None
    inputs = read_unknown(host)
    length = inputs.real.shape[1]
    documents = [(tokens[0] // length, tokens % length) for tokens in inputs.documents()]
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    rows = {name: x for name, x in arguments.items() if name not in PACKING_KWARGS}
    for name in (name for name in _BY_TOKEN if name in arguments):
        pieces = [arguments[name][row % len(arguments[name]), torch.from_numpy(tokens)] for row, tokens in documents]
        rows[name] = pad_sequence(pieces, batch_first=True, padding_value=(pad or 0) * (name == "input_ids"))
    lengths = torch.tensor([len(tokens) for _, tokens in documents])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    return rows | {"attention_mask": mask.long().to(rows.get("input_ids", rows.get("inputs_embeds", mask)).device)}
