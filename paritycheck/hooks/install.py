"""Put every hook in place, once torch is there."""

from paritycheck.hooks.boot.imports import ImportWatcher
from paritycheck.hooks.boot.settings import Settings
from paritycheck.hooks.capture.capture import Capture
from paritycheck.hooks.capture.current import activate
from paritycheck.hooks.engines.registry import engines_for
from paritycheck.hooks.frameworks.taps import Taps
from paritycheck.hooks.loss.watch import LossWatch
from paritycheck.hooks.recorder import compiled, discovery, forward, ranks, updates
from paritycheck.hooks.recorder.call import Opened
from paritycheck.hooks.recorder.modules import Wrappers


def start(settings: Settings, discover: bool, imports: ImportWatcher | None = None) -> Capture:
    """Begin this process's capture. Without `discover`, only the models given to `attach` are recorded."""
    capture = Capture(settings, imports or ImportWatcher())
    activate(capture)
    capture.open_folder()
    capture.opened = Opened()
    capture.wrappers = Wrappers(capture.opened)
    updates.install(capture)
    ranks.install(capture)
    compiled.install(capture)
    forward.hide_from_copies(capture)
    capture.engines = engines_for(capture)
    for engine in capture.engines:
        engine.install()
    capture.taps = Taps(capture)
    if settings.loss:
        capture.loss = LossWatch(capture)
        capture.loss.install()
    if discover:
        discovery.install(capture)
    return capture
