"""The fine-tuning that people do with Hugging Face's Trainer and TRL, on tiny models."""

import importlib
from functools import partial

import datasets
import peft
import tokenizers
import torch
import transformers
from transformers import AutoConfig, TrainerCallback, TrainingArguments
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from asyncrdzv.torch import ElasticStream
from asyncrdzv.transformers import ElasticTrainer
from tests.trainers import texts
from tests.trainers.stages import BATCH, EPOCHS, SAMPLES, Average, weights

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "pad_token_id": 63, "eos_token_id": 62}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    | {"shared_expert_intermediate_size": 8},
}


class Sft(ElasticTrainer, SFTTrainer):
    pass


class Dpo(ElasticTrainer, DPOTrainer):
    pass


class Reward(ElasticTrainer, RewardTrainer):
    pass


class Hooks(TrainerCallback):
    def __init__(self, at_step, after_step=lambda step, model: None):
        self.at_step, self.after_step = at_step, after_step

    def on_pre_optimizer_step(self, args, state, control, **_):
        self.at_step(state.global_step)

    def on_step_end(self, args, state, control, model, **_):
        self.after_step(state.global_step, model)


def language_model(family="llama", kind=transformers.AutoModelForCausalLM, **more):
    torch.manual_seed(0)
    return kind.from_config(AutoConfig.for_model(family, **TEXT | EXPERTS.get(family, {}) | more))


def lora(**more):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **more)


def tokenizer():
    numbers = {f"w{number}": number for number in range(64)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w63", eos_token="w62"
    )


def table(count, *columns):
    """Texts of unequal lengths, which are others in each column."""
    rows = [row["input_ids"] for row in texts.texts(count + len(columns))]
    lines = ["".join(f"w{number} " for number in row) for row in rows]
    return datasets.Dataset.from_dict(
        {name: lines[shift : shift + count] for shift, name in enumerate(columns)}
    )


def arguments(folder, kind=TrainingArguments, **more):
    settings = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": EPOCHS,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,  # Adam would blow up the rounding of gradients that should be 0.
        "save_steps": 3,
        "save_total_limit": 1,
        "logging_steps": 1,
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        "dataloader_pin_memory": False,
    }
    return kind(folder, **settings | more)


def finish(trainer, **more):
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    logged = {
        f"{name} in step {entry['step']}": float(value)
        for entry in trainer.state.log_history
        for name, value in entry.items()
        if name.startswith(("eval_", "learning_rate", "num_tokens"))
        and not name.endswith(("time", "second"))
    }
    sharded = bool(trainer.args.fsdp)
    extra = {name: make() for name, make in more.items()}
    return {"weights": weights(trainer.model, sharded), "logged": logged, **extra}


def train(model, folder, at_step, data=None, settings=(), after_step=None, callbacks=(), **options):
    average = Average()

    def follow(step, model):
        average.add(next(each for each in model.parameters() if each.requires_grad))
        if after_step:
            after_step(step, model)

    trainer = ElasticTrainer(
        model,
        arguments(folder, **dict(settings)),
        None if data else texts.collate,
        data or texts.texts(SAMPLES),
        None if data else texts.texts(7),
        callbacks=[Hooks(at_step, follow), *callbacks],
        global_batch_size=BATCH,
        extra_state={"average": average},
        **options,
    )
    return finish(trainer, average=average.state_dict)


def images(**columns):
    pixels = torch.randn(SAMPLES, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return [
        {"pixel_values": each, **{name: make(n) for name, make in columns.items()}}
        for n, each in enumerate(pixels)
    ]


def partial_state_dict(*where, **elastic):
    def leave_out_the_frozen(module, state, *_):
        del state["model.embed_tokens.weight"]

    model = language_model()
    model.model.embed_tokens.requires_grad_(False)
    model.register_state_dict_post_hook(leave_out_the_frozen)
    return train(model, *where, **elastic)


def mixtral(*where, **elastic):
    """The best checkpoint is the first, so that it has to be loaded at the end."""
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
    settings = best | {"greater_is_better": True, "metric_for_best_model": "loss"}
    result = train(language_model("mixtral"), *where, settings=settings, **elastic)
    assert result["logged"]["eval_loss in step 3"] > result["logged"]["eval_loss in step 12"]
    return result


def qwen_with_a_routers_loss(*where, **elastic):
    model = language_model("qwen2_moe", output_router_logits=True, router_aux_loss_coef=0.5)
    return train(model, *where, settings={"per_device_train_batch_size": 1}, **elastic)


def vit(*where, **elastic):
    torch.manual_seed(0)
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))
    return train(model, *where, images(labels=lambda n: n % 2), **elastic)


