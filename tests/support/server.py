import shutil
import subprocess
import tempfile
from pathlib import Path

import redis

from farm.embedded.redis_binary import find_server
from tests.support.waiting import wait_until


class RedisServer:
    """A real Redis on a private socket, with the durability settings that farm requires."""

    def __init__(self, *settings):
        # pytest's tmp_path can exceed the maximum length of a Unix socket path.
        self.directory = Path(tempfile.mkdtemp(prefix="farm-redis-"))
        self.socket = str(self.directory / "sock")
        self.url = f"unix://{self.socket}"
        self.settings = settings
        self.redis = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        settings = f"--port 0 --unixsocket {self.socket} --dir {self.directory} --logfile log"
        durable = ["--save", "", "--appendonly", "yes", "--appendfsync", "always"]
        self.process = subprocess.Popen([find_server(), *settings.split(), *durable, *self.settings])
        wait_until(self.is_reachable, "Redis to accept connections")

    def is_reachable(self):
        try:
            return self.redis.ping()
        except redis.RedisError:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.redis.close()
        self.kill()
        shutil.rmtree(self.directory)
