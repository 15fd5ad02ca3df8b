"""The causes that lie in a module's weights or its adapter."""