def llava(*where, **elastic):
    torch.manual_seed(0)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=transformers.LlamaConfig(**TEXT),
        image_token_index=61,
        vision_feature_layer=-1,
    )

    def tokens(n):
        return torch.tensor([61] * 4 + [n, n * 7 % 60, 3])

    data = images(input_ids=tokens, labels=tokens)
    return train(transformers.LlavaForConditionalGeneration(config), *where, data, **elastic)


def model_with_lora_and_a_layer():
    model = peft.get_peft_model(language_model(), lora())
    model.base_model.model.model.norm.requires_grad_(True)
    return model


def model_with_an_added_adapter():
    model = language_model()
    model.add_adapter(lora())
    return model


def lora_and_a_layer(*where, **elastic):
    return train(model_with_lora_and_a_layer(), *where, **elastic)


def added_adapter(*where, **elastic):
    return train(model_with_an_added_adapter(), *where, **elastic)


def static_graph(*where, **elastic):
    settings = {"ddp_static_graph": True, "per_device_train_batch_size": 1}
    return train(language_model(), *where, settings=settings, **elastic)


def unfreezing(*where, **elastic):
    """A callback adds a group to Trainer's own optimizer, and later freezes another layer."""
    model = language_model()
    model.model.layers.requires_grad_(False)

    class Unfreeze(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, lr_scheduler, **_):
            if state.global_step == 2:
                model.requires_grad_(True)
                optimizer.add_param_group({"params": model.model.layers.parameters()})
                lr_scheduler.base_lrs.append(0.02)
                lr_scheduler.lr_lambdas.append(lr_scheduler.lr_lambdas[0])
            if state.global_step == 4:
                model.model.embed_tokens.requires_grad_(False)

    return train(model, *where, callbacks=[Unfreeze()], **elastic)


def fsdp(*where, make=lambda: language_model("mixtral"), config=(), **elastic):
    settings = {"fsdp": True, "fsdp_config": dict(config), "per_device_train_batch_size": 1}
    return train(make(), *where, settings=settings | {"eval_strategy": "epoch"}, **elastic)


def _with_an_unused_layer():
    model = language_model(tie_word_embeddings=True)
    model.unused = torch.nn.Linear(4, 4)
    return model


_SHARDS = {"state_dict_type": "SHARDED_STATE_DICT"}
fsdp_in_shards = partial(fsdp, make=_with_an_unused_layer, config=_SHARDS)
fsdp_with_an_unused_layer = partial(fsdp, make=_with_an_unused_layer)
fsdp_with_lora = partial(fsdp, make=model_with_lora_and_a_layer)
fsdp_with_lora_in_shards = partial(fsdp, make=model_with_lora_and_a_layer, config=_SHARDS)
fsdp_with_unfreezing = partial(unfreezing, settings={"fsdp": True})
fsdp_with_checkpointing = partial(fsdp, config={"activation_checkpointing": True})


def sft(folder, at_step, family="mixtral", settings=(), data=None, **elastic):
    """One sample a device, with a router's loss."""
    defaults = {"per_device_train_batch_size": 1, "eval_strategy": "epoch"}
    defaults |= {"router_aux_loss_coef": 0.5} if family in EXPERTS else {}
    trainer = Sft(
        language_model(family),
        arguments(folder, SFTConfig, **defaults | dict(settings)),
        train_dataset=data or table(SAMPLES, "text"),
        eval_dataset={"short": table(1, "text"), "odd": table(7, "text")},
        processing_class=tokenizer(),
        callbacks=[Hooks(at_step)],
        global_batch_size=BATCH,
        **elastic,
    )
    return finish(trainer)


def sft_with_lora(*where, **elastic):
    return sft(*where, "llama", {"per_device_train_batch_size": 2}, peft_config=lora(), **elastic)


