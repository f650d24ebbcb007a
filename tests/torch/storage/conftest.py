from tests.torch.buckets import bucket, s3_endpoint  # noqa: F401
from tests.torch.elastic.conftest import start  # noqa: F401
