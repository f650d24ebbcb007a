"""The versions that this adapter works with, and the private names of theirs that it uses."""

from asyncrdzv._adapters.versions import check_version

check_version("transformers", oldest=(5, 25), newest=(5, 27))
check_version("accelerate", oldest=(1, 3), newest=(1, 16))

#: By the class that has them. No public hook does what any of these is used for.
PRIVATE_NAMES = {
    "accelerate.Accelerator": ["_is_accelerate_prepared", "_original_forward"],
    "accelerate.state.AcceleratorState": ["_reset_state"],
    "transformers.Trainer": [
        "_eval_dataloaders",
        "_get_collator_with_removed_columns",
        "_get_output_dir",
        "_get_train_sampler",
        "_load_best_model",
        "_load_from_checkpoint",
        "_save",
        "_save_checkpoint",
        "_save_optimizer_and_scheduler",
        "_save_rng_state",
        "_save_scaler",
        "_track_num_input_tokens",
    ],
    "transformers.TrainingArguments": ["_setup_devices"],
    "trl.DPOTrainer": ["_metrics", "_total_train_tokens"],
    "trl.RewardTrainer": ["_metrics", "_total_train_tokens"],
    "trl.SFTTrainer": ["_metrics", "_total_train_tokens"],
}
