"""What the tests and the scripts that they start both know. It imports no framework."""

from asyncrdzv.torch import ElasticSampler

SIZE, BATCH, EPOCHS, SEED = 43, 8, 3, 7
STEPS_PER_EPOCH = SIZE // BATCH


def global_batches(epoch):
    sampler = ElasticSampler(range(SIZE), BATCH, seed=SEED, num_replicas=1, rank=0)
    sampler.set_epoch(epoch)
    return list(sampler)
