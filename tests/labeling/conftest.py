import threading
from contextlib import contextmanager

import pytest

from psgcnet.data.synthetic import write_synthetic_dataset
from psgcnet.labeling.server import create_listener, create_server


@pytest.fixture(scope="session")
def photo_directory(tmp_path_factory):
    """Synthetic images of one window each, with their ground truth in CSV files."""
    directory = tmp_path_factory.mktemp("photos")
    write_synthetic_dataset(directory, 8, (256, 192), 12)
    return directory


@pytest.fixture(scope="session")
def serve_session():
    @contextmanager
    def serve(session):
        server = create_server(session)
        with create_listener(0) as listener:
            url = "http://{}:{}".format(*listener.getsockname())
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                yield url
            finally:
                server.should_exit = True
                thread.join()

    return serve
