from tests.paired.conftest import bench

__all__ = ["bench"]