def sft_without_padding(*where, **elastic):
    settings = {"per_device_train_batch_size": 2, "padding_free": True, "max_length": None}
    return sft(*where, "llama", settings, **elastic)


def sft_with_fsdp(*where, **elastic):
    return sft(*where, settings={"fsdp": True}, **elastic)


def dpo(folder, at_step, settings=(), with_lora=False, **elastic):
    """With a frozen reference model that moves."""
    moving = {} if with_lora else {"sync_ref_model": True, "ref_model_sync_steps": 2}
    columns = "prompt", "chosen", "rejected"
    trainer = Dpo(
        language_model(),
        None if with_lora else language_model().requires_grad_(False),
        args=arguments(folder, DPOConfig, eval_strategy="epoch", **moving, **dict(settings)),
        train_dataset=table(SAMPLES, *columns),
        eval_dataset={"even": table(6, *columns), "odd": table(5, *columns)},
        processing_class=tokenizer(),
        peft_config=lora() if with_lora else None,
        callbacks=[Hooks(at_step)],
        global_batch_size=BATCH,
        **elastic,
    )
    return finish(trainer, **{} if with_lora else {"reference": lambda: weights(trainer.ref_model)})


dpo_with_lora = partial(dpo, with_lora=True, settings={"per_device_train_batch_size": 1})
dpo_with_fsdp = partial(dpo, settings={"fsdp": True})


def reward(folder, at_step, **elastic):
    trainer = Reward(
        language_model(kind=transformers.AutoModelForSequenceClassification, num_labels=1),
        arguments(folder, RewardConfig, eval_strategy="epoch"),
        train_dataset=table(SAMPLES, "chosen", "rejected"),
        eval_dataset=table(7, "chosen", "rejected"),
        processing_class=tokenizer(),
        callbacks=[Hooks(at_step)],
        global_batch_size=BATCH,
        **elastic,
    )
    return finish(trainer)


def orpo(folder, at_step, per_device=1, name="ORPO", **elastic):
    module = importlib.import_module(f"trl.experimental.{name.lower()}")
    kind, config = getattr(module, f"{name}Trainer"), getattr(module, f"{name}Config")
    trainer = type("Mine", (ElasticTrainer, kind), {})(
        language_model(bos_token_id=61),
        arguments(folder, config, per_device_train_batch_size=per_device),
        train_dataset=table(SAMPLES, "prompt", "chosen", "rejected"),
        processing_class=tokenizer(),
        callbacks=[Hooks(at_step)],
        global_batch_size=BATCH,
        **elastic,
    )
    return finish(trainer)


cpo = partial(orpo, name="CPO")


def stream(*where, settings=(), **elastic):
    def source(lane, lanes, epoch):
        return texts.texts(SAMPLES + epoch)[lane::lanes]

    data = ElasticStream(source, BATCH, lanes=3, shuffle_buffer=4, collate_fn=texts.collate)
    return train(language_model(), *where, data, {"max_steps": 12, **dict(settings)}, **elastic)


def fsdp_on_a_stream(*where, **elastic):
    return stream(*where, settings={"fsdp": True, "per_device_train_batch_size": 1}, **elastic)


def iterable_dataset(*where, **elastic):
    """With a column that the model does not take, and a worker."""
    rows = datasets.Dataset.from_dict({"number": range(SAMPLES)}).to_iterable_dataset(4)
    data = rows.map(lambda row: {key: [row["number"], 7, 3, 9] for key in ("input_ids", "labels")})
    settings = {"max_steps": 12, "dataloader_num_workers": 1}
    return train(language_model(), *where, data, settings, **elastic)


def sft_on_an_iterable_dataset(*where, **elastic):
    data = table(SAMPLES, "text").to_iterable_dataset(3)
    return sft(*where, "llama", {"max_steps": 12}, data, **elastic)


def sft_on_a_stream(*where, **elastic):
    rows = table(SAMPLES, "text").to_iterable_dataset(3)
    data = ElasticStream(rows, BATCH, lanes=2, shuffle_buffer=4)
    settings = {"max_steps": 12, "packing": True, "max_length": 16}
    return sft(*where, "llama", settings, data, **elastic)
