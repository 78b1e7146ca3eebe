"""A model and a batch for each transformers family, and their comparison with one process."""

import torch
import torch.distributed as dist

import planner
import runtime
from tests.support.models import assert_close, assert_same_gradients, tiny, token_ids
from tests.support.observer import Observer

WINDOWED = ("gemma2", "gemma3_text", "gpt_oss")
RECURRENT = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "lfm2")
DECODERS = (*WINDOWED, "mixtral", "deepseek_v3", *RECURRENT)
CLASSIC = ("llama", "mistral", "qwen2", "qwen3", "glm", "glm4", "gpt2")
CLASSES = dict.fromkeys(DECODERS, "AutoModelForCausalLM") | {
    "bert": "BertForMaskedLM",
    "vit": "ViTForImageClassification",
    "t5": "T5ForConditionalGeneration",
    "whisper": "WhisperForConditionalGeneration",
}
TEXT, ENCODER, VISION, AUDIO = 16, 23, 21, 19


def plan_of(cp=None, **spec):
    topology = {"cp": cp or dist.get_world_size(), "timeout": 120, **spec.pop("topology", {})}
    return planner.compile({"topology": topology, **spec})


def twins(family, auto=None, plan=None, **changes):
    """A wrapped model and its unwrapped twin."""
    auto = auto or CLASSES.get(family, "AutoModelForCausalLM")
    return runtime.apply(plan or plan_of(), tiny(family, auto=auto, **changes)), tiny(family, auto=auto, **changes)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def lengths_mask(length, *real):
    return (torch.arange(length) < torch.tensor(real)[:, None]).long()


def batch_of(family, *, padded=False):
    """Two rows with unequal numbers of targets. With padding, 9 text tokens of the second are real."""
    ids, mask = token_ids(2, TEXT), lengths_mask(TEXT, TEXT, 9 if padded else TEXT)
    labels = token_ids(2, TEXT, seed=1).masked_fill(mask == 0, -100)
    labels[0, 2:5] = -100
    if family == "vit":
        batch = {"pixel_values": noise(2, 3, 8, 10), "labels": torch.tensor([1, 0])}
        masks = {"attention_mask": lengths_mask(VISION, VISION, 12)}
    elif family == "t5":
        batch = {"input_ids": token_ids(2, ENCODER), "labels": labels}
        masks = {"attention_mask": lengths_mask(ENCODER, 5, ENCODER), "decoder_attention_mask": mask}
    elif family == "whisper":
        batch = {"input_features": noise(2, 5, 2 * AUDIO), "labels": labels}
        masks = {"attention_mask": lengths_mask(2 * AUDIO, 20, 2 * AUDIO), "decoder_attention_mask": mask}
    else:
        batch, masks = {"input_ids": ids, "labels": labels}, {"attention_mask": mask}
    return batch | masks if padded else batch


def own_rows(batch, cp):
    """This replica's part of the rows."""
    return {name: x.chunk(dist.get_world_size() // cp)[dist.get_rank() // cp] for name, x in batch.items()}


def assert_same_step(model, reference, batch, joined=None):
    """joined: the batch of all replicas."""
    ours, theirs = model(**batch), reference(**joined or batch)
    assert_close(ours.loss, theirs.loss)
    ours.loss.backward()
    theirs.loss.backward()
    assert_same_gradients(model, reference)
    return ours, theirs


def assert_same_outputs(model, reference, batch):
    """In evaluation, every field that one process returns."""
    with torch.no_grad():
        ours, theirs = (each.eval()(**batch, output_hidden_states=True, use_cache=False) for each in (model, reference))
    assert type(ours) is type(theirs)
    assert list(ours) == list(theirs)
    for got, want in zip(ours.values(), theirs.values(), strict=True):
        for one, other in zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]:
            assert_close(one, other)


def watch_tokens(model):
    """A dict that gets the number of tokens that reach each layer's last projection of attention."""
    seen = {}
    for name, module in model.named_modules():
        if (
            name.endswith((".o_proj", "attn.out_proj", "Attention.o", "attention.output.dense"))
            and "linear" not in name
        ):
            module.register_forward_pre_hook(Observer(lambda _, args, name=name: seen.update({name: args[0].shape[1]})))
    return seen
