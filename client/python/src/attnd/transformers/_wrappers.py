"""Finds the transformers model in a wrapper, such as PEFT's or that of `torch.compile`."""

import torch
from transformers import PreTrainedModel

import attnd

# PEFT's kinds of prompt learning that add to the inputs. The others bring their own cache.
_INPUT_PROMPTS = ("CPT", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PROMPT_TUNING")


def unwrap(model: object) -> PreTrainedModel:
    """A wrapper passes attributes on when they are read, but not when they are set."""
    found = _outermost(model) if isinstance(model, torch.nn.Module) else set()
    if len(found) != 1:
        raise attnd.Unsupported(
            f"model is a {type(model).__name__} that holds {len(found)} of transformers' models, "
            "but attach needs one"
        )
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning and adapter.peft_type not in _INPUT_PROMPTS:
            raise attnd.Unsupported(
                f"the model has a {adapter.peft_type.value} adapter, which keeps the cache local"
            )
    return found.pop()


def _outermost(module: torch.nn.Module) -> set[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        return {module}
    return {model for child in module.children() for model in _outermost(child)}
