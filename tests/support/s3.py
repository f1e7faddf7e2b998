"""An S3 server on loopback, with one empty bucket."""

import os
from contextlib import contextmanager
from unittest import mock

from tests.support.kafka import free_port


@contextmanager
def local_s3():
    """Yields a file system for it. The environment leads every other client there too."""
    import s3fs
    from moto.server import ThreadedMotoServer

    port = free_port()
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with mock.patch.dict(os.environ, variables):
        s3fs.S3FileSystem.clear_instance_cache()
        store = s3fs.S3FileSystem()
        store.mkdir("bucket")
        try:
            yield store
        finally:
            store.invalidate_cache()
            store.rm("bucket", recursive=True)  # the servers of one process share it
            server.stop()
