"""What TRL and verl call our settings, for the message about an unknown one."""

# A name matches the end of a key, since verl's lie deep, as in actor_rollout_ref.actor.optim.lr.
OTHER_NAMES = {
    "model.path": ("model_name_or_path", "model_name"),
    "model.revision": ("model_revision",),
    "model.dtype": ("bf16", "torch_dtype"),
    "model.max_prompt_tokens": ("max_prompt_length",),
    "dataset.path": ("dataset_name", "train_dataset", "train_files"),
    "dataset.subset": ("dataset_config",),
    "eval.dataset": ("eval_dataset", "val_files"),
    "reward.function": ("reward_funcs", "custom_reward_function.path", "custom_reward_function.name"),
    "epochs": ("max_steps", "total_training_steps", "num_train_epochs", "total_epochs"),
    "name": ("run_name", "experiment_name"),
    "runs_dir": ("output_dir", "default_local_dir"),
    "rollout.tasks": ("train_batch_size", "generation_batch_size"),
    "rollout.group_size": ("num_generations", "rollout.n"),
    "rollout.concurrency": ("max_num_seqs",),
    "decoding.max_new_tokens": ("max_completion_length", "max_response_length"),
    "environment.max_turns": ("max_tool_calling_iterations", "max_assistant_turns"),
    "engine.name": ("use_vllm", "rollout.name"),
    "trainer.lr": ("learning_rate", "optim.lr"),
    "trainer.schedule": ("lr_scheduler_type",),
    "trainer.warmup_epochs": ("warmup_steps", "warmup_ratio", "lr_warmup_steps", "lr_warmup_steps_ratio"),
    "trainer.max_grad_norm": ("grad_clip",),
    "trainer.steps_per_epoch": ("steps_per_generation", "ppo_mini_batch_size"),
    "trainer.passes": ("num_iterations", "ppo_epochs"),
    "trainer.clip": ("epsilon", "clip_ratio", "clip_ratio_low"),
    "trainer.clip_high": ("epsilon_high", "clip_ratio_high"),
    "trainer.reference_kl_coef": ("beta", "kl_loss_coef", "use_kl_loss", "kl_ctrl.kl_coef"),
    "trainer.reference_kl_in": ("use_kl_in_reward",),
    "trainer.entropy_coef": ("entropy_coeff",),
    "trainer.advantage_scale": ("scale_rewards", "norm_adv_by_std_in_grpo"),
    "trainer.average_over": ("loss_type", "loss_agg_mode"),
    "trainer.baseline": ("adv_estimator",),
    "trainer.ratio": ("importance_sampling_level",),
    "trainer.lora.rank": ("lora_r", "lora_rank", "use_peft"),
    "trainer.lora.alpha": ("lora_alpha",),
    "trainer.lora.targets": ("lora_target_modules", "target_modules"),
    "trainer.memory.micro_batch_tokens": (
        *("per_device_train_batch_size", "gradient_accumulation_steps"),
        *("ppo_micro_batch_size_per_gpu", "ppo_max_token_len_per_gpu"),
    ),
    "trainer.memory.gradient_checkpointing": ("enable_gradient_checkpointing",),
    "trainer.memory.offload": ("optimizer_offload",),
    "eval.every": ("eval_steps", "test_freq"),
    "eval.samples": ("num_generations_eval", "val_kwargs.n"),
    "checkpoint.every": ("save_steps", "save_freq"),
    "checkpoint.keep.last": ("save_total_limit", "max_actor_ckpt_to_keep"),
    "tracking.experiment": ("project_name",),
    "launcher.train.nodes": ("nnodes",),
    "launcher.gpus_per_node": ("n_gpus_per_node",),
}


def our_name(key: str) -> str | None:
    found = (ours for ours, names in OTHER_NAMES.items() for name in names if f".{key}".endswith(f".{name}"))
    return next(found, None)
