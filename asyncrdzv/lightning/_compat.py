"""The versions that this adapter works with, and the private names of theirs that it uses."""

from asyncrdzv._adapters.versions import check_version

check_version("lightning", oldest=(2, 6), newest=(2, 6))

#: By the module or class in `lightning.pytorch` that has them. No public hook does what any of
#: these is used for.
PRIVATE_NAMES = {
    "LightningModule": ["_on_before_batch_transfer"],
    "Trainer": ["_checkpoint_connector", "_data_connector", "_signal_connector"],
    "callbacks.ModelCheckpoint": [
        "_defer_save_until_validation",
        "_last_global_step_saved",
        "_save_last_checkpoint",
        "_save_topk_checkpoint",
    ],
    "callbacks.Timer": ["_end_time", "_start_time"],
    "callbacks.WeightAveraging": ["_latest_update_epoch"],
    "loggers.CSVLogger": ["_experiment"],
    "loops.fit_loop._FitLoop": ["_data_source"],
    "loops.optimization.automatic._AutomaticOptimization": [
        "_make_backward_fn",
        "_make_closure",
        "_make_zero_grad_fn",
        "_training_step",
    ],
    "loops.training_epoch_loop._TrainingEpochLoop": ["_broadcast_sigterm_tensor", "_results"],
    "loops.utilities": ["_block_parallel_sync_behavior"],
    "strategies.DDPStrategy": ["_ddp_comm_state", "_ddp_kwargs", "_start_method", "_timeout"],
    "strategies.ModelParallelStrategy": [
        "_data_parallel_size",
        "_save_distributed_checkpoint",
        "_tensor_parallel_size",
    ],
    "trainer.connectors.checkpoint_connector._CheckpointConnector": [
        "_ckpt_path",
        "_loaded_checkpoint",
        "_parse_ckpt_path",
        "_user_managed",
    ],
    "trainer.connectors.data_connector": ["_DataLoaderSource"],
    "trainer.connectors.data_connector._DataConnector": ["_prepare_dataloader"],
    "trainer.connectors.logger_connector.result": ["_ResultCollection"],
    "trainer.connectors.signal_connector": ["_SignalConnector"],
}
