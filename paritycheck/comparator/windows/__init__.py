"""Before the other stages, for a capture under `--every`: cut a long run into dumps that are judged one by one."""
