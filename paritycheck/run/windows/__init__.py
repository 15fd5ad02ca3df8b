"""For a capture under `--every`: cut a long run into parts that are judged one by one."""
