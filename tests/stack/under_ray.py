"""The engine in one Ray actor and the trainer's ranks in two more, on a local cluster: under_ray.py WORK."""

import os
import sys
import tempfile
from pathlib import Path

import psutil
import rollout


class Engine:
    def sample(self, work):
        rollout.main(work, ["dynamic"])


class Rank:
    def train(self, work, rank, port):
        import torch
        import trainer

        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        trainer.Trainer(work).run(torch.load(work / "rollout-dynamic.pt"))


def listening():
    """The addresses that the cluster's servers are bound to."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        try:
            found |= {link.laddr.ip for link in process.net_connections() if link.status == psutil.CONN_LISTEN}
        except psutil.NoSuchProcess:
            continue
    return {address.removeprefix("::ffff:") for address in found}


def main(work, scratch):
    # With no such file Ray asks the cloud's metadata service where it runs, even when usage statistics are off.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(HOME=scratch, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    os.environ.update(rollout.ENVIRONMENT)
    import ray

    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=scratch,
        _system_config={"enable_metrics_collection": False},
    )
    try:
        assert listening() == {"127.0.0.1"}, listening()
        engine = ray.remote(Engine).remote()
        ray.get(engine.sample.remote(work))
        port, ranks = rollout.free_port(), [ray.remote(Rank).remote() for _ in range(2)]
        ray.get([actor.train.remote(work, rank, port) for rank, actor in enumerate(ranks)])
    finally:
        ray.shutdown()


if __name__ == "__main__":
    # Ray's socket paths must be short, so this is not under the test's own folder.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        main(Path(sys.argv[1]), folder)
