"""An engine plugin: the DiT becomes an instance of a subclass that is defined outside sglang, under another name."""


def plant(dit):
    dit.__class__ = type("OwnDiT", (type(dit),), {"__module__": __name__})
