from types import SimpleNamespace

from farm.dialects import commands
from farm.dialects.site import Site
from farm.model.config import Config


def make_fixed_site():
    """Return a Site with three fixed nodes, so that jobs can be translated without a store."""
    site = Site(None)
    site.config = Config.from_document(
        {
            "groups": {"IB": ["exec6"], "gpu6gb": ["exec6"], "v100": ["exec6"], "short": ["exec7"]},
            "resources": {"matlab": 2},
            "templates": {"debug": {"limit": {"time": "10m"}}},
            "queues": {"normal": "all", "long.q": "IB|short"},
            "requests": {
                **dict.fromkeys(["storage", "jobfs", "other", "qos", "cuda_cores", "nv_mem_free"], "ignore"),
                "mem_req": "mem_per_cpu",
                "cuda": "gpus",
                "coproc_v100": "gpus",
                "time": "time",
                "gpu_model": "group",
                "interconnect": "group",
                "idl": "resource.matlab",
            },
        }
    )
    site.nodes = [
        SimpleNamespace(name=name, slots=32, mem=mem << 30, groups=(), resources={})
        for name, mem in (("exec6", 64), ("exec7", 256), ("bigpicture1", 64))
    ]
    return site


def make_command_caller(capfd):
    """Return a function that runs a dialect command in-process and checks that it exits with `code`."""

    def call(*args, code=0):
        exit_code = commands.run_command(args[0], [str(argument) for argument in args[1:]])
        stdout, stderr = capfd.readouterr()
        assert exit_code == code, (stdout, stderr)
        return stdout + stderr

    return call
